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
    /// `text` or `varchar`.
    Text,
    /// `char(n)`, whose trailing spaces mean nothing.
    Padded,
    /// Another type whose text is its value, such as an enum, `citext`, `xml` or `inet`.
    Label,
    Uuid,
    Integer,
    Decimal,
    Bool,
    /// A date, or a timestamp with or without a zone.
    Time,
    Interval,
    Hstore,
    Array(Element),
    /// An `oid`. The WAL has the object's number, and not its content.
    LargeObject,
    /// A type whose text only Postgres reads, such as a range or `money`.
    Other,
    /// A composite type, or one that the catalog did not have when it was read.
    Unknown,
}

/// What an array holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    Text,
    Number,
    Bool,
    Json,
}

impl Kind {
    /// Whether the application's value can be recovered from what Postgres renders.
    pub fn is_readable(self) -> bool {
        !matches!(self, Self::LargeObject | Self::Other | Self::Unknown)
    }

    /// Whether a path can lead into it.
    pub fn can_hold_json(self) -> bool {
        self.is_collection() || matches!(self, Self::Json | Self::Text | Self::Padded | Self::Bytes)
    }

    pub fn is_collection(self) -> bool {
        matches!(self, Self::Hstore | Self::Array(_))
    }

    /// Completes "the column holds".
    pub fn description(self) -> &'static str {
        match self {
            Self::Json => "JSON",
            Self::Bytes => "bytes (bytea)",
            Self::Text | Self::Padded => "text",
            Self::Label => "values of an enum or a similar type",
            Self::Uuid => "uuids",
            Self::Integer | Self::Decimal => "numbers",
            Self::Bool => "booleans",
            Self::Time => "times",
            Self::Interval => "intervals",
            Self::Hstore => "an hstore",
            Self::Array(_) => "arrays",
            Self::LargeObject => "the oid of a large object, whose content is not in the row",
            Self::Other | Self::Unknown => "a type that has no form outside Postgres",
        }
    }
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
    ContentEncoding,
    AvailableAt,
}

impl Role {
    pub const ALL: [Role; 18] = [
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
        Self::ContentEncoding,
        Self::AvailableAt,
    ];

    /// The roles that set one optional property each.
    pub const PROPERTIES: [Role; 6] = [
        Self::ContentType,
        Self::ContentEncoding,
        Self::CorrelationId,
        Self::ReplyTo,
        Self::Priority,
        Self::Expiration,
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
            Self::ContentEncoding => &["content_encoding"],
            Self::AvailableAt => &["available_at"],
        }
    }

    pub fn standard_column(self) -> &'static str {
        self.names()[self.names().len() - 1]
    }

    /// Roles that change what the broker does are never guessed: a user's own `expiration` column
    /// must not make messages vanish.
    pub fn is_found_by_name(self) -> bool {
        !Self::PROPERTIES.contains(&self)
    }

    /// Whether the value goes into the message, and so must be in the publication.
    pub fn is_published(self) -> bool {
        !self.is_bookkeeping() && self != Self::AvailableAt
    }

    /// Whether the role serves queries on the table, so that only a column can play it.
    pub fn is_bookkeeping(self) -> bool {
        matches!(self, Self::CreatedAt | Self::Status | Self::PublishedAt)
    }

    /// Whether a column of this kind can play the role without a guess at what its values mean.
    pub fn accepts(self, kind: Kind) -> bool {
        let is_text_or_number = matches!(kind, Kind::Text | Kind::Padded | Kind::Label | Kind::Integer | Kind::Decimal);
        let is_single = kind.is_readable() && !kind.is_collection();
        match self {
            Self::Status => true,
            Self::CreatedAt | Self::PublishedAt | Self::AvailableAt => kind == Kind::Time,
            Self::Id => is_text_or_number || kind == Kind::Uuid,
            Self::Payload => is_single,
            Self::Headers => kind.is_readable(),
            Self::Priority => is_text_or_number || kind == Kind::Json,
            Self::Expiration => is_text_or_number || matches!(kind, Kind::Json | Kind::Interval),
            // The rest are names. Bytes could be a name's UTF-8, or just as well a binary uuid.
            _ => is_single && kind != Kind::Bytes,
        }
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
