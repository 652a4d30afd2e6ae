//! Logging in, and finding the server.

use std::{fs, net::TcpListener, process::Command, thread};

use outbox_cdc::connecting::{Failure, Replication, Secret, Server};

use crate::support::{
    certificates::file,
    process::{self, Daemon, free_port, project, scratch, unique},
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
pub fn secured(certificate: &str) -> Scene {
    secured_by(&file(certificate), &file("ca.crt"))
}

/// `server` is the path of the certificate and the key, without their endings.
pub fn secured_by(server: &str, authority: &str) -> Scene {
    let files = [
        format!("ssl_cert_file={server}.crt"),
        format!("ssl_key_file={server}.key"),
        format!("ssl_ca_file={authority}"),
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

pub fn url(scene: &Scene, user: &str, host: &str, options: &str) -> String {
    format!("postgres://{user}:p%C3%A4%C2%A7s%20w%C3%B6rd@{host}:{}/postgres?{options}", scene.pg.port)
}

/// Delivers a message, which takes both the SQL and the replication connection.
#[track_caller]
pub fn delivers(scene: &Scene, flags: &[&str]) {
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
        ("scram", "localhost", "sslmode=verify-ca".into(), "needs sslrootcert"),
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

#[test]
fn every_address_of_a_name_is_tried_and_later_connections_keep_to_the_primary() {
    let scene = Scene::new();
    let mut standby = scene.pg.standby(&["log_connections=on"]);
    standby.move_to("127.0.0.2", scene.pg.port);
    let hosts = scratch().join("hosts");
    fs::write(&hosts, "127.0.0.2 cluster.test\n127.0.0.1 cluster.test\n").unwrap();
    let resolver = process::run(Command::new("pkg-config").args(["--libs", "nss_wrapper"]));
    let url = format!("postgres://postgres@cluster.test:{}/postgres", scene.pg.port);
    scene.insert(1..=1);
    let mut relay = scene.command(&["--exit-when-drained", "--database-url", &url]);
    Relay::spawn(relay.env("LD_PRELOAD", resolver.trim()).env("NSS_WRAPPER_HOSTS", &hosts), 0).succeeds();
    scene.expect_once([1]);
    let visits = fs::read_to_string(standby.dir.join("log")).unwrap().matches("connection received: host=127.").count();
    assert_eq!(visits, 1, "the standby comes first, and is asked only once");
}

#[test]
fn a_url_that_names_only_a_standby_says_so_and_how_to_fix_it() {
    let scene = Scene::new();
    let standby = scene.pg.standby(&[]);
    let advice = ["it is a standby", "name the primary in --database-url"];
    scene.spawn(&["status", "--database-url", &standby.url()]).fails(&advice);
    scene.spawn(&["doctor", "--database-url", &standby.url()]).fails(&advice);
    let relay = scene.spawn(&["--database-url", &standby.url()]);
    for phrase in advice {
        relay.wait_for_log(phrase);
    }
}

/// Opens a further connection of each kind.
fn connect_again(runtime: &tokio::runtime::Runtime, server: &Server) -> [Option<Failure>; 2] {
    runtime.block_on(async { [server.sql().await.err(), Replication::connect(server).await.err()] })
}

#[test]
fn every_connection_reads_its_credentials_again() {
    let scene = secured("server");
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let dir = scratch();
    let address = format!("host=127.0.0.1 port={} dbname=postgres", scene.pg.port);
    let write = |name: &str, text: &str| fs::write(dir.join(name), text).unwrap();
    let log_in = |login: &str| write("url", &format!("{address} {login}"));
    log_in("user=scram password='pä§s wörd'");
    let (server, _) = runtime.block_on(Server::connect(&Secret::file(dir.join("url")))).unwrap();
    let is_refused = || {
        let failures = connect_again(&runtime, &server);
        assert!(failures.iter().all(|failure| matches!(failure, Some(Failure::LoginRefused(_)))), "{failures:?}");
    };
    let is_accepted = || {
        let failures = connect_again(&runtime, &server);
        assert!(failures.iter().all(Option::is_none), "{failures:?}");
    };

    scene.pg.run("ALTER ROLE scram PASSWORD 'second'");
    is_refused();
    log_in("user=scram password='sec");
    is_refused();
    log_in("user=scram password=second");
    is_accepted();

    log_in(&format!("user=scram passfile={}/pgpass", dir.display()));
    is_refused();
    write("pgpass", "*:*:*:scram:second");
    is_accepted();

    log_in(&format!("user=relay sslcert={0}/crt sslkey={0}/key", dir.display()));
    write("crt", &fs::read_to_string(file("client.crt")).unwrap());
    write("key", &fs::read_to_string(file("server.key")).unwrap());
    is_refused();
    write("key", &fs::read_to_string(file("client.key")).unwrap());
    is_accepted();

    log_in("user=scram password=second host=localhost");
    for failure in connect_again(&runtime, &server) {
        assert!(failure.is_some_and(|failure| failure.is_transient() && failure.cause().contains("another host")));
    }
}

#[test]
fn a_refused_login_is_known_as_one_whichever_method_refused_it() {
    let mut scene = secured("server");
    let directory = TcpListener::bind("127.0.0.1:0").unwrap();
    let ldap = format!("ldap ldapserver=127.0.0.1 ldapport={} ldapprefix=cn=", directory.local_addr().unwrap().port());
    // Postgres reports a directory that hangs up as it does a wrong password.
    thread::spawn(move || directory.incoming().for_each(drop));
    let mut cases = vec![("clear", "password authentication failed"), ("old", "pg_hba.conf"), ("gone", "not exist")];
    let mut rules = "host all clear 127.0.0.1/32 password\nhost all gone 127.0.0.1/32 trust\n".to_owned();
    // Not every build of Postgres has LDAP.
    if scene.pg.holds("EXISTS (SELECT FROM pg_config WHERE name = 'CONFIGURE' AND setting LIKE '%with-ldap%')") {
        rules += &format!("hostssl all scram 127.0.0.1/32 {ldap}");
        cases.push(("scram", "LDAP authentication failed"));
    }
    scene.pg.set_host_rules(&rules);
    scene.pg.restart("fast");
    let runtime = tokio::runtime::Runtime::new().unwrap();
    for (user, cause) in cases {
        let url = Secret::Given(url(&scene, user, "127.0.0.1", "password=wrong"));
        let failure = runtime.block_on(Server::connect(&url)).err().unwrap();
        assert!(matches!(failure, Failure::LoginRefused(_)) && failure.cause().contains(cause), "{failure:?}");
    }
}

#[test]
fn each_limit_and_fault_of_postgres_gets_its_own_fix() {
    let pg = Postgres::start(&["max_replication_slots=1"]);
    let failure = |statements: &str| Failure::from(pg.connect().batch_execute(statements).unwrap_err());
    let sort =
        failure("SET work_mem = 64; SET temp_file_limit = 0; SELECT FROM generate_series(1, 99999) ORDER BY random()");
    assert!(matches!(sort, Failure::Operator(_)), "{sort:?}");
    assert_mentions(sort.remedy().unwrap(), &["SET temp_file_limit"]);
    let slots = failure("SELECT pg_create_physical_replication_slot(name) FROM unnest('{a,b}'::name[]) name");
    assert!(matches!(slots, Failure::NoFreeSlot(_)), "{slots:?}");
    let migrated = failure("CREATE TABLE t (a int); PREPARE p AS TABLE t; ALTER TABLE t ALTER a TYPE text; EXECUTE p");
    assert!(migrated.is_transient(), "{migrated:?}");
    let other = failure("SELECT 1 / 0").to_string();
    assert!(other.contains("SQLSTATE 22012") && !other.contains("doctor"), "{other}");
}
