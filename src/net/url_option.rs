//! What the database's and the broker's URLs have in common: options that were written for other clients.

/// Parts of names that tune a client's pool, caches, retries or patience. The relay has its own.
const TUNING: [&str; 12] = [
    "pool",
    "timeout",
    "lifetime",
    "idle",
    "keepalive",
    "cache",
    "prepare",
    "batch",
    "fetch",
    "buffer",
    "retry",
    "reconnect",
];

/// Parts of names that may concern who is trusted, or what is encrypted.
const SECURITY: [&str; 15] = [
    "ssl", "tls", "cert", "key", "auth", "pass", "secret", "token", "cred", "gss", "krb", "crypt", "secur", "verif",
    "trust",
];

/// One spelling for `SSL Mode`, `sslMode`, `ssl-mode` and `ssl_mode`.
pub fn normalized(name: &str) -> String {
    name.replace([' ', '\t', '_', '-'], "").to_ascii_lowercase()
}

/// Whether an option that is not known by name can be left out without harm.
pub fn is_tuning(name: &str) -> bool {
    let name = normalized(name);
    TUNING.iter().any(|part| name.contains(part)) && !SECURITY.iter().any(|part| name.contains(part))
}

pub fn boolean(value: &str) -> Option<bool> {
    match value.trim().to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Some(true),
        "false" | "no" | "off" | "0" => Some(false),
        _ => None,
    }
}

/// Quotes only what looks like a name, because a password that breaks the syntax can land anywhere.
pub fn unsupported(name: &str) -> String {
    if name.bytes().all(|byte| byte.is_ascii_alphabetic() || b"_- .".contains(&byte)) {
        format!("the option {name} is not supported; remove it")
    } else {
        "it has an option that is not supported".into()
    }
}
