//! PgBouncer in transaction mode, in front of a test's Postgres.

use std::{fs, net::TcpStream};

use crate::support::{
    process::{Daemon, free_port, project, scratch},
    *,
};

pub struct Pooler {
    pub port: u16,
    _daemon: Daemon,
}

impl Pooler {
    /// Each transaction gets the server connection that has been idle longest, so nothing can lean on a session.
    pub fn before(postgres: &Postgres, user: &str) -> Self {
        let (dir, port) = (scratch(), free_port());
        let configuration = format!(
            "[databases]\npostgres = host=127.0.0.1 port={} user={user}\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n\
             pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\nserver_login_retry = 1\n",
            postgres.port
        );
        let path = dir.join("pgbouncer.ini");
        fs::write(&path, configuration).unwrap();
        let arguments = ["pgbouncer".into(), path.display().to_string()];
        let daemon = Daemon::spawn(&project("scripts/unprivileged"), &arguments, &dir.join("log"));
        wait_for("PgBouncer to listen", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        Self { port, _daemon: daemon }
    }
}
