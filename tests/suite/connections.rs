//! Every connection option is enforced or refused.

use std::fs;

use crate::support::{
    certificates::file,
    process::{Daemon, free_port, project, scratch, unique},
    proxy::Mode,
    *,
};

const RULES: &str = "
    hostssl all relay 127.0.0.1/32 cert
    hostssl all encrypted 127.0.0.1/32 scram-sha-256
    hostnossl all unencrypted 127.0.0.1/32 scram-sha-256
    host all old 127.0.0.1/32 md5
    host all clear 127.0.0.1/32 password
    host all scram 127.0.0.1/32 scram-sha-256";

/// Every role's password is `pä§s wörd`.
fn secured(certificate: &str) -> Scene {
    let files = [
        format!("ssl_cert_file={}", file(&format!("{certificate}.crt"))),
        format!("ssl_key_file={}", file(&format!("{certificate}.key"))),
        format!("ssl_ca_file={}", file("ca.crt")),
    ];
    let mut scene =
        Scene::on(Postgres::start(&["ssl=on", &files[0], &files[1], &files[2]]), Rabbit::shared(), "classic");
    scene.run(&["init"]);
    for role in ["relay", "encrypted", "unencrypted", "clear", "scram", "old"] {
        let method = if role == "old" { "md5" } else { "scram-sha-256" };
        scene.pg.run(&format!(
            "SET password_encryption = '{method}'; CREATE ROLE {role} LOGIN SUPERUSER PASSWORD 'pä§s wörd'"
        ));
    }
    scene.pg.set_host_rules(RULES);
    scene.pg.restart("fast");
    scene
}

fn url(scene: &Scene, user: &str, host: &str, options: &str) -> String {
    format!("postgres://{user}:p%C3%A4%C2%A7s%20w%C3%B6rd@{host}:{}/postgres?{options}", scene.pg.port)
}

/// Delivers a message, which takes both the SQL and the replication connection.
#[track_caller]
fn delivers(scene: &Scene, flags: &[&str]) {
    let number = scene.rows().len() as u64 + 1;
    scene.insert(number..=number);
    scene.drain(flags);
    scene.expect_once([number]);
}

#[test]
fn each_login_method_and_sslmode_that_should_work_does() {
    let scene = secured("server");
    let (ca, client) = (
        format!("sslrootcert={}", file("ca.crt")),
        format!("sslcert={}&sslkey={}", file("client.crt"), file("client.key")),
    );
    for (user, host, options) in [
        ("scram", "127.0.0.1", "sslmode=disable".to_owned()),
        ("old", "127.0.0.1", "sslmode=disable".into()),
        ("clear", "127.0.0.1", "sslmode=require".into()),
        ("encrypted", "127.0.0.1", "sslmode=allow".into()),
        ("encrypted", "127.0.0.1", String::new()),
        ("unencrypted", "127.0.0.1", "sslmode=prefer".into()),
        ("encrypted", "127.0.0.1", "sslmode=require&channel_binding=require".into()),
        ("encrypted", "127.0.0.1", format!("sslmode=verify-ca&{ca}")),
        (
            "encrypted",
            "localhost",
            format!("sslmode=verify-full&{ca}&hostaddr=127.0.0.1&ssl_min_protocol_version=TLSv1.3"),
        ),
        ("relay", "localhost", format!("sslmode=verify-full&{ca}&{client}")),
    ] {
        println!("{user} {options}");
        delivers(&scene, &["--database-url", &url(&scene, user, host, &options)]);
    }
}

#[test]
fn each_login_that_should_fail_does_with_its_reason() {
    let scene = secured("server");
    let (ca, other) = (format!("sslrootcert={}", file("ca.crt")), format!("sslrootcert={}", file("other-ca.crt")));
    for (user, host, options, cause) in [
        ("scram", "127.0.0.1", "password=hunter2".to_owned(), "password authentication failed"),
        ("old", "127.0.0.1", "password=hunter2".into(), "password authentication failed"),
        ("scram", "127.0.0.1", "password=".into(), "password"),
        ("encrypted", "127.0.0.1", "sslmode=disable".into(), "pg_hba.conf"),
        ("unencrypted", "127.0.0.1", "sslmode=require".into(), "pg_hba.conf"),
        ("scram", "127.0.0.1", "sslmode=disable&channel_binding=require".into(), "channel binding"),
        ("old", "127.0.0.1", "sslmode=require&channel_binding=require".into(), "channel binding"),
        ("scram", "localhost", format!("sslmode=verify-ca&{other}"), "is not trusted"),
        ("scram", "localhost", format!("sslmode=require&{other}"), "is not trusted"),
        ("scram", "localhost", "sslrootcert=system".into(), "is not trusted"),
        ("scram", "127.0.0.1", format!("sslmode=verify-full&{ca}"), "not valid for name"),
        ("scram", "localhost", "sslmode=verify-full".into(), "sslrootcert"),
        ("scram", "localhost", "sslmode=verify-ca&sslrootcert=/nonexistent".into(), "/nonexistent"),
        ("relay", "localhost", "sslmode=require".into(), "certificate"),
        ("scram", "localhost", "sslcrl=x".into(), "sslcrl is not supported"),
        ("scram", "localhost", "gssencmode=require".into(), "gssencmode"),
        ("scram", "localhost", "target_session_attrs=standby".into(), "target_session_attrs"),
    ] {
        let said = scene.spawn(&["--database-url", &url(&scene, user, host, &options)]).fails(&[cause]);
        assert!(!said.contains("hunter2") && !said.contains("wörd") && !said.contains("%C3"), "{said}");
    }
    let plain = Scene::new();
    plain
        .spawn(&["--database-url", &format!("{}?sslmode=require", plain.database_url)])
        .fails(&["does not support TLS"]);
}

