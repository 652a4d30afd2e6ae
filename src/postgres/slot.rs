//! The replication slot.

use std::time::Duration;

use tokio_postgres::types::PgLsn;

use super::{RESET, identifier, name::SlotName, replication::Replication, server::Server, sql::Sql};
use crate::outbox::{
    failure::{Failure, Result},
    lsn::Lsn,
};

#[derive(Clone, Debug)]
pub struct Slot {
    pub name: SlotName,
    /// `None` while the slot is being created.
    pub confirmed: Option<Lsn>,
    /// The end of the WAL that is on disk.
    pub wal_end: Lsn,
    pub retained_bytes: u64,
    /// WAL that may still be written before the slot is invalidated. `None` if there is no limit.
    pub safe_bytes: Option<i64>,
    pub reader_pid: Option<i32>,
    pub invalidated: Option<String>,
    pub failover: bool,
    /// Why this is no slot for the relay to read, or to drop.
    pub foreign: Option<String>,
    two_phase: bool,
}

impl Slot {
    pub async fn find(sql: &Sql, name: &SlotName) -> Result<Option<Self>> {
        // Through jsonb, because the view's columns differ between versions.
        let query = "SELECT confirmed_flush_lsn, pg_current_wal_flush_lsn(), restart_lsn, safe_wal_size, active_pid,
                            coalesce(j->>'invalidation_reason', CASE WHEN wal_status = 'lost' THEN 'wal_removed' END),
                            coalesce((j->>'failover')::bool, false), two_phase,
                            CASE WHEN slot_type <> 'logical' THEN 'is a physical slot'
                                 WHEN database <> current_database() THEN 'belongs to the database ' || database
                                 WHEN plugin <> 'pgoutput' THEN 'uses the plugin ' || plugin || ', not pgoutput' END
                     FROM pg_replication_slots s, to_jsonb(s) j WHERE slot_name = $1";
        let Some(row) = sql.optional_row(query, &[&&**name]).await? else { return Ok(None) };
        let wal_end: Lsn = row.try_get(1)?;
        Ok(Some(Self {
            name: name.clone(),
            confirmed: row.try_get(0)?,
            wal_end,
            retained_bytes: row.try_get::<_, Option<Lsn>>(2)?.map_or(0, |restart| wal_end.bytes_after(restart)),
            safe_bytes: row.try_get(3)?,
            reader_pid: row.try_get(4)?,
            invalidated: row.try_get(5)?,
            failover: row.try_get(6)?,
            two_phase: row.try_get(7)?,
            foreign: row.try_get(8)?,
        }))
    }

    pub fn lag_bytes(&self) -> u64 {
        self.confirmed.map_or(0, |confirmed| self.wal_end.bytes_after(confirmed))
    }

    pub fn check_is_ours(&self) -> Result<()> {
        self.foreign.as_ref().map_or(Ok(()), |why| {
            Err(Failure::operator(format!("the slot {} {why}", self.name), "correct --slot or --database-url"))
        })
    }

    /// The confirmed position of a slot that the relay can read.
    pub fn usable(&self) -> Result<Lsn> {
        self.check_is_ours()?;
        let name = &self.name;
        if let Some(reason) = &self.invalidated {
            return Err(Failure::operator(format!("the slot {name} was invalidated ({reason})"), RESET));
        }
        if self.two_phase {
            return Err(Failure::operator(
                format!("the slot {name} sends prepared transactions before they commit"),
                RESET,
            ));
        }
        self.confirmed.ok_or_else(|| Failure::outage(format!("the slot {name} is still being created")))
    }
}

/// Waits until nothing reads the slot. The caller owns the slot's lock, so a reader that is ours was
/// left behind by a relay that is gone, and is ended. Any other reader is left alone.
pub async fn terminate_stale_walsender(server: &Server, sql: &Sql, name: &SlotName) -> Result<Option<Slot>> {
    for _ in 0..50 {
        let slot = Slot::find(sql, name).await?;
        let Some(pid) = slot.as_ref().filter(|slot| slot.foreign.is_none()).and_then(|slot| slot.reader_pid) else {
            return Ok(slot);
        };
        let query = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE pid = $1
                     AND application_name IN ($2, 'outbox-cdc')";
        match sql.execute(query, &[&pid, &server.settings.application_name]).await {
            Err(failure) if !matches!(failure, Failure::Denied(_)) => return Err(failure),
            _ => tokio::time::sleep(Duration::from_millis(20)).await,
        }
    }
    let query = "SELECT format('process %s (%s)', active_pid, application_name) FROM pg_replication_slots
                 JOIN pg_stat_activity ON pid = active_pid WHERE slot_name = $1";
    let reader: Option<String> = sql.values(query, &[&&**name]).await?.pop();
    Err(Failure::outage(format!("the slot {name} is being read by {}", reader.as_deref().unwrap_or("another process"))))
}

/// Returns where the slot starts, and a snapshot of exactly what it will not carry. The snapshot lasts
/// until the connection is next used. Postgres waits here for every open write transaction.
pub async fn create(
    server: &Server,
    replication: &mut Replication,
    name: &SlotName,
    failover: bool,
) -> Result<(Lsn, String)> {
    let options = match server.version {
        ..15 => "EXPORT_SNAPSHOT",
        17.. if failover => "(SNAPSHOT 'export', FAILOVER true)",
        _ => "(SNAPSHOT 'export')",
    };
    replication.lift_deadlines().await?;
    let rows =
        replication.query(&format!("CREATE_REPLICATION_SLOT {} LOGICAL pgoutput {options}", identifier(name))).await?;
    Ok((super::replication::field(&rows, 1)?, super::replication::field(&rows, 2)?))
}

