//! The publication, which decides what the slot carries.

use std::collections::HashMap;

use super::{
    RESET, coverage::Coverage, identifier, literal, outbox::Outbox, outbox_table::OutboxTable, server::Server,
    sql::Sql, statements, table::GENERATED_COLUMNS,
};
use crate::outbox::failure::{Failure, Result};

#[derive(Clone, Debug)]
pub struct Publication {
    pub name: String,
    /// The oid and `xmin` of its catalog row, which change whenever it is altered.
    pub version: String,
    /// All that such a change can be about.
    pub settings: String,
    operations: String,
    publishes_inserts: bool,
    is_via_root: bool,
    is_for_all_tables: bool,
    publishes_generated: bool,
}

/// A publication, if it exists, and what it makes of each of the outbox's tables.
pub struct Published {
    pub publication: Option<Publication>,
    coverage: HashMap<u32, Coverage>,
}

impl Publication {
    pub async fn find(sql: &Sql, name: &str) -> Result<Option<Self>> {
        // Through jsonb, because the catalog's columns differ between versions.
        let query = "
            SELECT concat(oid, ':', xmin), j::text,
                   concat_ws(',', 'insert', CASE WHEN pubupdate THEN 'update' END, CASE WHEN pubdelete THEN 'delete' END,
                             CASE WHEN pubtruncate THEN 'truncate' END),
                   pubinsert, pubviaroot, puballtables, coalesce(j->>'pubgencols' = 's', false)
            FROM pg_publication p, to_jsonb(p) j WHERE pubname = $1";
        let Some(row) = sql.optional_row(query, &[&name]).await? else { return Ok(None) };
        Ok(Some(Self {
            name: name.into(),
            version: row.try_get(0)?,
            settings: row.try_get(1)?,
            operations: row.try_get(2)?,
            publishes_inserts: row.try_get(3)?,
            is_via_root: row.try_get(4)?,
            is_for_all_tables: row.try_get(5)?,
            publishes_generated: row.try_get(6)?,
        }))
    }

    fn fault(&self, cause: impl std::fmt::Display) -> Failure {
        Failure::operator(format!("the publication {} {cause}", self.name), RESET)
    }

    /// Fails unless it carries every insert of the table, with every needed column. A shard's row filter is only
    /// checked to be there.
    pub fn check(&self, server: &Server, outbox: &OutboxTable, coverage: &Coverage) -> Result<()> {
        let table = &outbox.table;
        if !self.publishes_inserts {
            return Err(self.fault("does not publish inserts"));
        }
        if !coverage.is_carried() {
            return Err(self.fault(format!("does not include the table {}", table.qualified)));
        }
        self.check_columns(server, outbox, coverage)?;
        if coverage.has_row_filter == outbox.row_filter.is_some() { Ok(()) } else { Err(self.wrong_filter(outbox)) }
    }

    pub fn check_columns(&self, server: &Server, outbox: &OutboxTable, coverage: &Coverage) -> Result<()> {
        let table = &outbox.table;
        for column in table.columns.iter().map(|column| &column.name).filter(|column| outbox.mapping.reads(column)) {
            let is_listed = coverage.columns.as_ref().map(|listed| listed.contains(column));
            table.check_can_publish(column, server.version)?;
            match table.details(column).generated {
                Some(_) if !is_listed.unwrap_or(self.publishes_generated) => {
                    let name = identifier(&self.name);
                    return Err(self.fault(format!("leaves out the generated column {column}")).with_remedy(format!(
                        "ALTER PUBLICATION {name} SET (publish_generated_columns = stored); if the slot exists, {RESET}"
                    )));
                }
                None if is_listed == Some(false) => return Err(self.fault(format!("leaves out the column {column}"))),
                _ => {}
            }
        }
        Ok(())
    }

