//! `--listen`

use crate::support::{proxy::Mode, *};

#[test]
fn the_metrics_follow_a_stall_and_its_end() {
    let scene = Scene::new();
    let relay = scene.relay(&[]);
    scene.insert(1..=5);
    relay.wait_for_metric("messages_published_total", |count| count == 5.0);
    assert_eq!(
        ["commit_to_ack_seconds_count", "active", "oldest_pending_age_seconds"].map(|name| relay.metric(name)),
        [5.0, 1.0, 0.0]
    );
    assert_eq!(relay.metric("slot_safe_wal_bytes"), f64::INFINITY);

    scene.insert_unroutable(6..=8);
    relay.wait_for_metric("oldest_pending_age_seconds", |age| age > 2.0);
    relay.wait_for_metric("slot_lag_bytes", |bytes| bytes > 0.0);
    relay.wait_for_metric("messages_refused_total unroutable", |count| count > 1.0);
    assert!(relay.metric("messages_retried_total") > 0.0);
    assert!(relay.metric("pending_messages") == 3.0 && relay.metric("slot_retained_wal_bytes") > 0.0);
    assert!(!relay.get("/metrics").1.contains("other.thing"));

    scene.bind_the_rest();
    relay.wait_for_metric("messages_published_total", |count| count == 8.0);
    assert_eq!(
        ["pending_messages", "in_flight_messages", "oldest_pending_age_seconds"].map(|name| relay.metric(name)),
        [0.0; 3]
    );
}

#[test]
fn a_broker_outage_fails_readiness_but_not_liveness_and_a_standby_is_ready() {
    let mut scene = Scene::new();
    let broker = scene.proxy_broker();
    let (relay, standby) = (scene.relay(&[]), scene.spawn(&[]));
    wait_for("both to be ready", || {
        relay.get("/readyz") == (200, "active\n".into()) && standby.get("/readyz") == (200, "standby\n".into())
    });
    broker.set(Mode::Down);
    broker.cut();
    scene.insert(1..=2);
    wait_for("readiness to fail", || relay.get("/readyz").0 == 503);
    relay.wait_for_metric("oldest_pending_age_seconds", |age| age > 0.0);
    assert_eq!((relay.get("/healthz").0, standby.get("/readyz").0, relay.get("/other").0), (200, 200, 404));
    assert!(relay.metric("reconnects_total broker") > 0.0 && relay.metric("link_up broker") == 0.0);
}

#[test]
fn a_metric_counts_the_paused_event_types() {
    let scene = Scene::new();
    let relay = scene.relay(&[]);
    assert_eq!(relay.metric("paused_event_types"), 0.0);
    scene.run(&["held", "add", "--event-type", "order.confirmed"]);
    relay.wait_for_metric("paused_event_types", |count| count == 1.0);
    scene.run(&["held", "retry", "--event-type", "order.confirmed", "--yes"]);
    relay.wait_for_metric("paused_event_types", |count| count == 0.0);
}