#[test]
fn a_self_signed_certificate_can_be_its_own_ca_as_with_libpq() {
    let scene = secured("self-signed");
    let options = format!("sslmode=verify-full&sslrootcert={}", file("self-signed.crt"));
    delivers(&scene, &["--database-url", &url(&scene, "encrypted", "localhost", &options)]);
    scene.spawn(&["--database-url", &url(&scene, "encrypted", "127.0.0.1", &options)]).fails(&["certificate"]);
}

#[test]
fn key_value_strings_variables_password_files_and_sockets_all_connect() {
    let scene = secured("server");
    let port = scene.pg.port.to_string();
    delivers(&scene, &["--database-url", &format!("host={} port={port} user=postgres", scene.pg.dir.display())]);
    delivers(
        &scene,
        &[
            "--database-url",
            &format!(
                "host=127.0.0.1,127.0.0.1 port={},{port} user=scram password='pä§s wörd' dbname=postgres",
                free_port()
            ),
        ],
    );
    let passwords = scratch().join("pgpass");
    fs::write(&passwords, format!("127.0.0.1:{port}:*:scram:pä§s wörd\n")).unwrap();
    for (number, password) in [(3, ("PGPASSWORD", "pä§s wörd")), (4, ("PGPASSFILE", passwords.to_str().unwrap()))] {
        scene.insert(number..=number);
        let variables =
            [("PGHOST", "127.0.0.1"), ("PGPORT", &port), ("PGUSER", "scram"), ("PGDATABASE", "postgres"), password];
        Relay::spawn(scene.command(&["--exit-when-drained"]).env_remove("DATABASE_URL").envs(variables), 0).succeeds();
        scene.expect_once([number]);
    }
}

#[test]
fn secret_files_are_read_again_at_each_reconnect() {
    let mut scene = Scene::new();
    let (proxies, dir) = ([scene.proxy_postgres(), scene.proxy_broker()], scratch());
    let [database, broker] = ["database", "broker"].map(|name| dir.join(name).display().to_string());
    fs::write(&database, format!("\u{feff}{}\r\n", scene.database_url)).unwrap();
    fs::write(&broker, format!(" {}\n", scene.amqp_url)).unwrap();
    let _relay = scene.relay(&["--database-url-file", &database, "--amqp-url-file", &broker]);
    fs::write(&database, scene.pg.url()).unwrap();
    fs::write(&broker, scene.rabbit.url()).unwrap();
    for proxy in &proxies {
        proxy.set(Mode::Down);
        proxy.cut();
    }
    scene.insert(1..=1);
    scene.expect([1]);
}

#[test]
fn a_pooler_in_between_is_named() {
    let scene = Scene::new();
    let (dir, port) = (scratch(), free_port());
    let configuration = format!(
        "[databases]\n* = host=127.0.0.1 port={} user=postgres\n\
         [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n\
         unix_socket_dir =\nauth_type = any\npool_mode = transaction\n",
        scene.pg.port
    );
    fs::write(dir.join("pgbouncer.ini"), configuration).unwrap();
    let _pooler = Daemon::spawn(
        &project("scripts/unprivileged"),
        &["pgbouncer".into(), dir.join("pgbouncer.ini").display().to_string()],
        &dir.join("log"),
    );
    wait_for("pgbouncer, which scripts/test installs", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
    let url = format!("postgres://postgres@127.0.0.1:{port}/postgres");
    scene.spawn(&["--database-url", &url]).fails(&["pooler"]);
    scene.spawn(&["doctor", "--database-url", &url]).fails(&["pooler"]);
}

#[test]
fn amqps_checks_the_server_and_can_log_in_by_certificate() {
    let scene = Scene::new();
    scene.rabbit.add_user("relay", "/", ".*", ".*");
    let url = |host: &str, options: &str| format!("amqps://{host}:{}?{options}", scene.rabbit.tls_port);
    let ca = format!("cacertfile={}", file("ca.crt"));
    for (host, options, cause) in [
        ("localhost", "", "is not trusted"),
        ("localhost", &format!("cacertfile={}", file("other-ca.crt")), "is not trusted"),
        ("127.0.0.1", &ca, "not valid for name"),
    ] {
        scene.spawn(&["--amqp-url", &url(host, options)]).fails(&[cause]);
    }
    delivers(&scene, &["--amqp-url", &url("localhost", &ca)]);
    let certificate =
        format!("{ca}&certfile={}&keyfile={}&auth_mechanism=external", file("client.crt"), file("client.key"));
    delivers(&scene, &["--amqp-url", &url("nobody:wrong@localhost", &certificate)]);
}

#[test]
fn a_vhost_and_a_list_of_nodes_are_honoured() {
    let mut scene = Scene::new();
    let name = unique("team");
    scene.rabbit.add_user(&name, &format!("{name}/prod"), ".*", ".*");
    scene.queue.url = format!("amqp://{name}:secret@127.0.0.1:{}/{name}%2fprod", scene.rabbit.port);
    scene.queue.declare("classic", None);
    scene.queue.bind(&scene.exchange, "#");
    delivers(&scene, &["--amqp-url", &scene.queue.url.replace('@', &format!("@127.0.0.1:{},", free_port()))]);
}