    /// The same, and what only a start checks, because it locks the table or does no harm at once.
    pub async fn check_fully(
        &self,
        server: &Server,
        sql: &Sql,
        outbox: &OutboxTable,
        coverage: &Coverage,
    ) -> Result<()> {
        self.check(server, outbox, coverage)?;
        if outbox.table.is_partitioned && !self.is_via_root {
            let remedy =
                format!("ALTER PUBLICATION {} SET (publish_via_partition_root = true)", identifier(&self.name));
            return Err(self.fault("does not publish via the partition root").with_remedy(remedy));
        }
        let Some(wanted) = &outbox.row_filter else { return Ok(()) };
        let query = "SELECT pg_get_expr(prqual, prrelid) FROM pg_publication_rel
                     WHERE prpubid = (SELECT oid FROM pg_publication WHERE pubname = $1)
                       AND prrelid = ANY($2) AND prqual IS NOT NULL";
        for found in sql.values::<String>(query, &[&self.name, &coverage.family]).await? {
            if normal_form(sql, outbox, &found).await? != normal_form(sql, outbox, wanted).await? {
                return Err(self.wrong_filter(outbox));
            }
        }
        Ok(())
    }

    fn wrong_filter(&self, outbox: &OutboxTable) -> Failure {
        let cause = match outbox.row_filter {
            None => format!("filters rows of {}", outbox.table.qualified),
            Some(_) => "does not filter rows as this --shard does".into(),
        };
        self.fault(cause).with_remedy(format!("pass the --shard that the slot was made with; otherwise {RESET}"))
    }
}

impl Published {
    pub async fn read(server: &Server, sql: &Sql, outbox: &Outbox) -> Result<Self> {
        Self::read_for(server, sql, outbox, &outbox.all()).await
    }

    pub async fn read_for(server: &Server, sql: &Sql, outbox: &Outbox, tables: &[&OutboxTable]) -> Result<Self> {
        let name = &outbox.definition.publication;
        let oids = tables.iter().map(|outbox| outbox.table.oid).collect();
        // In this order, a change made between the two shows in the next reading.
        let publication = Publication::find(sql, name).await?;
        Ok(Self { publication, coverage: Coverage::read(server, sql, name, &oids).await? })
    }

    /// Fails if the table has been dropped since it was looked up.
    pub fn coverage(&self, outbox: &OutboxTable) -> Result<&Coverage> {
        let table = &outbox.table;
        self.coverage.get(&table.oid).ok_or_else(|| Failure::outage(format!("{} was just dropped", table.qualified)))
    }

    pub fn existing(&self, outbox: &Outbox) -> Result<&Publication> {
        self.publication.as_ref().ok_or_else(|| {
            Failure::operator(
                format!("the publication {} does not exist", outbox.definition.publication),
                format!("name the slot's publication with --publication; if it was dropped, {RESET}"),
            )
        })
    }

    /// Fails unless the publication carries all of each table.
    pub async fn check(&self, server: &Server, sql: &Sql, outbox: &Outbox, tables: &[&OutboxTable]) -> Result<()> {
        let publication = self.existing(outbox)?;
        for table in tables {
            publication.check_fully(server, sql, table, self.coverage(table)?).await?;
        }
        Ok(())
    }

    pub fn check_leaves(&self, tables: &[&OutboxTable]) -> Result<()> {
        tables.iter().try_for_each(|table| self.coverage(table)?.check_leaves())
    }
}

/// Postgres's own spelling of a condition, so that two can be compared.
async fn normal_form(sql: &Sql, outbox: &OutboxTable, condition: &str) -> Result<Vec<String>> {
    let plan = format!("EXPLAIN (VERBOSE, COSTS OFF) SELECT {condition} FROM {} WHERE false", outbox.table.qualified);
    Ok(sql.values::<String>(&plan, &[]).await?.into_iter().filter(|line| line.contains("Output")).collect())
}

