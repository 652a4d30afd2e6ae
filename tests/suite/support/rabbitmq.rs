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
/// A JSON web key, as Erlang.
const SIGNING_KEY: &str = r#"#{<<"kty">> => <<"oct">>, <<"k">> => <<"YS1rZXktZm9yLXRlc3RzLWFuZC1ub3RoaW5nLWVsc2Ut">>}"#;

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
        self.add_user_with(user, vhost, [configure, write, ".*"]);
    }

    /// The same, with a third pattern for what it may read.
    pub fn add_user_with(&self, user: &str, vhost: &str, [configure, write, read]: [&str; 3]) {
        self.eval(&format!(
            r#"rabbit_vhost:add(<<"{vhost}">>, <<"t">>),
               catch rabbit_auth_backend_internal:add_user(<<"{user}">>, <<"secret">>, <<"t">>),
               rabbit_auth_backend_internal:set_permissions(<<"{user}">>, <<"{vhost}">>,
                   <<"{configure}">>, <<"{write}">>, <<"{read}">>, <<"t">>)."#
        ));
    }

    /// From now on it also takes a token from [`Self::token`] as a password, and notices soon when one expires.
    pub fn accept_tokens(&self) {
        let plugins = self.dir.join("plugins");
        fs::write(&plugins, "[rabbitmq_stream, rabbitmq_auth_mechanism_ssl, rabbitmq_auth_backend_oauth2].").unwrap();
        self.eval(&format!(
            r#"{{ok, _, _}} = rabbit_plugins:ensure("{}"),
               Keys = [{{signing_keys, #{{<<"k">> => {{map, {SIGNING_KEY}}}}}}}],
               application:set_env(rabbitmq_auth_backend_oauth2, key_config, Keys),
               application:set_env(rabbitmq_auth_backend_oauth2, resource_server_id, <<"rabbitmq">>),
               application:set_env(rabbit, auth_backends, [rabbit_auth_backend_internal, rabbit_auth_backend_oauth2]),
               application:set_env(rabbit, channel_tick_interval, 100)."#,
            plugins.display()
        ));
    }

    /// A token that may do anything for so many seconds.
    pub fn token(&self, seconds: u64) -> String {
        let printed = self.eval(&format!(
            r#"Claims = #{{<<"sub">> => <<"relay">>, <<"aud">> => [<<"rabbitmq">>],
                   <<"exp">> => os:system_time(second) + {seconds},
                   <<"scope">> => [<<"rabbitmq.", P/binary, ":*/*/*">>
                                   || P <- [<<"configure">>, <<"write">>, <<"read">>]]}},
               Signed = jose_jwt:sign({SIGNING_KEY}, #{{<<"alg">> => <<"HS256">>, <<"kid">> => <<"k">>}}, Claims),
               element(2, jose_jws:compact(Signed))."#
        ));
        printed.split('"').nth(1).unwrap().into()
    }

    /// The names of the default vhost's queues and exchanges that contain the text.
    pub fn names_with(&self, text: &str) -> Vec<String> {
        let printed =
            self.eval(r#"[element(4, Name) || Name <- rabbit_amqqueue:list_names() ++ rabbit_exchange:list_names()]."#);
        printed.split('"').filter(|name| name.contains(text)).map(String::from).collect()
    }

    pub fn is_older_than(&self, release: [u32; 2]) -> bool {
        let version = self.ctl(&["version"]);
        let numbers: Vec<u32> = version.trim().split('.').take(2).map(|number| number.parse().unwrap()).collect();
        numbers[..] < release[..]
    }

    /// Changes the version that it tells clients, and nothing else.
    pub fn report_version(&self, version: &str) {
        self.eval(&format!(
            r#"{{ok, Old}} = application:get_key(rabbit, vsn),
               [{{Key, App}}] = ets:lookup(ac_tab, {{loaded, rabbit}}),
               Fields = [case Field of Old -> "{version}"; _ -> Field end || Field <- tuple_to_list(App)],
               ets:insert(ac_tab, {{Key, list_to_tuple(Fields)}})."#
        ));
    }

    /// Stops the default vhost, until `rabbitmqctl restart_vhost`.
    pub fn stop_vhost(&self) {
        self.eval(r#"rabbit_vhost_sup_sup:stop_and_delete_vhost(<<"/">>)."#);
    }

    pub fn set_disk_alarm(&self, is_on: bool) {
        self.ctl(&["set_disk_free_limit", if is_on { "1000000GB" } else { "1MB" }]);
        wait_for("the alarm to change", || self.eval("rabbit_alarm:get_alarms().").contains("disk") == is_on);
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
