//! URLs, certificates and files as people really write them, and a stderr that nobody reads.

use std::{
    fs,
    io::{self, BufRead, BufReader, Read, Write},
    net::TcpStream,
    process::{Child, Command},
};

use openssl::{pkcs12::Pkcs12, pkey::PKey, symm::Cipher, x509::X509};

use crate::{
    connections::{delivers, secured, secured_by, url},
    streams::Streamed,
    support::{
        certificates::{file, version_1_file},
        process::{self, Signal, free_port, scratch},
        *,
    },
};

const PASSWORD: &str = "pä§s wörd";

fn saved(name: &str, bytes: impl AsRef<[u8]>) -> String {
    let path = scratch().join(name);
    fs::write(&path, bytes).unwrap();
    path.display().to_string()
}

/// The client's key in the other forms that drivers take. Those that are encrypted have the password `sesame`.
struct ClientKeys {
    encrypted_pem: String,
    der: String,
    archive: String,
}

impl ClientKeys {
    fn new() -> Self {
        let key = PKey::private_key_from_pem(&fs::read(file("client.key")).unwrap()).unwrap();
        let certificate = X509::from_pem(&fs::read(file("client.crt")).unwrap()).unwrap();
        let archive = Pkcs12::builder().pkey(&key).cert(&certificate).build2("sesame").unwrap();
        let encrypted = key.private_key_to_pem_pkcs8_passphrase(Cipher::aes_256_cbc(), b"sesame").unwrap();
        Self {
            encrypted_pem: saved("client.key", encrypted),
            der: saved("client.pk8", key.private_key_to_pkcs8().unwrap()),
            archive: saved("client.p12", archive.to_der().unwrap()),
        }
    }
}

/// Fills in what differs from run to run.
fn filled(template: &str, port: u16, keys: &ClientKeys) -> String {
    let values = [
        ("{port}", port.to_string()),
        ("{password}", PASSWORD.into()),
        ("{escaped}", "p%C3%A4%C2%A7s%20w%C3%B6rd".into()),
        ("{ca}", file("ca.crt")),
        ("{other-ca}", file("other-ca.crt")),
        ("{crt}", file("client.crt")),
        ("{key}", file("client.key")),
        ("{locked-key}", keys.encrypted_pem.clone()),
        ("{pk8}", keys.der.clone()),
        ("{p12}", keys.archive.clone()),
    ];
    values.iter().fold(template.to_owned(), |text, (name, value)| text.replace(name, value))
}

/// The role `encrypted` gets in only with TLS, `unencrypted` only without, and `relay` only by its certificate.
#[test]
fn the_urls_of_applications_and_platforms_work_as_they_do_at_home() {
    let scene = secured("server");
    let keys = ClientKeys::new();
    for template in [
        // Prisma
        "postgresql://scram:{escaped}@localhost:{port}/postgres?schema=public&connection_limit=5&pool_timeout=2",
        "postgresql://encrypted:{escaped}@localhost:{port}/postgres?sslmode=require&sslcert={ca}&sslaccept=strict",
        "postgresql://relay@localhost:{port}/postgres?sslcert={ca}&sslidentity={p12}&sslpassword=sesame",
        // node-postgres and TypeORM
        "postgres://encrypted:{escaped}@localhost:{port}/postgres?ssl=true&sslrootcert={ca}&statement_timeout=1",
        "postgres://encrypted:{escaped}@127.0.0.1:{port}/postgres?sslmode=no-verify&sslrootcert={other-ca}",
        "postgres://unencrypted:{escaped}@localhost:{port}/postgres?ssl=false",
        // Rails, Doctrine and SQLAlchemy
        "postgis://scram:{escaped}@localhost:{port}/postgres?pool=5&encoding=unicode&prepared_statements=false",
        "pdo-pgsql://scram:{escaped}@localhost:{port}/postgres?serverVersion=16&charset=utf8",
        "postgresql+asyncpg://encrypted:{escaped}@/postgres?host=localhost:{port}&ssl=require",
        // JDBC
        "jdbc:postgresql://localhost:{port}/postgres?user=scram&password=p%C3%A4%C2%A7s+w%C3%B6rd&ApplicationName=shop\
         &reWriteBatchedInserts=true&targetServerType=primary&connectTimeout=5",
        "jdbc:postgresql://127.0.0.1:{port}/postgres?user=encrypted&password={escaped}&ssl=true\
         &sslfactory=org.postgresql.ssl.NonValidatingFactory",
        "jdbc:postgresql://localhost:{port}/postgres?user=relay&ssl=true&sslrootcert={ca}&sslcert={crt}&sslkey={pk8}",
        // Npgsql
        "Server=127.0.0.1;Database=postgres;Port={port};User Id=encrypted;Password={password};Ssl Mode=Require;\
         Trust Server Certificate=true;Maximum Pool Size=20;Include Error Detail=true;",
        "Host=localhost:{port};Database=postgres;Username=relay;SSL Mode=VerifyFull;Root Certificate={ca};\
         SSL Certificate={p12};SSL Password=sesame",
        // Supabase, Neon and psql
        "postgres://encrypted:{escaped}@localhost:{port}/postgres?sslmode=require&supa=base-pooler.x",
        "postgresql://encrypted:{escaped}@localhost:{port}/postgres?sslmode=require&channel_binding=require",
        "host=localhost port={port} dbname=postgres user=relay sslcert={crt} sslkey={locked-key} sslpassword=sesame \
         sslsni=0 sslcompression=0 gssencmode=disable krbsrvname=postgres fallback_application_name=shop",
    ] {
        println!("{template}");
        delivers(&scene, &["--database-url", &filled(template, scene.pg.port, &keys)]);
    }

    let public = url(&scene, "encrypted", "localhost", "ssl=true");
    Relay::spawn(scene.command(&["status", "--database-url", &public]).env("SSL_CERT_FILE", file("ca.crt")), 0)
        .succeeds();
    if scene.pg.version() >= 17 {
        let direct = url(&scene, "encrypted", "localhost", "sslmode=require&sslnegotiation=direct");
        delivers(&scene, &["--database-url", &direct]);
    }
}

