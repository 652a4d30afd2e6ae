//! A first start on a table that has rows already, some of which another relay has sent.

mod large;

use crate::support::*;

const NO_MARKS: &str = "ALTER TABLE outbox_messages DROP status, DROP published_at";
const UNTOUCHED: &str = "to_regnamespace('outbox_cdc') IS NULL AND NOT EXISTS (SELECT FROM pg_replication_slots)
                         AND NOT EXISTS (SELECT FROM pg_publication)";

#[test]
fn marks_that_are_not_the_standard_ones_are_refused_until_named_and_then_read_and_written() {
    let cases = [
        ("status state DEFAULT 'NEW'", "'SENT'", "status=SENT", "status=SENT: 3", "status = 'SENT'"),
        (
            "status text DEFAULT 'Scheduled'",
            "'Succeeded'",
            "status=Succeeded",
            "status=Succeeded: 3",
            "status = 'Succeeded'",
        ),
        ("status smallint DEFAULT 0", "2", "status=2", "status=2: 3", "status = 2"),
        ("sent_at timestamptz", "now()", "sent_at", "sent_at is set: 3", "sent_at IS NOT NULL"),
        ("processed boolean DEFAULT false", "true", "processed=true", "processed=true: 3", "processed"),
    ];
    for (column, sent, mark, count, is_marked) in cases {
        let scene = Scene::new();
        scene.pg.run(&format!(
            "CREATE TYPE state AS ENUM ('NEW', 'SENT'); {NO_MARKS}; ALTER TABLE outbox_messages ADD {column}"
        ));
        scene.insert_with(1..=3, &[(column.split(' ').next().unwrap(), sent)]);
        scene.insert(4..=5);
        let mut refused = scene.spawn(&[]);
        assert_eq!(refused.exit_code(), Some(1));
        let said = refused.fails(&[
            "5 rows",
            count,
            &format!("--sent-when {}", shell_words::quote(mark)),
            "--start-from table",
        ]);
        assert!(!said.contains("--sent-when 'status=NEW'"), "{said}");
        assert!(scene.pg.holds(UNTOUCHED), "{column}");

        scene.drain(&["--sent-when", mark, "--mark-published"]);
        scene.expect_once(4..=5);
        assert!(scene.pg.holds(&format!("(SELECT bool_and(({is_marked}) IS TRUE) FROM outbox_messages)")), "{column}");
        assert_eq!(scene.prune(&[]), [0; 0]);
    }
}

/// Row 1 was sent, row 2 waits, and row 3 was given up.
fn where_published_means_waiting() -> Scene {
    let scene = Scene::new();
    scene.pg.run("ALTER TABLE outbox_messages DROP published_at");
    scene.insert_with(1..=3, &[("status", "(ARRAY['COMPLETED', 'PUBLISHED', 'DEAD'])[n]")]);
    scene
}

#[test]
fn a_row_whose_status_published_means_waiting_is_neither_skipped_nor_pruned() {
    let scene = where_published_means_waiting();
    for command in [&[][..], &["init"], &["doctor"]] {
        scene.spawn(command).fails(&["status=COMPLETED: 1", "status=PUBLISHED: 1"]);
        assert!(scene.pg.holds(UNTOUCHED));
    }
    let marks = ["--sent-when", "status=COMPLETED", "--failed-when", "status=DEAD"];
    scene.run(&[&["init"], &marks[..]].concat());
    assert_eq!(scene.prune(&[]), [1, 2, 3]);
    scene.drain(&marks);
    scene.expect_once([2]);
    assert_eq!(scene.prune(&["--include-unproven"]), [3]);
}

#[test]
fn a_start_from_the_table_or_from_now_does_not_trust_an_unclear_mark() {
    let scene = where_published_means_waiting();
    scene.drain(&["--start-from", "table"]);
    scene.expect_once(1..=3);

    let scene = where_published_means_waiting();
    scene.drain(&["--start-from", "now"]);
    assert_eq!(scene.prune(&[]), [1, 2, 3]);
}

