//! Columns, and the parts that they can play in a message.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    pub name: String,
    pub kind: Kind,
}

/// As much of a column's type as matters to a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Json,
    Bytes,
    Text,
    Uuid,
    Integer,
    Decimal,
    Bool,
    Time,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Id,
    Payload,
    AggregateType,
    AggregateId,
    AggregateVersion,
    EventType,
    EventVersion,
    Headers,
    CreatedAt,
    Status,
    PublishedAt,
    CorrelationId,
    ContentType,
    Priority,
    Expiration,
    ReplyTo,
}

impl Role {
    pub const ALL: [Role; 16] = [
        Self::Id,
        Self::Payload,
        Self::AggregateType,
        Self::AggregateId,
        Self::AggregateVersion,
        Self::EventType,
        Self::EventVersion,
        Self::Headers,
        Self::CreatedAt,
        Self::Status,
        Self::PublishedAt,
        Self::CorrelationId,
        Self::ContentType,
        Self::Priority,
        Self::Expiration,
        Self::ReplyTo,
    ];

    /// The names that the role goes by: its own first, the standard table's column last.
    pub fn names(self) -> &'static [&'static str] {
        match self {
            Self::Id => &["id", "message_id", "event_id", "outbox_id"],
            Self::Payload => &["payload", "payload_json"],
            Self::AggregateType => &["aggregate_type"],
            Self::AggregateId => &["aggregate_id"],
            Self::AggregateVersion => &["aggregate_version"],
            Self::EventType => &["event_type", "type", "event_type"],
            Self::EventVersion => &["event_version"],
            Self::Headers => &["headers", "headers_json"],
            Self::CreatedAt => &["created_at"],
            Self::Status => &["status"],
            Self::PublishedAt => &["published_at"],
            Self::CorrelationId => &["correlation_id"],
            Self::ContentType => &["content_type"],
            Self::Priority => &["priority"],
            Self::Expiration => &["expiration"],
            Self::ReplyTo => &["reply_to"],
        }
    }

    pub fn standard_column(self) -> &'static str {
        self.names()[self.names().len() - 1]
    }

    /// Roles that change what the broker does are never guessed: a user's own `expiration` column
    /// must not make messages vanish.
    pub fn is_found_by_name(self) -> bool {
        self <= Self::PublishedAt
    }

    /// Whether the value goes into the message, and so must be in the publication.
    pub fn is_published(self) -> bool {
        !matches!(self, Self::CreatedAt | Self::Status | Self::PublishedAt)
    }

    pub fn accepts(self, kind: Kind) -> bool {
        kind == Kind::Time || !matches!(self, Self::CreatedAt | Self::PublishedAt)
    }

    pub fn goes_by(self, name: &str) -> bool {
        self.names().iter().any(|known| same_name(known, name))
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.names()[0])
    }
}

impl FromStr for Role {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::ALL.into_iter().find(|role| role.goes_by(name)).ok_or_else(|| {
            format!("there is no role `{name}`; the roles are {}", Self::ALL.map(|role| role.to_string()).join(", "))
        })
    }
}

/// `aggregate_id`, `aggregateid` and `AggregateId` are one name.
pub fn same_name(one: &str, other: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = u8> {
        name.bytes().filter(|byte| !b"_- \"".contains(byte)).map(|byte| byte.to_ascii_lowercase())
    }
    letters(one).eq(letters(other))
}
