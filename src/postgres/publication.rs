//! The publication, which decides what the slot carries.

use tokio_postgres::{SimpleQueryMessage, types::Type};

use super::{RESET, identifier, literal, outbox_table::OutboxTable, server::Server, sql::Sql, statements};
use crate::outbox::failure::{Failure, Result};

/// The oid and xmin of each catalog row that puts the table into the publication, or `None` if there
/// is no publication. They change if the table leaves it, even for a moment.
pub async fn fingerprint(server: &Server, sql: &Sql, outbox: &OutboxTable) -> Result<Option<String>> {
    let by_schema = if server.version < 15 {
        "NULL"
    } else {
        "(SELECT concat(n.oid, ':', n.xmin, ':', d.xmin)
          FROM pg_publication_namespace n
          JOIN pg_depend d ON d.classid = 'pg_class'::regclass AND d.objid = $2
                          AND d.refclassid = 'pg_namespace'::regclass AND d.refobjid = n.pnnspid
          WHERE n.pnpubid = p.oid)"
    };
    let query = format!(
        "SELECT concat_ws(' ', concat(p.oid, ':', p.xmin), (SELECT oid FROM pg_class WHERE oid = $2),
                          (SELECT concat(r.oid, ':', r.xmin) FROM pg_publication_rel r
                           WHERE r.prpubid = p.oid AND r.prrelid = $2),
                          {by_schema})
         FROM pg_publication p WHERE p.pubname = $1"
    );
    let parameters = [(&outbox.definition.publication as _, Type::TEXT), (&outbox.table.oid as _, Type::OID)];
    Ok(sql.query_typed_opt(&query, &parameters).await?.map(|row| row.try_get(0)).transpose()?)
}

/// Fails unless the publication carries every insert of this table or shard, with every needed column.
pub async fn check(server: &Server, sql: &Sql, outbox: &OutboxTable) -> Result<()> {
    let (name, table) = (&outbox.definition.publication, &outbox.table);
    let fault = |cause: String| Err(Failure::operator(format!("the publication {name} {cause}"), RESET));
    let (columns, filter) = match server.version {
        ..15 => ("NULL::text[]", "NULL::text"),
        _ => ("t.attnames::text[]", "t.rowfilter"),
    };
    let query = format!(
        "SELECT p.pubinsert, p.pubviaroot, t.tablename IS NOT NULL, {columns}, {filter},
                ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = $4 AND attgenerated <> '')
         FROM pg_publication p
         LEFT JOIN pg_publication_tables t ON t.pubname = p.pubname AND t.schemaname = $2 AND t.tablename = $3
         WHERE p.pubname = $1"
    );
    let Some(row) = sql.query_opt(&query, &[name, &table.schema, &table.name, &table.oid]).await? else {
        let remedy = format!("name the slot's publication with --publication; if it was dropped, {RESET}");
        return Err(Failure::operator(format!("the publication {name} does not exist"), remedy));
    };
    if !row.try_get::<_, bool>(0)? {
        return fault("does not publish inserts".into());
    }
    if table.is_partitioned && !row.try_get::<_, bool>(1)? {
        let remedy = format!("ALTER PUBLICATION {} SET (publish_via_partition_root = true)", identifier(name));
        return Err(Failure::operator(
            format!("the publication {name} does not publish via the partition root"),
            remedy,
        ));
    }
    if !row.try_get::<_, bool>(2)? {
        return fault(format!("does not include the table {}", table.qualified));
    }
    let (published, generated): (Option<Vec<String>>, Vec<String>) = (row.try_get(3)?, row.try_get(5)?);
    for column in table.columns.iter().map(|column| &column.name).filter(|column| outbox.mapping.reads(column)) {
        let is_listed = published.as_ref().is_none_or(|published| published.contains(column));
        if generated.contains(column) && (server.version < 18 || !is_listed) {
            let cause = format!("the column {column} is generated, so the publication {name} leaves it out");
            return Err(Failure::operator(cause, "fill it with a default or a trigger, or name another with --column"));
        } else if !is_listed {
            return fault(format!("leaves out the column {column}"));
        }
    }
    let cause = match (row.try_get::<_, Option<&str>>(4)?, &outbox.row_filter) {
        (None, None) => return Ok(()),
        (Some(found), Some(wanted))
            if normal_form(sql, outbox, found).await? == normal_form(sql, outbox, wanted).await? =>
        {
            return Ok(());
        }
        (Some(found), None) => format!("filters rows by {found}"),
        _ => "does not filter rows as this --shard does".into(),
    };
    let remedy = format!("pass the --shard that the slot was made with; otherwise {RESET}");
    Err(Failure::operator(format!("the publication {name} {cause}"), remedy))
}

