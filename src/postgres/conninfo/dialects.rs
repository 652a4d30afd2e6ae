//! Says other drivers' options in libpq's words. Names are compared without case, spaces, `_` and `-`.

use super::{Keywords, Pairs, Syntax};
use crate::{
    net::url_option::{boolean, is_tuning, normalized, unsupported},
    postgres::identifier,
};

/// Each keyword, and its other names.
const KEYWORDS: [(&str, &[&str]); 31] = [
    ("host", &["server"]),
    ("hostaddr", &[]),
    ("port", &[]),
    ("dbname", &["database", "db"]),
    ("user", &["username", "userid", "uid"]),
    ("password", &["pwd", "psw"]),
    ("passfile", &[]),
    ("options", &[]),
    ("search_path", &["currentschema", "schemasearchpath", "schemaorder"]),
    ("application_name", &[]),
    ("fallback_application_name", &[]),
    ("connect_timeout", &[]),
    ("keepalives", &[]),
    ("keepalives_idle", &[]),
    ("keepalives_interval", &[]),
    ("keepalives_count", &[]),
    ("tcp_user_timeout", &[]),
    ("target_session_attrs", &["targetsessionattributes", "targetservertype"]),
    ("channel_binding", &[]),
    ("sslmode", &[]),
    ("sslrootcert", &["rootcertificate"]),
    ("sslcert", &["sslcertificate", "clientcertificate"]),
    ("sslkey", &["clientcertificatekey"]),
    ("sslpassword", &[]),
    ("sslcertmode", &[]),
    ("sslsni", &[]),
    ("ssl_min_protocol_version", &[]),
    ("ssl_max_protocol_version", &[]),
    ("sslnegotiation", &[]),
    ("gssencmode", &["gssencryptionmode"]),
    ("replication", &[]),
];

/// Options that tune the application's own driver, beyond those that [`is_tuning`] knows by a part of their name.
/// The encodings are among them, since the relay always reads UTF-8. So are the Kerberos names, since it refuses a
/// server that asks for Kerberos.
const IGNORED: [(&str, &str); 9] = [
    ("libpq", "clientencoding sslcompression loadbalancehosts krbsrvname gsslib gssdelegation"),
    ("Prisma", "connectionlimit pgbouncer singleuseconnections"),
    ("node-postgres", "uselibpqcompat max min maxuses binary"),
    (
        "Rails",
        "adapter encoding reapingfrequency advisorylocks minmessages statementlimit insertreturning maxconnections \
         minconnections maxage connectionretries collation ctype template databasetasks migrationspaths schemadump",
    ),
    ("Doctrine", "serverversion charset persistent defaultdbname"),
    ("Django, SQLAlchemy and Go", "connmaxage connhealthchecks asyncfallback timezone defaultqueryexecmode"),
    (
        "JDBC",
        "stringtype autosave cleanupsavepoints preferquerymode assumeminserverversion readonly readonlymode \
         binarytransfer binarytransferenable binarytransferdisable loggerlevel loggerfile loglevel protocolversion \
         logunclosedconnections logservererrordetail allowencodingchanges disablecolumnsanitiser hostrecheckseconds \
         unknownlength escapesyntaxcallmode tcpnodelay sslresponsetimeout kerberosservername jaasapplicationname \
         characterencoding useunicode servertimezone",
    ),
    (
        "Npgsql",
        "includeerrordetail includeerrordetails logparameters persistsecurityinfo enlist multiplexing noresetonclose \
         connectionpruninginterval arraynullabilitymode servercompatibilitymode loadtablecomposites includerealm \
         kerberosservicename eftemplatedatabase efadmindatabase useperfcounters convertinfinitydatetime",
    ),
    ("Supabase", "supa workaround"),
];

/// What the drivers say about TLS outside `sslmode`.
#[derive(Default)]
struct TlsWishes {
    /// The `sslmode` that `ssl` stands for.
    mode: Option<String>,
    verifies: Option<bool>,
    /// Prisma's PKCS #12 file.
    identity: Option<String>,
}

pub fn translate(syntax: Syntax, pairs: Pairs) -> Result<Keywords, String> {
    let mut keywords = Keywords::new();
    let mut wishes = TlsWishes::default();
    let mut follows_password = false;
    for (written, value) in pairs {
        let name = normalized(&written);
        let keyword = keyword_for(&name);
        if let Some(keyword) = keyword {
            keywords.insert(keyword, libpq_value(keyword, value));
        } else if !wishes.take(syntax, &name, &value)? && !take_other(syntax, &name, &value, &mut keywords) {
            return Err(if follows_password {
                "what follows its password is not a supported option; a password with & or ; must be escaped".into()
            } else {
                unsupported(&written)
            });
        }
        follows_password = keyword.is_some_and(|keyword| keyword.ends_with("password"));
    }
    wishes.apply(syntax, &mut keywords);
    move_ports_out_of_hosts(&mut keywords);
    Ok(keywords)
}

fn keyword_for(name: &str) -> Option<&'static str> {
    let found = KEYWORDS.iter().find(|(keyword, others)| normalized(keyword) == name || others.contains(&name));
    found.map(|(keyword, _)| *keyword)
}

fn libpq_value(keyword: &str, value: String) -> String {
    let translated = match (keyword, normalized(&value).as_str()) {
        ("sslmode", "verifyca") => "verify-ca",
        ("sslmode", "verifyfull") => "verify-full",
        ("sslmode", "require" | "required") => "require",
        ("sslmode", "prefer" | "preferred") => "prefer",
        ("sslmode", "disable" | "disabled") => "disable",
        ("target_session_attrs", "readwrite") => "read-write",
        ("target_session_attrs", "master") => "primary",
        // Whoever only prefers a standby also takes the primary, which is where the slot is.
        ("target_session_attrs", "preferprimary" | "preferstandby" | "prefersecondary" | "preferslave") => "any",
        ("gssencmode", "allow") => "disable",
        _ => return value,
    };
    translated.into()
}

