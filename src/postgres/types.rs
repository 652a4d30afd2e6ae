//! What kind of value each of the database's types holds.

use std::collections::HashMap;

use tokio_postgres::types::{Kind as Structure, Type};

use super::sql::Sql;
use crate::outbox::{
    failure::Result,
    role::{Element, Kind},
};

/// Leaves out composite types and their arrays, since every table has one of each.
const ADDED_TYPES: &str = "
    SELECT t.oid, t.typname::text, t.typtype::text, t.typbasetype, coalesce(element.oid, 0)
    FROM pg_type t LEFT JOIN pg_type element ON element.oid = t.typelem AND t.typcategory = 'A'
    WHERE t.oid >= 10000 AND t.typtype <> 'c' AND element.typtype IS DISTINCT FROM 'c'";

/// Answers for any type, since a row in the WAL can be of a table that is gone.
#[derive(Clone, Debug, Default)]
pub struct Types {
    /// The types that are not built in.
    added: HashMap<u32, Added>,
}

#[derive(Clone, Copy, Debug)]
enum Added {
    DomainOver(u32),
    ArrayOf(u32),
    Plain(Kind),
}

impl Types {
    pub async fn load(sql: &Sql) -> Result<Self> {
        let mut added = HashMap::new();
        for row in sql.rows(ADDED_TYPES, &[]).await? {
            let name: &str = row.try_get(1)?;
            let element: u32 = row.try_get(4)?;
            let definition = match row.try_get(2)? {
                "d" => Added::DomainOver(row.try_get(3)?),
                "b" if element != 0 => Added::ArrayOf(element),
                "b" if name == "hstore" => Added::Plain(Kind::Hstore),
                // An application writes and reads an enum, or an extension's type, as its text.
                "b" | "e" => Added::Plain(Kind::Label),
                _ => Added::Plain(Kind::Other),
            };
            added.insert(row.try_get(0)?, definition);
        }
        Ok(Self { added })
    }

    pub fn kind_of(&self, type_oid: u32) -> Kind {
        match self.added.get(&type_oid) {
            Some(Added::DomainOver(base)) => self.kind_of(*base),
            Some(Added::ArrayOf(element)) => array_of(self.kind_of(*element)),
            Some(Added::Plain(kind)) => *kind,
            None => Type::from_oid(type_oid).as_ref().map_or(Kind::Unknown, built_in),
        }
    }
}

fn built_in(known: &Type) -> Kind {
    match *known {
        Type::JSON | Type::JSONB => Kind::Json,
        Type::BYTEA => Kind::Bytes,
        Type::TEXT | Type::VARCHAR => Kind::Text,
        Type::BPCHAR => Kind::Padded,
        Type::UUID => Kind::Uuid,
        Type::INT2 | Type::INT4 | Type::INT8 => Kind::Integer,
        Type::NUMERIC | Type::FLOAT4 | Type::FLOAT8 => Kind::Decimal,
        Type::BOOL => Kind::Bool,
        Type::TIMESTAMP | Type::TIMESTAMPTZ | Type::DATE => Kind::Time,
        Type::INTERVAL => Kind::Interval,
        Type::OID => Kind::LargeObject,
        Type::NAME | Type::CHAR | Type::XML | Type::TIME | Type::TIMETZ | Type::BIT | Type::VARBIT => Kind::Label,
        Type::INET | Type::CIDR | Type::MACADDR | Type::MACADDR8 | Type::XID8 | Type::PG_LSN => Kind::Label,
        // These are arrays with a syntax of their own.
        Type::INT2_VECTOR | Type::OID_VECTOR => Kind::Other,
        _ => match known.kind() {
            Structure::Array(element) => array_of(built_in(element)),
            _ => Kind::Other,
        },
    }
}

fn array_of(element: Kind) -> Kind {
    match element {
        Kind::Text | Kind::Label | Kind::Uuid => Kind::Array(Element::Text),
        Kind::Integer | Kind::Decimal => Kind::Array(Element::Number),
        Kind::Bool => Kind::Array(Element::Bool),
        Kind::Json => Kind::Array(Element::Json),
        _ => Kind::Other,
    }
}
