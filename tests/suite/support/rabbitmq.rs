//! RabbitMQ nodes: one that tests share, and private ones to break.

use std::{
    fs,
    net::TcpStream,
    path::PathBuf,
    process::Command,
    sync::{Arc, LazyLock, Mutex},
};

use super::{
    certificates::file,
    process::{self, Daemon, Signal, free_port, project, scratch, unique},
    wait_for,
};

pub const MAX_MESSAGE_BYTES: usize = 12 << 20;

pub struct Rabbit {
    pub name: String,
    pub port: u16,
    pub tls_port: u16,
    pub stream_port: u16,
    pub stream_tls_port: u16,
    dir: PathBuf,
    arguments: Vec<String>,
    daemon: Mutex<Option<Daemon>>,
    _port_mapper: Arc<Daemon>,
}

impl Rabbit {
    /// Tests keep apart on it by using exchanges and queues of their own.
    pub fn shared() -> Arc<Self> {
        static SHARED: LazyLock<Arc<Rabbit>> = LazyLock::new(Rabbit::private);
        SHARED.clone()
    }

    pub fn private() -> Arc<Self> {
        Self::cluster(1).remove(0)
    }

    pub fn cluster(size: usize) -> Vec<Arc<Self>> {
        let epmd_port = free_port();
        let options = ["-address", "127.0.0.1", "-port", &epmd_port.to_string()].map(String::from);
        let port_mapper = Arc::new(Daemon::spawn("epmd".as_ref(), &options, &scratch().join("log")));
        wait_for("epmd, which scripts/test puts on PATH", || TcpStream::connect(("127.0.0.1", epmd_port)).is_ok());
        let nodes: Vec<_> = (0..size).map(|_| Arc::new(Self::configure(epmd_port, port_mapper.clone()))).collect();
        nodes.iter().for_each(|node| node.spawn());
        nodes.iter().for_each(|node| node.wait_until_up());
        for node in &nodes[1..] {
            node.ctl(&["stop_app"]);
            node.ctl(&["join_cluster", &format!("{}@localhost", nodes[0].name)]);
            node.ctl(&["start_app"]);
        }
        nodes
    }

    fn configure(epmd_port: u16, port_mapper: Arc<Daemon>) -> Self {
        let (dir, name, [port, tls_port, stream_port, stream_tls_port, dist_port]) =
            (scratch(), unique("node"), [(); 5].map(|()| free_port()));
        let (ca, certificate, key) = (file("ca.crt"), file("server.crt"), file("server.key"));
        let configuration = format!(
            "max_message_size = {MAX_MESSAGE_BYTES}\n\
             listeners.ssl.1 = 127.0.0.1:{tls_port}\n\
             stream.listeners.ssl.1 = 127.0.0.1:{stream_tls_port}\n\
             ssl_options.cacertfile = {ca}\n\
             ssl_options.certfile = {certificate}\n\
             ssl_options.keyfile = {key}\n\
             ssl_options.verify = verify_peer\n\
             ssl_options.fail_if_no_peer_cert = false\n\
             auth_mechanisms.1 = PLAIN\n\
             auth_mechanisms.2 = EXTERNAL\n\
             ssl_cert_login_from = common_name\n"
        );
        fs::write(dir.join("extra.conf"), configuration).unwrap();
        let ports = [port, stream_port, dist_port, epmd_port].map(|port| port.to_string());
        let arguments = [&[dir.display().to_string(), name.clone()][..], &ports].concat();
        Self {
            name,
            port,
            tls_port,
            stream_port,
            stream_tls_port,
            dir,
            arguments,
            daemon: Mutex::default(),
            _port_mapper: port_mapper,
        }
    }

    fn spawn(&self) {
        *self.daemon.lock().unwrap() =
            Some(Daemon::spawn(&project("scripts/run-rabbitmq"), &self.arguments, &self.dir.join("log")));
    }

    fn wait_until_up(&self) {
        wait_for("RabbitMQ to listen", || {
            [self.port, self.stream_port].iter().all(|port| TcpStream::connect(("127.0.0.1", *port)).is_ok())
        });
    }

    pub fn kill(&self) {
        self.signal(Signal::KILL);
        self.daemon.lock().unwrap().take();
        wait_for("RabbitMQ to die", || TcpStream::connect(("127.0.0.1", self.port)).is_err());
    }

    pub fn resume(&self) {
        self.spawn();
        self.wait_until_up();
    }

    pub fn signal(&self, signal: Signal) {
        process::signal(fs::read_to_string(self.dir.join("pid")).unwrap().trim().parse().unwrap(), signal);
    }

    #[track_caller]
    pub fn ctl(&self, arguments: &[&str]) -> String {
        process::run(Command::new(self.dir.join("ctl")).args(arguments))
    }

    /// Runs Erlang on the node, which does in one start of rabbitmqctl what would take several.
    #[track_caller]
    pub fn eval(&self, code: &str) -> String {
        self.ctl(&["eval", code])
    }

    /// A user whose password is `secret`, with the given patterns for what it may declare and write to.
    pub fn add_user(&self, user: &str, vhost: &str, configure: &str, write: &str) {
        self.eval(&format!(
            r#"rabbit_vhost:add(<<"{vhost}">>, <<"t">>),
               catch rabbit_auth_backend_internal:add_user(<<"{user}">>, <<"secret">>, <<"t">>),
               rabbit_auth_backend_internal:set_permissions(<<"{user}">>, <<"{vhost}">>,
                   <<"{configure}">>, <<"{write}">>, <<".*">>, <<"t">>)."#
        ));
    }

    /// RabbitMQ writes down a new quorum queue with a delay, and one that is killed sooner never recovers it.
    pub fn save_declarations(&self) {
        self.eval("[dets:sync(Table) || Table <- dets:all()], catch mnesia:sync_log().");
    }

    pub fn set_memory_alarm(&self, is_on: bool) {
        self.ctl(&["set_vm_memory_high_watermark", if is_on { "0.00001" } else { "0.6" }]);
    }

    pub fn url(&self) -> String {
        format!("amqp://guest:guest@127.0.0.1:{}/%2f", self.port)
    }

    pub fn stream_url(&self) -> String {
        format!("rabbitmq-stream://guest:guest@127.0.0.1:{}", self.stream_port)
    }
}
