//! `--source poll`.

mod delivery;
mod lease;
mod pooler;
mod starting;
mod switching;

pub use self::pooler::Pooler;
use crate::support::*;

pub const POLL: [&str; 2] = ["--source", "poll"];

fn polling<'a>(more: &[&'a str]) -> Vec<&'a str> {
    [&POLL, more].concat()
}

/// A database without logical decoding, and a role that may only read and update the table and use its own schema.
fn modest_scene() -> Scene {
    let mut scene = Scene::on(Postgres::start(&["wal_level=replica"]), Rabbit::shared(), "classic");
    scene.pg.run(&sql_file("poll_index.sql"));
    scene.pg.run(
        "CREATE ROLE poller LOGIN; GRANT SELECT, UPDATE ON outbox_messages TO poller;
         CREATE SCHEMA outbox_cdc; GRANT USAGE, CREATE ON SCHEMA outbox_cdc TO poller",
    );
    scene.database_url = format!("postgres://poller@127.0.0.1:{}/postgres", scene.pg.port);
    scene
}

fn pooled_scene() -> (Scene, Pooler) {
    let mut scene = modest_scene();
    let pooler = Pooler::before(&scene.pg, "poller");
    scene.database_url = format!("postgres://poller@127.0.0.1:{}/postgres", pooler.port);
    (scene, pooler)
}

fn unmarked(scene: &Scene) -> Vec<u64> {
    let query = "SELECT right(outbox_id::text, 12) FROM outbox_messages WHERE published_at IS NULL ORDER BY 1";
    scene.pg.column(query).iter().map(|number| number.parse().unwrap()).collect()
}

#[track_caller]
fn wait_until_marked(scene: &Scene) {
    scene.pg.wait_until("NOT EXISTS (SELECT FROM outbox_messages WHERE published_at IS NULL OR status <> 'published')");
}