/// Makes the publication carry these tables, creating it if need be. Its other tables and operations stay.
pub async fn repair(server: &Server, sql: &Sql, outbox: &Outbox, tables: &[&OutboxTable]) -> Result<()> {
    if outbox.definition.shard.is_some() && server.version < 15 {
        return Err(Failure::operator("--shard needs publication row filters", "upgrade to Postgres 15 or later"));
    }
    let steps = repair_steps(server, sql, outbox, tables).await?;
    if steps.is_empty() {
        return Ok(());
    }
    let repaired = async {
        sql.script(&steps.join("; ")).await?;
        Published::read_for(server, sql, outbox, tables).await?.check(server, sql, outbox, tables).await
    };
    // These statements lock out migrations, and not the application's reads and writes.
    sql.atomically("BEGIN", repaired).await.map_err(|failure| {
        let code = steps.join("; ");
        let code: Vec<&str> = code.lines().map(str::trim).filter(|line| !line.starts_with("--")).collect();
        failure
            .during("cannot set up the publication")
            .if_denied(format!("have the table's owner run {}", code.join(" ")))
    })
}

async fn repair_steps(server: &Server, sql: &Sql, outbox: &Outbox, tables: &[&OutboxTable]) -> Result<Vec<String>> {
    let name = &outbox.definition.publication;
    let alter = format!("ALTER PUBLICATION {}", identifier(name));
    let listed = |tables: &[&OutboxTable]| {
        let each = tables.iter().map(|it| statements::filtered(&it.table.qualified, it.row_filter.as_deref()));
        each.collect::<Vec<_>>().join(", ")
    };
    let reads_generated = |it: &&OutboxTable| {
        let mut read = it.table.columns.iter().filter(|column| it.mapping.reads(&column.name));
        read.any(|column| it.table.details(&column.name).generated.is_some())
    };
    let needs_generated = server.version >= GENERATED_COLUMNS && tables.iter().any(reads_generated);
    let publish_generated = format!("{alter} SET (publish_generated_columns = stored)");
    let published = Published::read_for(server, sql, outbox, tables).await?;
    let Some(publication) = &published.publication else {
        let mut steps = vec![statements::publication(name, &listed(tables))];
        if needs_generated {
            steps.push(publish_generated);
        }
        return Ok(steps);
    };

    let mut steps = Vec::new();
    if !publication.publishes_inserts {
        steps.push(format!("{alter} SET (publish = {})", literal(&publication.operations)));
    }
    if !publication.is_via_root && tables.iter().any(|outbox| outbox.table.is_partitioned) {
        steps.push(format!("{alter} SET (publish_via_partition_root = true)"));
    }
    if needs_generated && !publication.publishes_generated {
        steps.push(publish_generated);
    }
    let mended =
        Publication { publishes_inserts: true, is_via_root: true, publishes_generated: true, ..publication.clone() };
    let mut to_add = Vec::new();
    for table in tables {
        match mended.check_fully(server, sql, table, published.coverage(table)?).await {
            Ok(()) => {}
            Err(failure) if failure.is_transient() || publication.is_for_all_tables => return Err(failure),
            Err(_) => to_add.push(*table),
        }
    }
    if !to_add.is_empty() {
        let query = "SELECT prrelid::regclass::text FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid
                     WHERE pubname = $1 AND prrelid = ANY($2)";
        let oids: Vec<u32> = to_add.iter().map(|outbox| outbox.table.oid).collect();
        for member in sql.values::<String>(query, &[name, &oids]).await? {
            steps.push(format!("{alter} DROP TABLE {member}"));
        }
        steps.push(format!("{alter} ADD TABLE {}", listed(&to_add)));
    }
    Ok(steps)
}

/// Fails while every role may write tableless messages, and so publish as the service.
pub async fn check_emit_is_restricted(sql: &Sql) -> Result<()> {
    let query = "
        SELECT string_agg(format('REVOKE EXECUTE ON FUNCTION %s FROM PUBLIC;', oid::regprocedure), ' ') FROM pg_proc
        WHERE proname = 'pg_logical_emit_message' AND pronamespace = 'pg_catalog'::regnamespace
          AND has_function_privilege('public', oid, 'EXECUTE')";
    let revokes: Option<String> = sql.value(query, &[]).await?;
    revokes.map_or(Ok(()), |revokes| {
        let cause = "--message-prefix is unsafe while any role that can connect may call pg_logical_emit_message";
        Err(Failure::operator(
            cause,
            format!("accept the risk with --allow-public-emit, or else have a superuser run sql/emit.sql or {revokes}"),
        ))
    })
}
