//! What a slot relays and where to. It is stored, so that a command sends what the relay would send.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{mark::Mark, role::Role, shard::Shard};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    /// As SQL would name it. Once resolved, it is schema-qualified and quoted.
    pub table: String,
    /// The second and later `--table`. Any of them, and the first, may have a `*` in it.
    #[serde(default)]
    pub other_tables: Vec<String>,
    pub publication: String,
    /// An empty name leaves the role without a column.
    pub columns: BTreeMap<Role, String>,
    /// Pairs of a column and the header that carries it.
    pub header_columns: Vec<(String, String)>,
    pub exchange: String,
    pub routing_key: String,
    pub allow_unroutable: Vec<String>,
    pub cloudevents: bool,
    pub message_prefix: Option<String>,
    pub shard: Option<Shard>,
    pub stream: Option<StreamTarget>,
    /// Roles whose value is a template.
    #[serde(default)]
    pub set: BTreeMap<Role, String>,
    /// Pairs of a header and the template for its value.
    #[serde(default)]
    pub headers: Vec<(String, String)>,
    #[serde(default)]
    pub skip_when: Vec<Mark>,
    /// The marks of a row that was sent before. With any of these the standard marks do not count.
    #[serde(default)]
    pub sent_when: Vec<Mark>,
    #[serde(default)]
    pub failed_when: Vec<Mark>,
    #[serde(default)]
    pub source: Source,
}

/// Where new rows are read from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    #[default]
    Wal,
    Poll,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StreamTarget {
    pub name: String,
    /// How many partitions to give a super stream that has to be created.
    pub partitions: Option<u16>,
}

impl Definition {
    pub fn tables(&self) -> impl Iterator<Item = &String> {
        std::iter::once(&self.table).chain(&self.other_tables)
    }

    /// Each flag that shapes messages, with the values that give this definition. Its default has none.
    pub fn shaping_flags(&self) -> [(&'static str, Vec<String>); 10] {
        let standard = Self::standard("");
        let unless = |value: &String, default: &String| if value == default { vec![] } else { vec![value.clone()] };
        let roles = |map: &BTreeMap<Role, String>| map.iter().map(|(role, value)| format!("{role}={value}")).collect();
        let pairs = |list: &[(String, String)]| list.iter().map(|(name, value)| format!("{name}={value}")).collect();
        [
            ("--exchange", unless(&self.exchange, &standard.exchange)),
            ("--routing-key", unless(&self.routing_key, &standard.routing_key)),
            ("--column", roles(&self.columns)),
            ("--header-column", pairs(&self.header_columns)),
            ("--set", roles(&self.set)),
            ("--header", pairs(&self.headers)),
            ("--skip-when", self.skip_when.iter().map(Mark::to_string).collect()),
            ("--cloudevents", if self.cloudevents { vec!["true".into()] } else { vec![] }),
            ("--message-prefix", self.message_prefix.iter().cloned().collect()),
            ("--stream", self.stream.iter().map(|stream| stream.name.clone()).collect()),
        ]
    }

    /// The command that starts a relay with this definition, but for the flags that the slot remembers.
    pub fn command_line(&self, slot: &str) -> String {
        let mut words = vec![format!("outbox-cdc --slot {slot}")];
        if self.source == Source::Poll {
            words.push("--source poll".into());
        }
        for (flag, values) in
            self.shaping_flags().into_iter().chain([("--allow-unroutable", self.allow_unroutable.clone())])
        {
            words.extend(values.iter().map(|value| spell_flag(flag, value)));
        }
        words.join(" ")
    }

    pub fn standard(slot: &str) -> Self {
        Self {
            table: "outbox_messages".into(),
            other_tables: Vec::new(),
            publication: slot.into(),
            columns: BTreeMap::new(),
            header_columns: Vec::new(),
            exchange: "outbox".into(),
            routing_key: "{event_type}".into(),
            allow_unroutable: Vec::new(),
            cloudevents: false,
            message_prefix: None,
            shard: None,
            stream: None,
            set: BTreeMap::new(),
            headers: Vec::new(),
            skip_when: Vec::new(),
            sent_when: Vec::new(),
            failed_when: Vec::new(),
            source: Source::Wal,
        }
    }
}

/// A flag with its value, as it is typed into a shell.
pub fn spell_flag(flag: &str, value: &str) -> String {
    if flag == "--cloudevents" { flag.into() } else { format!("{flag} {}", shell_words::quote(value)) }
}