#[test]
fn a_url_is_never_less_safe_than_it_is_at_home() {
    let scene = secured("server");
    let keys = ClientKeys::new();
    let npgsql = "Host=localhost;Port={port};Database=postgres;Username=scram;Password={password}";
    let plain = "postgres://scram:{escaped}@localhost:{port}/postgres";
    for (base, options, cause) in [
        (plain, "?ssl=true", "is not trusted"),
        (plain, "?sslaccept=strict", "is not trusted"),
        (plain, "?sslcert={other-ca}", "is not trusted"),
        (plain, "?ssl=true&sslrootcert={ca}&host=127.0.0.1", "not valid for name"),
        (plain, "?sslmode=require&sslcert={crt}&sslkey={locked-key}", "password is wrong"),
        (plain, "?sslidentity={p12}&sslpassword=wrong", "password is wrong"),
        (plain, "?sslmod=require", "sslmod is not supported"),
        (plain, "?require_auth=scram-sha-256", "require_auth is not supported"),
        (plain, "?sslfactory=com.example.Pinning", "sslfactory is not supported"),
        (npgsql, ";SSL Mode=VerifyCA", "is not trusted"),
        (npgsql, ";Pooling=true;Check Certificate Revocation=true", "Check Certificate Revocation is not supported"),
    ] {
        let url = filled(&format!("{base}{options}"), scene.pg.port, &keys);
        let said = scene.spawn(&["--database-url", &url]).fails(&[cause]);
        assert!(!said.contains("wörd") && !said.contains("%C3"), "{said}");
    }
}

