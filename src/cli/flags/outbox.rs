//! The flags that make up a slot's definition.

use clap::{Args, ValueEnum, builder::BoolishValueParser};

use crate::outbox::{
    definition::{Definition, Source, StreamTarget, spell_flag},
    failure::{self, Failure},
    headers::is_short_text,
    mark::Mark,
    role::Role,
    shard::Shard,
};

/// What one use of a repeatable flag gives. An empty one says on purpose that there is nothing.
#[derive(Clone)]
struct Item<T>(Vec<T>);

/// What a slot relays and where to. A command takes what is not given from the relay's last start.
#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Outbox")]
pub struct Outbox {
    /// The outbox table. Repeat it for several, or use * as in 'tenant_*.outbox_messages' [default: outbox_messages]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub table: Vec<String>,
    /// Where new rows are read from [default: wal]
    #[arg(long, value_name = "SOURCE")]
    source: Option<SourceFlag>,
    /// The slot's publication [default: the slot's name]
    #[arg(long, value_name = "NAME", value_parser = publication)]
    publication: Option<String>,
    /// The exchange, as a template over columns [default: outbox]
    #[arg(long, value_name = "TEMPLATE")]
    exchange: Option<String>,
    /// The routing key, as a template over columns [default: {event_type}]
    #[arg(long, value_name = "TEMPLATE")]
    routing_key: Option<String>,
    /// Say which column plays a role, as in payload=body. With no name, no column plays it
    #[arg(long, value_name = "ROLE=NAME", value_delimiter = ',', value_parser = item(column))]
    column: Vec<Item<(Role, String)>>,
    /// Pass a further column on as a header
    #[arg(long, value_name = "NAME[=HEADER]", value_delimiter = ',', value_parser = item(header_column))]
    header_column: Vec<Item<(String, String)>>,
    /// Give a role a constant or a computed value, as in content_type=application/json
    #[arg(long, value_name = "ROLE=TEMPLATE", value_parser = lines(set))]
    set: Vec<Item<(Role, String)>>,
    /// Add a header with a constant or a computed value, as in origin=billing
    #[arg(long, value_name = "NAME=TEMPLATE", value_parser = lines(header))]
    header: Vec<Item<(String, String)>>,
    /// Leave out the rows that have this value
    #[arg(long, value_name = "COLUMN=VALUE", value_parser = lines(str::parse::<Mark>))]
    skip_when: Vec<Item<Mark>>,
    /// A row was already sent if this column has this value, or with no value if it is not NULL
    #[arg(long, value_name = "COLUMN[=VALUE]", value_parser = lines(str::parse::<Mark>))]
    sent_when: Vec<Item<Mark>>,
    /// A row with this value was given up on, so it is neither sent from the table nor pruned
    #[arg(long, value_name = "COLUMN[=VALUE]", value_parser = lines(str::parse::<Mark>))]
    failed_when: Vec<Item<Mark>>,
    /// Drop messages with these routing keys when no queue is bound for them. * and # work as in a binding
    #[arg(long, value_name = "PATTERN", value_delimiter = ',', value_parser = item(name))]
    allow_unroutable: Vec<Item<String>>,
    /// Add CloudEvents 1.0 attributes, in binary mode
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true",
          value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    cloudevents: Option<bool>,
    /// Also deliver pg_logical_emit_message calls with this prefix
    #[arg(long, value_name = "NAME")]
    message_prefix: Option<String>,
    /// Relay one part of the table, split by a hash of the aggregate id, as in 0/4
    #[arg(long, value_name = "INDEX/COUNT")]
    shard: Option<Shard>,
    /// Publish to this stream or super stream, exactly once, instead of an exchange
    #[arg(long, value_name = "NAME", value_parser = item(name))]
    stream: Option<Item<String>>,
    /// If the stream is missing, create a super stream with this many partitions
    #[arg(long, value_name = "COUNT", requires = "stream", value_parser = clap::value_parser!(u16).range(1..=256))]
    partitions: Option<u16>,
}

#[derive(Clone, Copy, ValueEnum)]
enum SourceFlag {
    /// Read a logical replication slot
    Wal,
    /// Poll the table for rows that are not marked as sent, and mark them
    Poll,
}

fn values<T>(items: Vec<Item<T>>) -> impl Iterator<Item = T> {
    items.into_iter().flat_map(|item| item.0)
}

fn list_or<T>(items: Vec<Item<T>>, base: Vec<T>) -> Vec<T> {
    if items.is_empty() { base } else { values(items).collect() }
}

