//! The flags that make up a slot's definition.

use clap::Args;

use crate::outbox::{
    definition::{Definition, StreamTarget},
    headers::is_short_text,
    mark::Mark,
    role::Role,
    shard::Shard,
};

/// What a slot relays and where to. A command takes what is not given from the relay's last start.
#[derive(Args, Clone)]
#[command(next_help_heading = "Outbox")]
pub struct Outbox {
    /// The outbox table; may be schema-qualified or quoted [default: outbox_messages]
    #[arg(long, value_name = "NAME")]
    table: Option<String>,
    /// The slot's publication [default: the slot's name]
    #[arg(long, value_name = "NAME", value_parser = publication)]
    publication: Option<String>,
    /// The exchange, as a template over columns [default: outbox]
    #[arg(long, value_name = "TEMPLATE")]
    exchange: Option<String>,
    /// The routing key, as a template over columns [default: {event_type}]
    #[arg(long, value_name = "TEMPLATE")]
    routing_key: Option<String>,
    /// Say which column plays a role, as in payload=body
    #[arg(long, value_name = "ROLE=NAME", value_delimiter = ',', value_parser = column)]
    column: Vec<(Role, String)>,
    /// Pass a further column on as a header
    #[arg(long, value_name = "NAME[=HEADER]", value_delimiter = ',', value_parser = header_column)]
    header_column: Vec<(String, String)>,
    /// Give a role a constant or a computed value, as in content_type=application/json
    #[arg(long, value_name = "ROLE=TEMPLATE", value_parser = set)]
    set: Vec<(Role, String)>,
    /// Add a header with a constant or a computed value, as in origin=billing
    #[arg(long, value_name = "NAME=TEMPLATE", value_parser = header)]
    header: Vec<(String, String)>,
    /// Leave out the rows that have this value
    #[arg(long, value_name = "COLUMN=VALUE")]
    skip_when: Vec<Mark>,
    /// Let messages with these routing keys go when no queue is bound; * and # as in a binding
    #[arg(long, value_name = "PATTERN", value_delimiter = ',', value_parser = name)]
    allow_unroutable: Vec<String>,
    /// Add CloudEvents 1.0 attributes, in binary mode
    #[arg(long)]
    cloudevents: bool,
    /// Also deliver pg_logical_emit_message calls with this prefix; '' turns that off again
    #[arg(long, value_name = "NAME")]
    pub message_prefix: Option<String>,
    /// Relay one part of the table, split by a hash of the aggregate id, as in 0/4
    #[arg(long, value_name = "INDEX/COUNT")]
    shard: Option<Shard>,
    /// Publish to this stream or super stream, exactly once, instead of an exchange
    #[arg(long, value_name = "NAME", value_parser = name)]
    stream: Option<String>,
    /// If the stream is missing, create a super stream with this many partitions
    #[arg(long, value_name = "COUNT", requires = "stream", value_parser = clap::value_parser!(u16).range(1..=256))]
    partitions: Option<u16>,
}

impl Outbox {
    /// `base` with whatever was given in place of its own settings.
    pub fn over(&self, mut base: Definition) -> Definition {
        let flags = self.clone();
        base.columns.extend(flags.column);
        base.set.extend(flags.set);
        Definition {
            set: base.set,
            headers: if flags.header.is_empty() { base.headers } else { flags.header },
            skip_when: if flags.skip_when.is_empty() { base.skip_when } else { flags.skip_when },
            table: flags.table.unwrap_or(base.table),
            publication: flags.publication.unwrap_or(base.publication),
            exchange: flags.exchange.unwrap_or(base.exchange),
            routing_key: flags.routing_key.unwrap_or(base.routing_key),
            columns: base.columns,
            header_columns: if flags.header_column.is_empty() { base.header_columns } else { flags.header_column },
            allow_unroutable: if flags.allow_unroutable.is_empty() {
                base.allow_unroutable
            } else {
                flags.allow_unroutable
            },
            cloudevents: flags.cloudevents || base.cloudevents,
            message_prefix: flags.message_prefix.or(base.message_prefix).filter(|prefix| !prefix.is_empty()),
            shard: flags.shard.or(base.shard),
            stream: flags.stream.map(|name| StreamTarget { name, partitions: flags.partitions }).or(base.stream),
        }
    }
}

fn name(text: &str) -> Result<String, String> {
    Some(text.trim())
        .filter(|name| !name.is_empty() && is_short_text(name))
        .map(String::from)
        .ok_or("it must have 1 to 255 bytes".into())
}

fn publication(text: &str) -> Result<String, String> {
    name(text.trim().trim_matches('"')).ok().filter(|name| name.len() < 64).ok_or("it must have 1 to 63 bytes".into())
}

fn column(text: &str) -> Result<(Role, String), String> {
    let (role, column) = text.split_once('=').ok_or("write ROLE=NAME, as in payload=body")?;
    Ok((role.parse()?, column.trim().into()))
}

fn header_column(text: &str) -> Result<(String, String), String> {
    let (column, header) = text.split_once('=').unwrap_or((text, text.trim().trim_matches('"')));
    Ok((name(column)?, name(header)?))
}

fn set(text: &str) -> Result<(Role, String), String> {
    let (role, template) = text.split_once('=').ok_or("write ROLE=TEMPLATE, as in content_type=application/json")?;
    Ok((role.parse()?, template.into()))
}

fn header(text: &str) -> Result<(String, String), String> {
    let (header, template) = text.split_once('=').ok_or("write NAME=TEMPLATE, as in origin=billing")?;
    Ok((name(header)?, template.into()))
}