#[test]
fn the_schema_in_a_url_decides_which_table_is_read() {
    let scene = Scene::new();
    scene.pg.run(r#"CREATE SCHEMA "My Shop"; ALTER TABLE outbox_messages SET SCHEMA "My Shop""#);
    scene.pg.run(r#"SET search_path = "My Shop""#);
    let base = format!("127.0.0.1:{}", scene.pg.port);
    for (number, url) in (1..).zip([
        format!("postgres://postgres@{base}/postgres?schema=My%20Shop"),
        format!("postgres://postgres@{base}/postgres?schema_search_path=absent,%22My%20Shop%22"),
        format!("jdbc:postgresql://{base}/postgres?user=postgres&currentSchema=%22My+Shop%22"),
        format!(r#"Host={base};Username=postgres;Search Path='absent, "My Shop"'"#),
    ]) {
        // A slot of its own, so that nothing is known of the table from an earlier start.
        let slot = format!("slot_{number}");
        scene.run(&["init", "--start-from", "now", "--slot", &slot, "--database-url", &url]);
        scene.insert(number..=number);
        scene.drain(&["--slot", &slot, "--database-url", &url]);
        scene.expect_once([number]);
    }
    assert!(scene.pg.holds("to_regclass('public.outbox_messages') IS NULL"));
}

#[test]
fn the_broker_urls_of_other_clients_work_as_they_do_at_home() {
    let scene = Scene::new();
    let keys = ClientKeys::new();
    scene.rabbit.add_user("relay", "/", ".*", ".*");
    for options in [
        "channel_max=10&heartbeat=30&auth_mechanism=amqplain&auth_mechanism=plain",
        "frameMax=0x2000&channelMax=0&locale=en_US",
        "connection_attempts=3&retry_delay=0.5&blocked_connection_timeout=300&socket_timeout=5",
    ] {
        delivers(&scene, &["--amqp-url", &format!("amqp://127.0.0.1:{}/%2F?{options}", scene.rabbit.port)]);
    }
    let encrypted =
        |options: &str| filled(&format!("amqps://127.0.0.1:{{port}}?{options}"), scene.rabbit.tls_port, &keys);
    for options in [
        "cacertfile={ca}&verify=verify_peer&server_name_indication=localhost&fail_if_no_peer_cert=true&depth=2",
        "cacertfile={ca}&server_name_indication=disable&certfile={crt}&keyfile={locked-key}&password=sesame\
         &auth_mechanism=external",
        "verify=verify_none",
    ] {
        delivers(&scene, &["--amqp-url", &encrypted(options)]);
    }
    assert_mentions(&scene.run(&["doctor", "--amqp-url", &encrypted("verify=verify_none")]), &["is not verified"]);
    for (options, cause) in [
        ("cacertfile={ca}&server_name_indication=elsewhere", "not valid for name"),
        ("cacertfile={other-ca}&server_name_indication=disable", "is not trusted"),
        ("ssl_options=x", "ssl_options is not supported"),
    ] {
        scene.spawn(&["--amqp-url", &encrypted(options)]).fails(&[cause]);
    }
}

#[test]
fn a_stream_url_takes_the_same_options() {
    let mut streamed = Streamed::on(Rabbit::shared());
    streamed.url = format!(
        "rabbitmq-stream+tls://localhost:{}?cafile={}&channel_max=10&frame_max=1048576&requested_heartbeat=30",
        streamed.scene.rabbit.stream_tls_port,
        file("ca.crt")
    );
    streamed.scene.insert(1..=1);
    streamed.scene.drain(&streamed.flags(&[]));
    assert_eq!(streamed.stored(), [1]);
}

#[test]
fn version_1_certificates_work_in_every_sslmode_on_both_tls_versions() {
    let scene = secured_by(&version_1_file("server"), &version_1_file("ca.crt"));
    let ca = format!("sslrootcert={}", version_1_file("ca.crt"));
    let client = format!("sslcert={}&sslkey={}", version_1_file("client.crt"), version_1_file("client.key"));
    for version in ["TLSv1.2", "TLSv1.3"] {
        let pinned = format!("ssl_min_protocol_version={version}&ssl_max_protocol_version={version}");
        let verified = url(&scene, "encrypted", "localhost", &format!("sslmode=verify-full&{ca}&{pinned}"));
        let query = "SELECT version FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
        assert_eq!(process::run(Command::new("psql").args(["-XAtc", query, &verified])).trim(), version);
        for (user, options) in [
            ("encrypted", "sslmode=allow".to_owned()),
            ("encrypted", "sslmode=prefer".into()),
            ("encrypted", "sslmode=require&channel_binding=require".into()),
            ("encrypted", format!("sslmode=verify-ca&{ca}")),
            ("relay", format!("sslmode=verify-full&{ca}&{client}")),
        ] {
            delivers(&scene, &["--database-url", &url(&scene, user, "localhost", &format!("{options}&{pinned}"))]);
        }
        let other = format!("sslmode=verify-ca&sslrootcert={}&{pinned}", file("ca.crt"));
        scene.spawn(&["--database-url", &url(&scene, "encrypted", "localhost", &other)]).fails(&["is not trusted"]);
        let stranger = format!("sslmode=require&sslcert={}&sslkey={}&{pinned}", file("client.crt"), file("client.key"));
        scene.spawn(&["--database-url", &url(&scene, "relay", "localhost", &stranger)]).fails(&["declined"]);
    }
}

#[test]
fn large_and_many_messages_pass_through_tls_on_both_links() {
    let scene = secured("server");
    scene.insert_with(1..=3, &[("payload_json", "jsonb_build_object('n', n, 'pad', repeat('x', 5000000))")]);
    scene.insert(4..=3000);
    let broker = format!("amqps://localhost:{}?cacertfile={}", scene.rabbit.tls_port, file("ca.crt"));
    scene.drain(&["--database-url", &url(&scene, "encrypted", "localhost", ""), "--amqp-url", &broker]);
    scene.expect_once(1..=3000);
}

#[test]
fn files_work_however_an_editor_saved_them() {
    let scene = secured("server");
    let with_bom = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n")).into_bytes();
    let utf16 = |text: &str| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let indented_with_cr = |text: &str| format!("  {}", text.replace('\n', "\r  ")).into_bytes();
    let latin1_comment = |text: &str| [b"# caf\xe9\n", text.as_bytes()].concat();

    let address = format!("host=localhost port={} dbname=postgres", scene.pg.port);
    for edit in [with_bom, utf16, latin1_comment, indented_with_cr] {
        let copy = |name: &str| saved(name, edit(&fs::read_to_string(file(name)).unwrap()));
        let (ca, certificate, key) = (copy("ca.crt"), copy("client.crt"), copy("client.key"));
        let passwords = saved("pgpass", edit(&format!("localhost:*:*:scram:{PASSWORD}\n")));
        let broker = saved("broker", edit(&format!("amqps://localhost:{}?cacertfile={ca}\n", scene.rabbit.tls_port)));
        for login in
            [format!("user=relay sslcert={certificate} sslkey={key}"), format!("user=scram passfile={passwords}")]
        {
            let database =
                saved("database", edit(&format!("{address} sslmode=verify-full sslrootcert={ca} {login}\n")));
            delivers(&scene, &["--database-url-file", &database, "--amqp-url-file", &broker]);
        }
    }
    let passwords = saved("pgpass", format!("*:*:*:*:{PASSWORD} \n"));
    let login = format!("{address} user=scram passfile={passwords}");
    scene.spawn(&["--database-url", &login]).fails(&["ends in white space"]);
    let passwords = saved("pgpass", b"*:*:*:*:p\xe4ss");
    scene.spawn(&["--database-url", &format!("{address} passfile={passwords}")]).fails(&[&passwords, "not UTF-8"]);
    let database = saved("database", [address.as_bytes(), b" password=p\xe4ss"].concat());
    scene.spawn(&["--database-url-file", &database]).fails(&[&database, "not UTF-8"]);
}

#[test]
fn invalid_bytes_in_another_table_of_a_sql_ascii_database_do_not_matter() {
    let mut pg = Postgres::start(&[]);
    pg.run("CREATE DATABASE legacy ENCODING 'SQL_ASCII' TEMPLATE template0");
    pg.switch_to("legacy");
    let scene = Scene::on(pg, Rabbit::shared(), "classic");
    scene.run(&["init"]);
    scene.pg.run("CREATE TABLE notes (note text); ALTER PUBLICATION orders_outbox ADD TABLE notes");
    scene.drain(&[]);
    scene.pg.run(r"INSERT INTO notes VALUES (E'caf\351')");
    scene.insert_with(1..=1, &[("payload_json", "jsonb_build_object('n', n, 'word', 'café')")]);
    scene.drain(&[]);
    scene.expect_once([1]);
}

/// A relay that logs each message to a pipe.
struct Piped {
    child: Child,
    port: u16,
    stderr: io::PipeReader,
}

impl Piped {
    fn start(scene: &Scene) -> Self {
        let (stderr, writer) = io::pipe().unwrap();
        let port = free_port();
        let mut command = scene.command(&["--log-level", "debug", "--listen", &format!("127.0.0.1:{port}")]);
        Self { child: command.stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap(), port, stderr }
    }

    fn health(&self) -> String {
        let mut socket = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.write_all(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
        BufReader::new(socket).lines().next().unwrap().unwrap()
    }

    fn exit_code(&mut self) -> Option<i32> {
        wait_for("the relay to exit", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap().code()
    }
}

impl Drop for Piped {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

#[test]
fn delivery_health_and_the_exit_go_on_while_nothing_reads_stderr() {
    let scene = Scene::new();
    scene.run(&["init"]);
    let mut relay = Piped::start(&scene);
    scene.insert(1..=2000);
    scene.expect_once(1..=2000);
    assert_mentions(&relay.health(), &["200"]);
    process::signal(relay.child.id(), Signal::TERM);
    assert_eq!(relay.exit_code(), Some(0));
}

#[test]
fn a_reader_who_comes_back_learns_what_was_dropped_and_gets_the_fatal_error_last() {
    let scene = Scene::new();
    scene.pg.run("ALTER TABLE outbox_messages ALTER aggregate_id TYPE text");
    scene.run(&["init"]);
    let mut relay = Piped::start(&scene);
    // Each line quotes the aggregate's id, so these are more than the log keeps.
    scene.insert_with(1..=600, &[("aggregate_id", "repeat('x', 10000) || n")]);
    scene.take(600);
    scene.wait_until_confirmed();
    let mut stderr = relay.stderr.try_clone().unwrap();
    let reader = std::thread::spawn(move || {
        let mut log = String::new();
        stderr.read_to_string(&mut log).unwrap();
        log
    });
    scene.pg.run("DROP PUBLICATION orders_outbox");
    scene.insert(601..=601);
    assert_eq!(relay.exit_code(), Some(1));
    let log = reader.join().unwrap();
    assert!(log.contains(&id(1)) && log.contains("log lines were dropped"));
    let last: Vec<&str> = log.lines().rev().take(2).collect();
    assert!(last[1].starts_with("error: ") && last[0].starts_with("  fix: "), "{last:?}");
}