/// Makes an existing slot a failover slot, or no longer one, where Postgres has such slots.
pub async fn set_failover(server: &Server, replication: &mut Replication, slot: &Slot, failover: bool) -> Result<()> {
    if server.version >= 17 && slot.failover != failover {
        replication.query(&format!("ALTER_REPLICATION_SLOT {} (FAILOVER {failover})", identifier(&slot.name))).await?;
    }
    Ok(())
}

/// The transactions that a slot's creation is waiting for.
pub async fn creation_blockers(sql: &Sql, creator_pid: i32) -> Result<Option<String>> {
    let query = "
        SELECT string_agg(CASE WHEN b.pid = 0 THEN 'a prepared transaction'
                               ELSE concat('the open transaction of process ', b.pid,
                                           ' (user ', usename, ', application ', application_name, ')') END, ', ')
        FROM unnest(pg_blocking_pids($1)) b(pid) LEFT JOIN pg_stat_activity USING (pid)";
    sql.value(query, &[&creator_pid]).await
}

pub async fn drop(server: &Server, sql: &Sql, name: &SlotName) -> Result<()> {
    if let Some(slot) = terminate_stale_walsender(server, sql, name).await? {
        slot.check_is_ours()?;
        sql.execute("SELECT pg_drop_replication_slot($1)", &[&&**name]).await?;
    }
    Ok(())
}

/// Postgres reads all the WAL up to there, which can take long.
pub async fn advance(sql: &Sql, name: &SlotName, to: Lsn) -> Result<()> {
    let statement = "SELECT pg_replication_slot_advance($1, $2)::text";
    sql.patiently("BEGIN", sql.execute(statement, &[&&**name, &PgLsn::from(to.0)])).await.map(std::mem::drop)
}

/// Gives a position past every commit that is visible now, which a walsender will soon reach. An asynchronous commit
/// is visible before it is flushed. Spending a transaction id makes the WAL writer flush past the position even if
/// nothing else is written.
pub const COMMITTED_SO_FAR: &str = "
    SELECT inserted, CASE WHEN pg_current_wal_flush_lsn() < inserted THEN pg_current_xact_id()::text END
    FROM pg_current_wal_insert_lsn() inserted";

pub async fn committed_so_far(sql: &Sql) -> Result<Lsn> {
    sql.value(COMMITTED_SO_FAR, &[]).await
}

/// The pgoutput slots that read one of the tables through a publication of their own name.
pub async fn namesakes_reading(sql: &Sql, tables: &Vec<u32>) -> Result<Vec<String>> {
    let query = "
        SELECT slot_name::text FROM pg_replication_slots JOIN pg_publication p ON pubname = slot_name
        WHERE plugin = 'pgoutput' AND database = current_database()
          AND EXISTS (SELECT FROM pg_get_publication_tables(pubname) WHERE relid = ANY($1))";
    sql.values(query, &[tables]).await
}

pub async fn check_wal_level(sql: &Sql) -> Result<()> {
    // From Postgres 19 on, a logical slot raises the level by itself.
    let query = "SELECT current_setting('wal_level'), current_setting('effective_wal_level', true) IS NOT NULL";
    let row = sql.row(query, &[]).await?;
    match (row.try_get(0)?, row.try_get(1)?) {
        ("logical", _) | ("replica", true) => Ok(()),
        (level, _) => Err(Failure::operator(
            format!("wal_level is {level}"),
            "ALTER SYSTEM SET wal_level = logical, then restart Postgres; until then, use --source poll",
        )),
    }
}

/// A condition that holds while `synchronous_standby_names` matches this program's connections.
pub const COUNTS_AS_STANDBY: &str = r#"
    EXISTS (SELECT FROM regexp_matches(current_setting('synchronous_standby_names'), '"((?:[^"]|"")*)"|([^[:space:],()"]+)', 'g') part,
                        coalesce(replace(part[1], '""', '"'), part[2]) listed
            WHERE listed = '*' OR lower(listed) = lower(current_setting('application_name')))"#;

pub fn counts_as_standby() -> Failure {
    Failure::operator(
        "synchronous_standby_names matches the relay, so Postgres would take its confirmations for those of a standby \
         and release commits that no standby has. Messages flow, but the slot is not moved and keeps its WAL",
        "list the standbys by name in synchronous_standby_names, without '*' or the relay's application_name",
    )
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SenderState {
    /// Working through WAL, during which it may be silent for long.
    Decoding,
    /// Held back by `synchronized_standby_slots`, having sent this much.
    AwaitingStandby(Option<Lsn>),
    Idle,
}

pub async fn sender_state(sql: &Sql, slot: &Slot) -> Result<SenderState> {
    let query = "SELECT wait_event_type, wait_event, (SELECT sent_lsn FROM pg_stat_replication WHERE pid = $1)
                 FROM pg_stat_get_activity($1) WHERE $1 IS NOT NULL";
    let Some(row) = sql.optional_row(query, &[&slot.reader_pid]).await? else {
        return Ok(SenderState::Idle);
    };
    Ok(match (row.try_get(0)?, row.try_get(1)?) {
        (_, Some("WaitForStandbyConfirmation")) => SenderState::AwaitingStandby(row.try_get(2)?),
        (Some("Client"), _) => SenderState::Idle,
        _ => SenderState::Decoding,
    })
}
