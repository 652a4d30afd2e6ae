//! Telling the broker's outages from an operator's mistakes.

use std::{
    fs,
    time::{Duration, Instant},
};

use lapin::ExchangeKind;
use serde_json::Value;

use crate::{
    streams::Streamed,
    support::{process::unique, queue::Queue, *},
};

/// What `doctor` says at that level, one finding to a line with its check and its fix.
#[track_caller]
fn findings(scene: &Scene, flags: &[&str], level: &str) -> String {
    let mut doctor = scene.spawn(&[&["doctor", "--json"], flags].concat());
    doctor.exit_code();
    let report: Value = serde_json::from_str(&doctor.output()).unwrap();
    let found = report["findings"].as_array().unwrap().iter().filter(|finding| finding["level"] == level);
    found.map(|finding| format!("{finding}\n")).collect()
}

#[track_caller]
fn stream_faults(streamed: &Streamed, more: &[&str]) -> String {
    findings(&streamed.scene, &streamed.flags(more), "fault")
}

fn stream_url(streamed: &Streamed, user: &str, vhost: &str) -> String {
    format!("rabbitmq-stream://{user}:secret@127.0.0.1:{}/{vhost}", streamed.proxy.port)
}

fn log_in_as(scene: &Scene, user: &str, password: &str) -> String {
    scene.rabbit.url().replace("guest:guest", &format!("{user}:{password}"))
}

/// Declares the stream `NAME-SUFFIX`, and binds it to an exchange with the name that the relay is given.
fn bind_stream(streamed: &Streamed, suffix: &str, kind: ExchangeKind, key: &str) -> Queue {
    let stream = Queue { name: format!("{}-{suffix}", streamed.stream.name), ..streamed.stream.clone() };
    stream.declare("stream", None);
    stream.bind_to(&streamed.stream.name, kind, key);
    stream
}

#[test]
fn a_stream_waits_out_a_disk_alarm_and_doctor_sees_it() {
    let streamed = Streamed::on(Rabbit::private());
    let scene = &streamed.scene;
    scene.rabbit.set_disk_alarm(true);
    assert_mentions(&stream_faults(&streamed, &[]), &["alarms", "disk alarm", "free disk space"]);
    let relay = scene.spawn(&streamed.flags(&[]));
    relay.wait_for_log("disk alarm");
    relay.wait_for_each(&["free disk space"]);
    scene.rabbit.set_disk_alarm(false);
    relay.wait_for_log("relaying");
    scene.rabbit.set_memory_alarm(true);
    assert_eq!(stream_faults(&streamed, &[]), "");
    scene.insert(1..=1);
    scene.wait_until_confirmed();
    scene.rabbit.set_memory_alarm(false);

    // An open connection is told nothing. The broker only stops reading from it.
    scene.rabbit.set_disk_alarm(true);
    let mentions = relay.log().matches("disk alarm").count();
    let mut last = 1;
    wait_for("the relay to name the alarm again", || {
        last += 1;
        scene.insert(last..=last);
        relay.log().matches("disk alarm").count() > mentions
    });
    scene.rabbit.set_disk_alarm(false);
    scene.wait_until_confirmed();
    assert_eq!(streamed.stored(), (1..=last).collect::<Vec<_>>());
}

#[test]
fn each_permission_that_a_stream_user_lacks_is_named_by_the_relay_and_by_doctor() {
    let mut streamed = Streamed::on(Rabbit::shared());
    let user = unique("user");
    streamed.url = stream_url(&streamed, &user, "%2f");
    let (scene, name) = (&streamed.scene, &streamed.stream.name);
    for (patterns, permission) in [
        (["^$", ".*", ".*"], "configure permission"),
        ([".*", ".*", "^$"], "read permission"),
        (["^$", "^$", ".*"], "write permission"),
    ] {
        scene.rabbit.add_user_with(&user, "/", patterns);
        assert_mentions(&stream_faults(&streamed, &[]), &[permission, name, "set_permissions"]);
        scene.spawn(&streamed.flags(&[])).fails(&[permission, name, "set_permissions"]);
    }
    let only_it = format!("^{name}(-.+)?$");
    scene.rabbit.ctl(&["set_permissions", &user, "^$", &only_it, &only_it]);
    assert_eq!(stream_faults(&streamed, &[]), "");
    scene.insert(1..=3);
    scene.drain(&streamed.flags(&[]));
    assert_eq!(streamed.stored(), [1, 2, 3]);
}