#[test]
fn a_status_that_disagrees_with_published_at_is_refused() {
    let scene = Scene::new();
    scene.insert_with(1..=2, &[("status", "'published'")]);
    scene.spawn(&[]).fails(&["disagree in 2", "--sent-when 'status=published'"]);
    assert!(scene.pg.holds(UNTOUCHED));
}

#[test]
fn doctor_and_init_say_how_many_rows_a_first_start_sends() {
    let scene = Scene::new();
    scene.insert_with(1..=4, &[("status", "'published'"), ("published_at", "now()")]);
    scene.insert_with(5..=6, &[("status", "'failed'")]);
    scene.insert(7..=9);
    assert_mentions(&scene.run(&["doctor"]), &["would send 3 rows"]);
    assert_mentions(&scene.run(&["doctor", "--start-from", "now"]), &["would send 0 rows"]);
    assert_mentions(&scene.run(&["init"]), &["3 rows to send first"]);
    assert_eq!(scene.json(&["init"])["backfill_rows"], 3);
    scene.drain(&[]);
    scene.expect_once(7..=9);
}

#[test]
fn a_role_without_the_schema_is_told_the_one_statement_that_it_needs() {
    let mut scene = Scene::new();
    scene.pg.run("CREATE ROLE relay LOGIN REPLICATION; GRANT SELECT ON outbox_messages TO relay");
    scene.pg.run(&sql_file("publication.sql"));
    scene.insert(1..=2);
    scene.database_url = scene.database_url.replace("//postgres@", "//relay@");
    let said = scene.spawn(&[]).fails(&["have an administrator run: CREATE SCHEMA outbox_cdc"]);
    assert!(scene.pg.holds("NOT EXISTS (SELECT FROM pg_replication_slots)"));

    let statement = said.split("have an administrator run: ").nth(1).unwrap().split(';').next().unwrap();
    scene.pg.run(statement);
    scene.drain(&[]);
    scene.expect_once(1..=2);
    assert_eq!(scene.json(&["verify"])["counts"]["delivered"], 2);
}

#[test]
fn a_mark_does_not_settle_a_row_that_was_skipped() {
    let scene = Scene::new();
    scene.insert(1..=3);
    scene.drain(&["--start-from", "now"]);
    scene.pg.run(&format!(
        "UPDATE outbox_messages SET status = 'published', published_at = now() WHERE outbox_id < '{}'",
        id(3)
    ));
    assert_eq!(scene.json(&["slot", "reset", "--dry-run"])["backfill_rows"], 3);
    assert_eq!(scene.prune(&[]), [1, 2, 3]);
}

#[test]
fn a_published_at_that_every_row_must_have_is_no_mark() {
    let scene = Scene::new();
    scene.pg.run("ALTER TABLE outbox_messages DROP status, ALTER published_at SET NOT NULL");
    scene.insert_with(1..=3, &[("published_at", "now()")]);
    scene.spawn(&["--exit-when-drained"]).fails(&["published_at", "NOT NULL"]);
    scene.drain(&["--start-from", "table"]);
    scene.expect_once(1..=3);
}

#[test]
fn the_largest_and_the_smallest_bigint_ids_are_found_and_marked() {
    let scene = Scene::new();
    scene.pg.run("ALTER TABLE outbox_messages DROP outbox_id, ADD outbox_id bigint PRIMARY KEY");
    let ids = "(ARRAY[9223372036854775807, -9223372036854775807 - 1, 9220000000000000000, 7])[n]";
    scene.insert_with(1..=4, &[("outbox_id", ids)]);
    scene.drain(&["--mark-published"]);
    scene.take(4);
    assert!(scene.pg.holds("(SELECT bool_and(status = 'published') FROM outbox_messages)"));
}
