//! The checks on how the Postgres server is set up, whatever the outbox is like.

use super::findings::Findings;
use crate::{
    cli::target::Target,
    net::is_local,
    outbox::failure::{Failure, Result},
    postgres::{identifier, slot},
};

pub async fn encryption(findings: &mut Findings, target: &Target<'_>) -> Result<()> {
    let is_encrypted: bool = target.sql.value("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()", &[]).await?;
    if target.server.is_pooled() {
        findings.ok("postgres TLS", "not checked, because Postgres sees only the pooler's connection");
        return Ok(());
    }
    let fix = "add sslmode=verify-full and sslrootcert to --database-url";
    match (is_encrypted, target.server.settings.tls.check_name) {
        (true, true) => findings.ok("postgres TLS", "encrypted, and the server is verified"),
        (true, false) => findings.warn("postgres TLS", "encrypted, but the server's name is not verified", fix),
        (false, _) if is_local(&target.server.host.address) => findings.ok("postgres TLS", "none, on this machine"),
        (false, _) => findings.warn("postgres TLS", "the connection is not encrypted", fix),
    }
    Ok(())
}

/// `status` and `slot peek` each need one slot and one sender beside the relay's.
pub async fn capacity(findings: &mut Findings, target: &Target<'_>, is_running: bool) -> Result<()> {
    let query = "SELECT current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots),
                        current_setting('max_wal_senders')::int - (SELECT count(*) FROM pg_stat_replication)";
    let row = target.sql.row(query, &[]).await?;
    for (check, setting, free, needed) in [
        ("free slots", "max_replication_slots", row.try_get::<_, i64>(0)?, i64::from(target.slot.is_none())),
        ("free senders", "max_wal_senders", row.try_get(1)?, i64::from(!is_running)),
    ] {
        let fix = format!("raise {setting}, and restart Postgres");
        match free - needed {
            ..0 => findings.fault(check, Failure::operator("none is left for the relay", fix)),
            0 => findings.warn(
                check,
                "none is spare, so `status` cannot count messages and `slot peek` cannot list them",
                fix,
            ),
            _ => findings.ok(check, free.to_string()),
        }
    }
    Ok(())
}

pub async fn wal_limit(findings: &mut Findings, target: &Target<'_>) -> Result<()> {
    let limit: String = target.sql.value("SELECT current_setting('max_slot_wal_keep_size')", &[]).await?;
    match limit.as_str() {
        "-1" => findings.warn(
            "WAL limit",
            "max_slot_wal_keep_size is unbounded, so a stopped relay can fill the disk",
            "ALTER SYSTEM SET max_slot_wal_keep_size = '20GB', or what the disk can spare; SELECT pg_reload_conf()",
        ),
        limit => findings.ok("WAL limit", format!("max_slot_wal_keep_size is {limit}")),
    }
    Ok(())
}

/// Settings that treat the slot or its reader as something that it is not.
pub async fn hazards(findings: &mut Findings, target: &Target<'_>) -> Result<()> {
    let query = format!(
        "SELECT {}, nullif(current_setting('idle_replication_slot_timeout', true), '0')",
        slot::COUNTS_AS_STANDBY
    );
    let row = target.sql.row(&query, &[]).await?;
    if row.try_get(0)? {
        findings.fault("synchronous standbys", slot::counts_as_standby());
    }
    if let Some(timeout) = row.try_get::<_, Option<&str>>(1)? {
        findings.warn(
            "idle slots",
            format!(
                "idle_replication_slot_timeout is {timeout}, so the slot is invalidated if no relay runs for that long"
            ),
            "set it to 0, or longer than any outage that the slot should outlast",
        );
    }
    Ok(())
}

pub async fn failover(findings: &mut Findings, target: &Target<'_>) -> Result<()> {
    let query = "
        SELECT EXISTS (SELECT FROM pg_replication_slots WHERE slot_type = 'physical')
               OR EXISTS (SELECT FROM pg_stat_replication JOIN pg_stat_activity a USING (pid) WHERE a.datid IS NULL),
               coalesce(awaited, ''),
               (SELECT string_agg(name, ', ') FROM string_to_table(awaited, ',') listed, btrim(listed, ' \"') name
                WHERE NOT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = name AND active))
        FROM current_setting('synchronized_standby_slots', true) awaited";
    let row = target.sql.row(query, &[]).await?;
    let (has_standby, awaited, absent): (bool, &str, Option<&str>) =
        (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?);
    let is_failover_slot = target.slot.as_ref().is_none_or(|slot| slot.failover);
    if let Some(absent) = absent.filter(|_| is_failover_slot) {
        let cause =
            format!("synchronized_standby_slots names {absent}, which no standby is using, so the slot is held back");
        findings.fault("failover", Failure::operator(cause, "bring the standby back, or take it out of that setting"));
    } else if !has_standby {
        findings.ok("failover", "there is no standby");
    } else if target.server.version < 17 {
        let fix = "upgrade to Postgres 17, or keep delivered rows for a while and run `outbox-cdc slot reset` after \
                   a failover";
        findings.warn("failover", "Postgres itself does not copy slots to standbys in this version", fix);
    } else if !is_failover_slot {
        let fix = format!(
            "stop the relay and, on a replication connection, run ALTER_REPLICATION_SLOT {} (FAILOVER true)",
            identifier(target.name)
        );
        findings.warn("failover", "this is no failover slot, so a promotion loses it", fix);
    } else if awaited.is_empty() {
        let fix = "name the standby's slot in synchronized_standby_slots; \
                   on the standby set sync_replication_slots and hot_standby_feedback";
        findings.warn("failover", "a message can be published before the standby has its commit", fix);
    } else {
        findings.ok("failover", format!("a failover slot that waits for {awaited}"));
    }
    Ok(())
}