#[test]
fn doctor_creates_no_stream_and_no_exchange() {
    let mut streamed = Streamed::on(Rabbit::shared());
    streamed.stream.name = unique("absent") + "x";
    let (scene, name) = (&streamed.scene, &streamed.stream.name);
    assert_eq!(stream_faults(&streamed, &["--amqp-url", &scene.rabbit.url()]), "");
    let faults = stream_faults(&streamed, &["--partitions", "2"]);
    assert_eq!(faults.contains("add_super_stream"), scene.rabbit.is_older_than([3, 13]), "{faults}");
    let flags = ["--amqp-url", &scene.rabbit.url(), "--exchange", name];
    assert_mentions(&findings(scene, &flags, "warning"), &["does not exist"]);
    assert_eq!(scene.rabbit.names_with(name), [""; 0]);
    streamed.stream.declare("classic", None);
    assert_eq!(scene.rabbit.names_with(name), [name.as_str()]);
}

#[test]
fn a_stream_whose_name_another_kind_of_queue_has_is_refused() {
    let streamed = Streamed::on(Rabbit::shared());
    streamed.stream.declare("classic", None);
    assert_mentions(&findings(&streamed.scene, &streamed.flags(&[]), "ok"), &["unless another kind", "--amqp-url"]);
    let faults = stream_faults(&streamed, &["--amqp-url", &streamed.scene.rabbit.url()]);
    assert_mentions(&faults, &["another queue has the name", "another --stream"]);
    streamed.scene.spawn(&streamed.flags(&[])).fails(&["another kind of queue", "another --stream"]);
}

#[test]
fn an_exchange_with_a_stream_bound_to_it_is_not_taken_for_a_super_stream() {
    let mut streamed = Streamed::on(Rabbit::shared());
    for (kind, key) in [(ExchangeKind::Topic, "#"), (ExchangeKind::Headers, ""), (ExchangeKind::Direct, "paid")] {
        streamed.stream.name = unique("exchange");
        let audit = bind_stream(&streamed, "audit", kind, key);
        let phrases = ["is an exchange", &audit.name, "--partitions 1"];
        assert_mentions(&stream_faults(&streamed, &[]), &phrases);
        streamed.scene.spawn(&streamed.flags(&["--exit-when-drained"])).fails(&phrases);
    }
    assert_eq!(stream_faults(&streamed, &["--partitions", "1"]), "");
}

#[test]
fn a_super_stream_whose_partitions_are_named_by_their_keys_is_recognised() {
    let streamed = Streamed::on(Rabbit::shared());
    let partitions = ["east", "west"].map(|key| bind_stream(&streamed, key, ExchangeKind::Direct, key));
    assert_eq!(stream_faults(&streamed, &[]), "");
    streamed.scene.insert(1..=AGGREGATES);
    streamed.scene.drain(&streamed.flags(&[]));
    let mut stored = partitions.map(|partition| partition.read_stream(|message| message.number())).concat();
    stored.sort_unstable();
    assert_eq!(stored, (1..=AGGREGATES).collect::<Vec<_>>());
}

#[test]
fn a_refused_vhost_on_the_stream_port_is_waited_for_where_it_can_mean_a_limit() {
    let mut streamed = Streamed::on(Rabbit::private());
    streamed.url = stream_url(&streamed, "relay", "orders");
    let (scene, rabbit) = (&streamed.scene, &streamed.scene.rabbit);
    // The code is the same for a limit as for a missing vhost, and only the broker's version tells what it can mean.
    rabbit.add_user("relay", "/", ".*", ".*");
    rabbit.report_version("4.2.6");
    scene.spawn(&streamed.flags(&[])).fails(&["vhost orders does not exist", "correct the vhost"]);
    rabbit.report_version("4.2.7");
    assert_mentions(&stream_faults(&streamed, &[]), &["connection limit", "correct the vhost"]);
    let relay = scene.spawn(&streamed.flags(&[]));
    relay.wait_for_log("connection limit");
    rabbit.add_user("relay", "orders", ".*", ".*");
    scene.insert(1..=3);
    relay.wait_for_metric("messages_published_total", |count| count == 3.0);
}