impl Outbox {
    /// `base` with whatever was given in place of its own settings.
    pub fn over(&self, mut base: Definition) -> Definition {
        let flags = self.clone();
        for (given, roles) in [(flags.column, &mut base.columns), (flags.set, &mut base.set)] {
            if given.iter().any(|item| item.0.is_empty()) {
                roles.clear();
            }
            roles.extend(values(given));
        }
        if let Some((first, others)) = flags.table.split_first() {
            base.table.clone_from(first);
            base.other_tables = others.to_vec();
        }
        let partitions = flags.partitions;
        Definition {
            source: match flags.source {
                Some(SourceFlag::Wal) => Source::Wal,
                Some(SourceFlag::Poll) => Source::Poll,
                None => base.source,
            },
            publication: flags.publication.unwrap_or(base.publication),
            exchange: flags.exchange.unwrap_or(base.exchange),
            routing_key: flags.routing_key.unwrap_or(base.routing_key),
            header_columns: list_or(flags.header_column, base.header_columns),
            headers: list_or(flags.header, base.headers),
            skip_when: list_or(flags.skip_when, base.skip_when),
            sent_when: list_or(flags.sent_when, base.sent_when),
            failed_when: list_or(flags.failed_when, base.failed_when),
            allow_unroutable: list_or(flags.allow_unroutable, base.allow_unroutable),
            cloudevents: flags.cloudevents.unwrap_or(base.cloudevents),
            message_prefix: flags.message_prefix.or(base.message_prefix).filter(|prefix| !prefix.is_empty()),
            shard: flags.shard.or(base.shard),
            stream: flags
                .stream
                .map_or(base.stream, |given| given.0.into_iter().next().map(|name| StreamTarget { name, partitions })),
            ..base
        }
    }

    /// A relay's definition. The tables, their marks, the publication and the shard belong to the slot. The flags
    /// that shape messages must be given at each start, and one that is forgotten is an error.
    pub fn for_relay(&self, slot: &str, stored: Option<&Definition>) -> failure::Result<Definition> {
        let standard = Definition::standard(slot);
        let Some(stored) = stored else { return Ok(self.over(standard)) };
        self.check_none_is_forgotten(stored, &standard)?;
        let Definition { table, other_tables, publication, shard, sent_when, failed_when, .. } = stored.clone();
        Ok(self.over(Definition { table, other_tables, publication, shard, sent_when, failed_when, ..standard }))
    }

    fn check_none_is_forgotten(&self, stored: &Definition, standard: &Definition) -> failure::Result<()> {
        let (mut kept, mut defaults) = (Vec::new(), Vec::new());
        for (flag, values) in stored.shaping_flags().into_iter().filter(|(_, values)| !values.is_empty()) {
            let (is_given, default) = match flag {
                // A stream has no exchange or routing key.
                "--exchange" | "--routing-key" if self.over(stored.clone()).stream.is_some() => continue,
                "--exchange" => (self.exchange.is_some(), spell_flag(flag, &standard.exchange)),
                "--routing-key" => (self.routing_key.is_some(), spell_flag(flag, &standard.routing_key)),
                "--cloudevents" => (self.cloudevents.is_some(), "--cloudevents=false".into()),
                "--column" => (!self.column.is_empty(), spell_flag(flag, "")),
                "--header-column" => (!self.header_column.is_empty(), spell_flag(flag, "")),
                "--set" => (!self.set.is_empty(), spell_flag(flag, "")),
                "--header" => (!self.header.is_empty(), spell_flag(flag, "")),
                "--skip-when" => (!self.skip_when.is_empty(), spell_flag(flag, "")),
                "--message-prefix" => (self.message_prefix.is_some(), spell_flag(flag, "")),
                _ => (self.stream.is_some(), spell_flag(flag, "")),
            };
            if !is_given {
                kept.extend(values.iter().map(|value| spell_flag(flag, value)));
                defaults.push(default);
            }
        }
        if kept.is_empty() {
            return Ok(());
        }
        let (kept, defaults) = (kept.join(" "), defaults.join(" "));
        Err(Failure::operator(
            format!("the slot was last started with {kept}, and without that its messages would change"),
            format!("pass {kept} again; or, to go back to the default on purpose, pass {defaults}"),
        ))
    }
}

fn item<T>(parse: fn(&str) -> Result<T, String>) -> impl Fn(&str) -> Result<Item<T>, String> + Clone {
    move |text| if text.trim().is_empty() { Ok(Item(Vec::new())) } else { parse(text).map(|value| Item(vec![value])) }
}

/// For values that may contain commas. Each line is one value, and an indented line continues the one before it.
fn lines<T>(parse: fn(&str) -> Result<T, String>) -> impl Fn(&str) -> Result<Item<T>, String> + Clone {
    move |text| {
        let mut values: Vec<String> = Vec::new();
        for line in text.lines().filter(|line| !line.trim().is_empty()) {
            match values.last_mut() {
                Some(value) if line.starts_with([' ', '\t']) => *value += &format!("\n{line}"),
                _ => values.push(line.into()),
            }
        }
        values.iter().map(|value| parse(value)).collect::<Result<_, _>>().map(Item)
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
