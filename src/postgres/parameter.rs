//! The SQL type of each Rust value that is passed to a statement. Knowing it spares a round trip to ask the server.

use tokio_postgres::types::{Json, PgLsn, ToSql, Type};

pub trait Parameter: Sync {
    fn typed(&self) -> (&(dyn ToSql + Sync), Type);
}

pub trait SqlType: ToSql + Sync {
    const TYPE: Type;
}

/// A type that can also be an array's element.
pub trait Element: SqlType {
    const ARRAY: Type;
}

impl<T: SqlType> Parameter for T {
    fn typed(&self) -> (&(dyn ToSql + Sync), Type) {
        (self, T::TYPE)
    }
}

macro_rules! elements {
    ($($rust:ty => $single:ident, $array:ident;)*) => {$(
        impl SqlType for $rust {
            const TYPE: Type = Type::$single;
        }

        impl Element for $rust {
            const ARRAY: Type = Type::$array;
        }
    )*};
}

elements! {
    &str => TEXT, TEXT_ARRAY;
    String => TEXT, TEXT_ARRAY;
    bool => BOOL, BOOL_ARRAY;
    i32 => INT4, INT4_ARRAY;
    i64 => INT8, INT8_ARRAY;
    u32 => OID, OID_ARRAY;
    f64 => FLOAT8, FLOAT8_ARRAY;
    &[u8] => BYTEA, BYTEA_ARRAY;
    Vec<u8> => BYTEA, BYTEA_ARRAY;
    uuid::Uuid => UUID, UUID_ARRAY;
    PgLsn => PG_LSN, PG_LSN_ARRAY;
}

impl<T: serde::Serialize + std::fmt::Debug + Sync> SqlType for Json<T> {
    const TYPE: Type = Type::JSONB;
}

impl<T: SqlType> SqlType for Option<T> {
    const TYPE: Type = T::TYPE;
}

impl<T: Element> Element for Option<T> {
    const ARRAY: Type = T::ARRAY;
}

impl<T: Element> SqlType for Vec<T> {
    const TYPE: Type = T::ARRAY;
}

/// An array as Postgres reads one from text, for where a statement takes an array of arrays.
pub fn array_literal<'a>(items: impl IntoIterator<Item = &'a str>) -> String {
    let mut literal = String::from("{");
    for item in items {
        if literal.len() > 1 {
            literal.push(',');
        }
        literal.push('"');
        if memchr::memchr2(b'"', b'\\', item.as_bytes()).is_some() {
            literal.push_str(&item.replace('\\', "\\\\").replace('"', "\\\""));
        } else {
            literal.push_str(item);
        }
        literal.push('"');
    }
    literal.push('}');
    literal
}
