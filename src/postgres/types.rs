//! What kind of value each of the database's types holds.

use std::collections::HashMap;

use tokio_postgres::types::Type;

use super::sql::Sql;
use crate::outbox::{failure::Result, role::Kind};

/// Answers for any type, since a row in the WAL can be of a table that is gone.
#[derive(Clone, Debug, Default)]
pub struct Types {
    /// The type that each domain is based on.
    domains: HashMap<u32, u32>,
}

impl Types {
    pub async fn load(sql: &Sql) -> Result<Self> {
        let mut domains = HashMap::new();
        for row in sql.query_typed("SELECT oid, typbasetype FROM pg_type WHERE typtype = 'd'", &[]).await? {
            domains.insert(row.try_get(0)?, row.try_get(1)?);
        }
        Ok(Self { domains })
    }

    pub fn kind_of(&self, type_oid: u32) -> Kind {
        match Type::from_oid(type_oid) {
            Some(Type::JSON | Type::JSONB) => Kind::Json,
            Some(Type::BYTEA) => Kind::Bytes,
            Some(Type::TEXT | Type::VARCHAR) => Kind::Text,
            Some(Type::UUID) => Kind::Uuid,
            Some(Type::INT2 | Type::INT4 | Type::INT8) => Kind::Integer,
            Some(Type::NUMERIC | Type::FLOAT4 | Type::FLOAT8) => Kind::Decimal,
            Some(Type::BOOL) => Kind::Bool,
            Some(Type::TIMESTAMP | Type::TIMESTAMPTZ | Type::DATE) => Kind::Time,
            _ => self.domains.get(&type_oid).map_or(Kind::Other, |base| self.kind_of(*base)),
        }
    }
}