#[test]
fn a_connection_limit_and_a_stopped_vhost_are_waited_out() {
    let scene = Scene::on(Postgres::start(&[]), Rabbit::private(), "classic");
    let rabbit = &scene.rabbit;
    scene.spawn(&["--amqp-url", &scene.amqp_url.replace("%2f", "rate-limits")]).fails(&["correct the vhost"]);

    rabbit.ctl(&["set_vhost_limits", r#"{"max-connections": 0}"#]);
    assert_mentions(&findings(&scene, &[], "fault"), &["raise the connection limit"]);
    let relay = scene.spawn(&[]);
    scene.insert(1..=3);
    relay.wait_for_log("raise the connection limit");
    rabbit.stop_vhost();
    rabbit.ctl(&["clear_vhost_limits"]);
    relay.wait_for_log("restart_vhost");
    rabbit.ctl(&["restart_vhost"]);
    scene.queue.declare("classic", None);
    scene.queue.bind(&scene.exchange, "#");
    scene.expect_once(1..=3);
}

#[test]
fn a_stream_outlasts_a_stopped_vhost() {
    let streamed = Streamed::on(Rabbit::private());
    let scene = &streamed.scene;
    scene.rabbit.stop_vhost();
    scene.insert(1..=3);
    let relay = scene.spawn(&streamed.flags(&[]));
    wait_for("the relay to try", || streamed.proxy.accepted() >= 3);
    scene.rabbit.ctl(&["restart_vhost"]);
    relay.wait_for_metric("messages_published_total", |count| count == 3.0);
    assert_eq!(streamed.stored(), [1, 2, 3]);
}

#[test]
fn an_expired_token_is_replaced_from_the_file_and_no_message_is_blamed() {
    let scene = Scene::on(Postgres::start(&[]), Rabbit::private(), "classic");
    let file = scene.pg.dir.join("amqp-url");
    scene.rabbit.accept_tokens();
    let lasting = scene.rabbit.token(3_600);
    scene.run(&["init"]);
    // It has to last until the relay has connected.
    let seconds = 12;
    fs::write(&file, log_in_as(&scene, "relay", &scene.rabbit.token(seconds))).unwrap();
    let issued = Instant::now();
    let relay = scene.relay(&["--amqp-url-file", file.to_str().unwrap(), "--on-failure", "hold-aggregate"]);
    fs::write(&file, log_in_as(&scene, "relay", &lasting)).unwrap();
    wait_for("the token to expire", || issued.elapsed() > Duration::from_secs(seconds));
    scene.insert(1..=20);
    scene.expect_once(1..=20);
    assert_eq!(relay.metric("reconnects_total broker"), 1.0);
    assert!(!relay.log().contains("forbidden"), "{}", relay.log());
}

#[test]
fn a_forbidden_message_is_tried_with_the_new_url_once_the_file_changes() {
    let (scene, user) = (Scene::new(), unique("user"));
    let file = scene.pg.dir.join("amqp-url");
    scene.rabbit.add_user(&user, "/", "^$", "^$");
    fs::write(&file, log_in_as(&scene, &user, "secret")).unwrap();
    let relay = scene.relay(&["--amqp-url-file", file.to_str().unwrap()]);
    scene.insert(1..=3);
    relay.wait_for_log("forbidden");
    fs::write(&file, scene.rabbit.url()).unwrap();
    scene.expect_once(1..=3);
    assert_eq!(relay.metric("reconnects_total broker"), 1.0);
}

#[test]
fn a_topic_permission_that_refuses_a_key_gets_its_own_fix() {
    let (mut scene, user) = (Scene::new(), unique("user"));
    scene.rabbit.add_user(&user, "/", "^$", ".*");
    scene.rabbit.ctl(&["set_topic_permissions", &user, &scene.exchange, "^order", ".*"]);
    scene.amqp_url = log_in_as(&scene, &user, "secret");
    assert_mentions(&findings(&scene, &["--routing-key", "other"], "fault"), &["'other'", "set_topic_permissions"]);
    assert_eq!(findings(&scene, &["--routing-key", "order"], "fault"), "");
    assert_mentions(&findings(&scene, &[], "warning"), &["list_topic_permissions"]);
    let relay = scene.relay(&[]);
    scene.insert_unroutable(1..=1);
    relay.wait_for_log("set_topic_permissions");
}

#[test]
fn doctor_finds_a_missing_exchange_that_the_user_may_not_declare_or_write_to() {
    let (mut scene, user) = (Scene::new(), unique("user"));
    scene.amqp_url = log_in_as(&scene, &user, "secret");
    let flags = ["--exchange", &unique("absent")];
    scene.rabbit.add_user(&user, "/", "^$", ".*");
    assert_mentions(&findings(&scene, &flags, "fault"), &["cannot be declared", "declare the exchange"]);
    scene.rabbit.add_user(&user, "/", ".*", "^$");
    assert_mentions(&findings(&scene, &flags, "fault"), &["set_permissions"]);
}

#[test]
fn doctor_warns_of_exactly_those_brokers_that_acknowledge_past_a_classic_queue_that_is_down() {
    let nodes = Rabbit::cluster(2);
    let scene = Scene::on(Postgres::start(&[]), nodes[0].clone(), "classic");
    let remote = Queue { url: nodes[1].url(), name: unique("queue") };
    remote.declare("classic", None);
    remote.bind(&scene.exchange, "#");
    let is_warned = findings(&scene, &[], "warning").contains("classic queues");
    nodes[1].ctl(&["stop_app"]);
    let relay = scene.relay(&[]);
    scene.insert(1..=1);
    wait_for("a verdict", || relay.metric("messages_published_total") == 1.0 || relay.log().contains("nack"));
    nodes[1].ctl(&["start_app"]);
    scene.wait_until_confirmed();
    assert_eq!(remote.depth(), if is_warned { 0 } else { 1 });
}