/// Whether the option is understood.
fn take_other(syntax: Syntax, name: &str, value: &str, keywords: &mut Keywords) -> bool {
    match name {
        // Prisma names one schema, exactly.
        "schema" if !value.is_empty() => {
            keywords.insert("search_path", identifier(value));
        }
        "schema" => {}
        "timeout" if syntax == Syntax::Semicolons => {
            keywords.insert("connect_timeout", value.into());
        }
        // pg8000 names the socket, and libpq its directory.
        "unixsock" => {
            let Some((directory, port)) = value.rsplit_once("/.s.PGSQL.") else { return false };
            keywords.insert("host", directory.into());
            keywords.insert("port", port.into());
        }
        "integratedsecurity" | "checkcertificaterevocation" => return boolean(value) == Some(false),
        _ => return is_tuning(name) || IGNORED.iter().any(|(_, names)| names.split(' ').any(|known| known == name)),
    }
    true
}

impl TlsWishes {
    /// Whether the option is one of these.
    fn take(&mut self, syntax: Syntax, name: &str, value: &str) -> Result<bool, String> {
        let switch = || boolean(value).ok_or_else(|| format!("{name} must be true or false"));
        match (name, value) {
            ("ssl", "disable" | "allow" | "prefer" | "require" | "verify-ca" | "verify-full" | "no-verify") => {
                self.mode = Some(value.into());
            }
            // node-postgres and JDBC verify the server here. libpq does not, and the safer reading wins.
            ("ssl", _) if switch()? => self.mode = Some("verify-full".into()),
            // JDBC goes on preferring TLS.
            ("ssl", _) if syntax == Syntax::Jdbc => {}
            ("ssl", _) => self.mode = Some("disable".into()),
            ("requiressl", _) => self.mode = switch()?.then(|| "require".into()),
            ("sslaccept", "strict") => self.verifies = Some(true),
            ("sslaccept", "accept_invalid_certs") | ("sslfactory", "org.postgresql.ssl.NonValidatingFactory") => {
                self.verifies = Some(false);
            }
            ("sslfactory", "org.postgresql.ssl.DefaultJavaSSLFactory") => self.verifies = Some(true),
            ("sslfactory", "org.postgresql.ssl.LibPQFactory") => {}
            ("trustservercertificate", _) => self.verifies = switch()?.then_some(false),
            ("rejectunauthorized", _) => self.verifies = Some(switch()?),
            ("sslidentity", _) => self.identity = Some(value.into()),
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// An `sslmode` that disables TLS or verifies the server has the last word.
    fn apply(self, syntax: Syntax, keywords: &mut Keywords) {
        let stated = keywords.remove("sslmode");
        let is_final = matches!(stated.as_deref(), Some("verify-ca" | "verify-full"));
        let mut mode = stated.or(self.mode);
        if let Some(identity) = self.identity {
            // Beside this, `sslcert` is the server's CA.
            if let Some(authority) = keywords.insert("sslcert", identity.clone()) {
                keywords.entry("sslrootcert").or_insert(authority);
            }
            keywords.insert("sslkey", identity);
            mode = mode.filter(|mode| mode != "prefer").or(Some("require".into()));
        }
        // Npgsql's certificate file holds the key too, unless another is named.
        if let Some(certificate) = keywords.get("sslcert").filter(|_| syntax == Syntax::Semicolons).cloned() {
            keywords.entry("sslkey").or_insert(certificate);
        }
        let has_certificate = keywords.contains_key("sslcert");
        let mode = match (mode.as_deref(), self.verifies) {
            (Some("disable"), _) => Some("disable"),
            // Npgsql would trust the system's CAs, and with those only the host name proves anything.
            (Some("verify-ca"), _) if syntax == Syntax::Semicolons && !keywords.contains_key("sslrootcert") => {
                Some("verify-full")
            }
            (mode, _) if is_final => mode,
            (_, Some(true)) => Some("verify-full"),
            (None | Some("allow" | "prefer"), Some(false)) if !has_certificate => mode.as_deref(),
            (_, Some(false)) => Some("no-verify"),
            (mode, None) => mode,
        };
        if let Some(mode) = mode {
            keywords.insert("sslmode", mode.into());
        }
    }
}

/// Npgsql and SQLAlchemy write `host=name:port`.
fn move_ports_out_of_hosts(keywords: &mut Keywords) {
    let Some(list) = keywords.get("host").cloned() else { return };
    let servers: Vec<(&str, Option<&str>)> = list.split(',').map(|server| host_and_port(server.trim())).collect();
    let hosts: Vec<&str> = servers.iter().map(|(host, _)| *host).collect();
    keywords.insert("host", hosts.join(","));
    if servers.iter().any(|(_, port)| port.is_some()) {
        let usual = keywords.remove("port").unwrap_or_default();
        let ports: Vec<&str> = servers.iter().map(|(_, port)| port.unwrap_or(&usual)).collect();
        keywords.insert("port", ports.join(","));
    }
}

fn host_and_port(server: &str) -> (&str, Option<&str>) {
    if let Some((address, rest)) = server.strip_prefix('[').and_then(|bracketed| bracketed.split_once(']')) {
        return (address, rest.strip_prefix(':'));
    }
    match server.split_once(':') {
        // A bare IPv6 address has more colons, and so can a socket directory.
        Some((host, port)) if !port.contains(':') && !host.starts_with('/') => (host, Some(port)),
        _ => (server, None),
    }
}
