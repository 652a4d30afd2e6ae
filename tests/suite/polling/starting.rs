//! What a poller refuses, and what leads an operator to it.

use super::*;

/// The statement in the text that begins with those words.
fn statement<'a>(text: &'a str, start: &str) -> &'a str {
    text[text.find(start).unwrap()..].split([';', '\n']).next().unwrap()
}

#[test]
fn the_refusals_of_wal_level_the_role_and_a_pooler_mention_polling() {
    let (scene, _pooler) = pooled_scene();
    scene.spawn(&[]).fails(&["pooler", "--source poll"]);
    scene.spawn(&["--database-url", &scene.pg.url()]).fails(&["wal_level", "--source poll"]);
    let logical = Scene::new();
    logical.pg.run("CREATE ROLE poller LOGIN; GRANT SELECT ON outbox_messages TO poller");
    let url = format!("postgres://poller@127.0.0.1:{}/postgres", logical.pg.port);
    logical.spawn(&["--database-url", &url]).fails(&["REPLICATION", "--source poll"]);
}

#[test]
fn a_table_with_no_mark_is_refused_with_the_statement_that_adds_one() {
    let scene = modest_scene();
    scene.pg.run("ALTER TABLE outbox_messages DROP status, DROP published_at");
    scene.insert(1..=3);
    let said = scene.spawn(&POLL).fails(&["no column that marks a row as sent"]);
    assert!(scene.pg.holds("to_regclass('outbox_cdc.slots') IS NULL"));
    scene.pg.run(statement(&said, "ALTER TABLE"));
    assert_mentions(&said, &["--sent-when published_at"]);
    scene.drain(&polling(&["--sent-when", "published_at"]));
    scene.drain(&POLL);
    scene.expect_once(1..=3);
}

#[test]
fn a_poller_without_update_is_refused_with_the_grant() {
    let scene = modest_scene();
    scene.pg.run("REVOKE UPDATE ON outbox_messages FROM poller");
    scene.spawn(&POLL).fails(&["GRANT UPDATE", "published_at"]);
}

#[test]
fn doctor_gives_the_partial_index_that_polling_lacks() {
    let scene = Scene::new();
    let doctor = |more: &[&str]| scene.run(&[&["doctor"], &polling(more)[..]].concat());
    // An index of all rows is no help.
    scene.pg.run(&sql_file("indexes.sql"));
    scene.pg.run("ALTER TABLE outbox_messages ADD processed boolean");
    scene.insert(1..=100);
    scene.pg.run("ANALYZE outbox_messages");
    for flags in [&["--sent-when", "processed=true"][..], &["--start-from", "table"]] {
        let said = doctor(flags);
        assert_mentions(&said, &["each poll reads all"]);
        scene.pg.run(statement(&said, "CREATE INDEX"));
        assert!(!doctor(flags).contains("CREATE INDEX"));
    }
    let indexed = modest_scene();
    assert!(!indexed.run(&["doctor", "--source", "poll"]).contains("CREATE INDEX"));
}

#[test]
fn the_slot_commands_and_tableless_messages_are_refused_under_polling() {
    let scene = modest_scene();
    scene.spawn(&polling(&["--message-prefix", "outbox"])).fails(&["polling cannot deliver them"]);
    scene.drain(&POLL);
    let commands: [&[&str]; 3] = [&["peek"], &["advance", "--to", "0/1", "--yes"], &["reset", "--yes"]];
    for command in commands {
        scene.spawn(&[&["slot"], command].concat()).fails(&["--source poll, which has no replication slot"]);
    }
}

#[test]
fn a_poller_that_starts_from_now_leaves_the_older_rows_unsent() {
    let scene = modest_scene();
    scene.insert(1..=3);
    let _relay = scene.relay(&polling(&["--start-from", "now"]));
    scene.insert(4..=4);
    wait_until_marked(&scene);
    scene.expect_once([4]);
    assert_eq!(scene.json(&["verify"])["counts"]["skipped"], 3);
}

#[test]
fn a_poller_leaves_alone_a_slot_that_it_never_read() {
    let scene = Scene::new();
    scene.create_slot_by_hand();
    scene.spawn(&POLL).fails(&["no relay has read"]);
    assert!(scene.pg.holds("EXISTS (SELECT FROM pg_replication_slots)"));
}

#[test]
fn a_row_without_an_id_is_named_until_it_has_one_and_the_others_go_on() {
    let scene = modest_scene();
    scene.pg.run(
        "ALTER TABLE outbox_messages DROP CONSTRAINT outbox_messages_pkey, ALTER outbox_id DROP NOT NULL,
                                     ALTER outbox_id TYPE text",
    );
    for (number, missing) in [(1, "NULL"), (3, "''")] {
        scene.insert_with(number..=number, &[("outbox_id", missing)]);
        scene.insert(number + 1..=number + 1);
        let place = scene.pg.value("SELECT ctid FROM outbox_messages WHERE concat(outbox_id) = ''");
        scene.spawn(&polling(&["--exit-when-drained"])).fails(&["id is NULL or empty", &place]);
        scene.expect_once([number + 1]);

        let relay = scene.relay(&POLL);
        wait_for("status to name the row", || scene.run(&["status"]).contains(&place));
        scene.pg.run(&format!("UPDATE outbox_messages SET outbox_id = '{}' WHERE ctid = '{place}'", id(number)));
        scene.expect_once([number]);
        wait_for("status to say so", || scene.status()["blocker"].is_null());
        relay.stop();
    }
}

#[test]
fn drop_removes_a_polled_name_through_a_pooler_and_its_relays_do_not_bring_it_back() {
    let (scene, _pooler) = pooled_scene();
    let relays = [scene.relay(&POLL), scene.spawn(&POLL)];
    scene.insert_unroutable(1..=3);
    scene.spawn(&["slot", "drop"]).fails(&["3 messages", "--yes"]);
    scene.run(&["slot", "drop", "--yes"]);
    for relay in relays {
        relay.fails(&["decommissioned", "outbox-cdc init"]);
    }
    assert_mentions(&scene.run(&["slot", "drop"]), &["dropped already"]);

    scene.bind_the_rest();
    scene.run(&["init"]);
    scene.drain(&POLL);
    scene.expect_once(1..=3);
}
