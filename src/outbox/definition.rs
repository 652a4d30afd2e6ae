//! What a slot relays and where to. It is stored, so that a command sends what the relay would send.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{mark::Mark, role::Role, shard::Shard};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    /// As SQL would name it. Once resolved, it is schema-qualified and quoted.
    pub table: String,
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
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StreamTarget {
    pub name: String,
    /// How many partitions to give a super stream that has to be created.
    pub partitions: Option<u16>,
}

impl Definition {
    /// The command that starts a relay with this definition, but for the flags that the slot remembers.
    pub fn command_line(&self, slot: &str) -> String {
        let standard = Self::standard(slot);
        let mut flags = vec![("--slot", slot.to_owned())];
        flags.extend((self.exchange != standard.exchange).then(|| ("--exchange", self.exchange.clone())));
        flags.extend((self.routing_key != standard.routing_key).then(|| ("--routing-key", self.routing_key.clone())));
        flags.extend(self.columns.iter().map(|(role, name)| ("--column", format!("{role}={name}"))));
        flags.extend(
            self.header_columns.iter().map(|(column, header)| ("--header-column", format!("{column}={header}"))),
        );
        flags.extend(self.allow_unroutable.iter().map(|pattern| ("--allow-unroutable", pattern.clone())));
        flags.extend(self.message_prefix.iter().map(|prefix| ("--message-prefix", prefix.clone())));
        flags.extend(self.stream.iter().map(|stream| ("--stream", stream.name.clone())));
        let mut words = vec!["outbox-cdc"];
        words.extend(
            flags.iter().flat_map(|(flag, value)| [*flag, value]).chain(self.cloudevents.then_some("--cloudevents")),
        );
        shell_words::join(words)
    }

    pub fn standard(slot: &str) -> Self {
        Self {
            table: "outbox_messages".into(),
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
        }
    }
}