/// Postgres's own spelling of a condition, so that two can be compared.
async fn normal_form(sql: &Sql, outbox: &OutboxTable, condition: &str) -> Result<Vec<String>> {
    let plan = format!("EXPLAIN (VERBOSE, COSTS OFF) SELECT {condition} FROM {} WHERE false", outbox.table.qualified);
    let lines = sql.simple_query(&plan).await?.into_iter().filter_map(|message| match message {
        SimpleQueryMessage::Row(row) => row.get(0).filter(|line| line.contains("Output")).map(String::from),
        _ => None,
    });
    Ok(lines.collect())
}

pub async fn create(server: &Server, sql: &Sql, outbox: &OutboxTable) -> Result<()> {
    let (name, table) = (&outbox.definition.publication, &outbox.table.qualified);
    change(server, sql, outbox, &statements::publication(name, table, outbox.row_filter.as_deref())).await
}

/// Makes [`check`] pass, and leaves the publication's other tables and operations as they are.
pub async fn repair(server: &Server, sql: &Sql, outbox: &OutboxTable) -> Result<()> {
    match check(server, sql, outbox).await {
        Err(failure) if !failure.is_transient() => {}
        sound => return sound,
    }
    let query = "
        SELECT puballtables, EXISTS (SELECT FROM pg_publication_rel WHERE prpubid = p.oid AND prrelid = $2),
               concat_ws(',', 'insert', CASE WHEN pubupdate THEN 'update' END, CASE WHEN pubdelete THEN 'delete' END,
                         CASE WHEN pubtruncate THEN 'truncate' END)
        FROM pg_publication p WHERE pubname = $1";
    let Some(row) = sql.query_opt(query, &[&outbox.definition.publication, &outbox.table.oid]).await? else {
        return create(server, sql, outbox).await;
    };
    let (alter, table) =
        (format!("ALTER PUBLICATION {}", identifier(&outbox.definition.publication)), &outbox.table.qualified);
    let via_root = if outbox.table.is_partitioned { ", publish_via_partition_root = true" } else { "" };
    let mut steps = vec![format!("{alter} SET (publish = {}{via_root})", literal(row.try_get(2)?))];
    steps.extend(row.try_get::<_, bool>(1)?.then(|| format!("{alter} DROP TABLE {table}")));
    if !row.try_get::<_, bool>(0)? {
        steps.push(format!("{alter} ADD TABLE {}", statements::filtered(table, outbox.row_filter.as_deref())));
    }
    change(server, sql, outbox, &steps.join("; ")).await
}

async fn change(server: &Server, sql: &Sql, outbox: &OutboxTable, statements: &str) -> Result<()> {
    if outbox.row_filter.is_some() && server.version < 15 {
        return Err(Failure::operator("--shard needs publication row filters", "upgrade to Postgres 15 or later"));
    }
    let changed = async {
        sql.batch_execute(statements).await?;
        check(server, sql, outbox).await
    };
    sql.atomically("BEGIN", changed).await.map_err(|failure| {
        let code: Vec<&str> = statements.lines().map(str::trim).filter(|line| !line.starts_with("--")).collect();
        failure
            .during("cannot set up the publication")
            .if_denied(format!("have the table's owner run {}", code.join(" ")))
    })
}

/// Fails while every role may write tableless messages, and so publish as the service.
pub async fn check_emit_is_restricted(sql: &Sql) -> Result<()> {
    let query = "
        SELECT string_agg(format('REVOKE EXECUTE ON FUNCTION %s FROM PUBLIC;', oid::regprocedure), ' ') FROM pg_proc
        WHERE proname = 'pg_logical_emit_message' AND pronamespace = 'pg_catalog'::regnamespace
          AND has_function_privilege('public', oid, 'EXECUTE')";
    let revokes: Option<String> = sql.query_one_scalar(query, &[]).await?;
    revokes.map_or(Ok(()), |revokes| {
        let cause = "--message-prefix is unsafe while any role that can connect may call pg_logical_emit_message";
        Err(Failure::operator(cause, format!("as a superuser, run sql/emit.sql, or {revokes}")))
    })
}
