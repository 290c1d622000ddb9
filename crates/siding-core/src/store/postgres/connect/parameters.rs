//! Parses a connection URL with libpq's grammar, and fills in what it omits from libpq's environment variables.

use std::{collections::BTreeMap, fmt::Display, str::FromStr};

use percent_encoding::percent_decode_str;

use crate::{Error, Result};

/// Each parameter that is recognised, with the environment variable that supplies its default.
const KNOWN_PARAMETERS: &[(&str, Option<&str>)] = &[
    ("application_name", Some("PGAPPNAME")),
    ("channel_binding", Some("PGCHANNELBINDING")),
    ("client_encoding", None),
    ("connect_timeout", Some("PGCONNECT_TIMEOUT")),
    ("dbname", Some("PGDATABASE")),
    ("fallback_application_name", None),
    ("gssencmode", Some("PGGSSENCMODE")),
    ("host", Some("PGHOST")),
    ("hostaddr", Some("PGHOSTADDR")),
    ("keepalives", None),
    ("keepalives_count", None),
    ("keepalives_idle", None),
    ("keepalives_interval", None),
    ("keepalives_retries", None),
    ("load_balance_hosts", Some("PGLOADBALANCEHOSTS")),
    ("options", Some("PGOPTIONS")),
    ("password", Some("PGPASSWORD")),
    ("port", Some("PGPORT")),
    ("require_auth", Some("PGREQUIREAUTH")),
    ("requirepeer", Some("PGREQUIREPEER")),
    ("requiressl", Some("PGREQUIRESSL")),
    ("service", Some("PGSERVICE")),
    ("siding_pool_size", None),
    ("siding_schema", None),
    ("ssl", None),
    ("ssl_max_protocol_version", Some("PGSSLMAXPROTOCOLVERSION")),
    ("ssl_min_protocol_version", Some("PGSSLMINPROTOCOLVERSION")),
    ("sslcert", Some("PGSSLCERT")),
    ("sslcertmode", Some("PGSSLCERTMODE")),
    ("sslcompression", Some("PGSSLCOMPRESSION")),
    ("sslcrl", Some("PGSSLCRL")),
    ("sslcrldir", Some("PGSSLCRLDIR")),
    ("sslkey", Some("PGSSLKEY")),
    ("sslmode", Some("PGSSLMODE")),
    ("sslnegotiation", Some("PGSSLNEGOTIATION")),
    ("sslpassword", None),
    ("sslrootcert", Some("PGSSLROOTCERT")),
    ("sslsni", Some("PGSSLSNI")),
    ("target_session_attrs", Some("PGTARGETSESSIONATTRS")),
    ("tcp_user_timeout", None),
    ("user", Some("PGUSER")),
];

/// Parameters that hosting platforms add for the application's own driver, which shares the URL. For example, `schema`
/// is Prisma's, and names the application's tables.
const OTHER_DRIVERS_PARAMETERS: [&str; 6] =
    ["connection_limit", "pgbouncer", "pool_timeout", "schema", "statement_cache_size", "supa"];

const PERCENT_ENCODING_HINT: &str = "percent-encode `@`, `/`, `?` and `%` in the user name, password and database name";

pub fn build_settings_error(cause: impl Display) -> Error {
    Error::Open(format!("invalid Postgres connection settings: {cause}"))
}

/// One connection parameter, from the URL or the environment.
pub struct Parameter {
    /// The URL parameter or environment variable that supplied `value`.
    source: &'static str,
    pub value: String,
    /// Whether `value` may contain part of a password, and so must not appear in an error.
    is_sensitive: bool,
}

impl Parameter {
    /// An error that names this parameter and, unless it is sensitive, its value.
    pub fn build_error(&self, cause: impl Display) -> Error {
        if self.is_sensitive {
            return build_settings_error(format_args!("{}: {cause}", self.source));
        }
        build_settings_error(format_args!("{}={:?}: {cause}", self.source, self.value))
    }

    pub fn parse_value<T: FromStr>(&self, expected: &str) -> Result<T> {
        self.value.parse().map_err(|_| self.build_error(format_args!("expected {expected}")))
    }
}

/// The parameters that have not been applied yet. Applying one removes it, so that [`Self::refuse_remaining`] can
/// report any that would have no effect.
#[derive(Default)]
pub struct Parameters {
    by_name: BTreeMap<&'static str, Parameter>,
    /// An `@` follows the credentials, so any part of the URL may belong to a password that was not percent-encoded.
    is_ambiguous: bool,
}

impl Parameters {
    /// Parses `postgres[ql]://[user[:password]@][host[:port][,…]][/dbname][?name=value[&…]]`.
    pub fn parse(url: &str, get_variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let after_scheme = url.strip_prefix("postgres://").or_else(|| url.strip_prefix("postgresql://"));
        let after_scheme =
            after_scheme.ok_or_else(|| build_settings_error("the URL must start with postgres:// or postgresql://"))?;
        let (credentials, location) = split_credentials(after_scheme);
        let (address, query) = location.split_once('?').unwrap_or((location, ""));
        if address.contains('@') {
            return Err(build_settings_error(format_args!("the URL has a second `@`; {PERCENT_ENCODING_HINT}")));
        }
        let (hosts, database) = address.split_once('/').unwrap_or((address, ""));
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));

        let mut parameters = Self { is_ambiguous: query.contains('@'), ..Self::default() };
        parameters.insert_encoded("user", user)?;
        parameters.insert_encoded("password", password)?;
        parameters.insert_hosts(hosts)?;
        parameters.insert_encoded("dbname", database)?;
        parameters.insert_query(query)?;
        parameters.insert_environment(get_variable);
        Ok(parameters)
    }

    pub fn remove(&mut self, name: &str) -> Option<Parameter> {
        debug_assert!(find_known_name(name).is_some(), "{name} is missing from KNOWN_PARAMETERS");
        self.by_name.remove(name)
    }

    /// Removes a parameter that is acceptable only with one of `supported_values`, which describe what Siding does anyway.
    pub fn remove_fixed(&mut self, name: &str, supported_values: &[&str]) -> Result<()> {
        let Some(parameter) = self.remove(name) else { return Ok(()) };
        if supported_values.iter().any(|value| value.eq_ignore_ascii_case(&parameter.value)) {
            return Ok(());
        }
        Err(parameter.build_error(format_args!("Siding supports only {}", supported_values.join(" or "))))
    }

    pub fn refuse_remaining(self) -> Result<()> {
        match self.by_name.values().next() {
            Some(parameter) => Err(parameter.build_error("Siding does not support this parameter; remove it")),
            None => Ok(()),
        }
    }

    /// As in libpq, a later value replaces an earlier one, and an empty component of the address is absent.
    fn insert_encoded(&mut self, name: &'static str, encoded_value: &str) -> Result<()> {
        if encoded_value.is_empty() {
            return Ok(());
        }
        let Ok(value) = percent_decode_str(encoded_value).decode_utf8() else {
            return Err(build_settings_error(format_args!("{name} is not UTF-8; {PERCENT_ENCODING_HINT}")));
        };
        // In a URL that lacks its `@`, the password is in the position of the port.
        let is_sensitive = self.is_ambiguous || is_password(name) || name == "port";
        self.by_name.insert(name, Parameter { source: name, value: value.into_owned(), is_sensitive });
        Ok(())
    }

    fn insert_hosts(&mut self, addresses: &str) -> Result<()> {
        let mut hosts = Vec::new();
        let mut ports = Vec::new();
        for address in addresses.split(',') {
            let (host, port) = split_port(address)?;
            hosts.push(host);
            ports.push(port);
        }
        self.insert_encoded("host", &hosts.join(","))?;
        if ports.iter().any(|port| !port.is_empty()) {
            self.insert_encoded("port", &ports.join(","))?;
        }
        Ok(())
    }

    fn insert_query(&mut self, query: &str) -> Result<()> {
        // What follows a password in the query may be its remainder, after an `&` that was not percent-encoded.
        let mut may_be_password = self.is_ambiguous;
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (encoded_name, encoded_value) = pair.split_once('=').unwrap_or((pair, ""));
            let name = percent_decode_str(encoded_name).decode_utf8_lossy();
            if OTHER_DRIVERS_PARAMETERS.contains(&name.as_ref()) {
                continue;
            }
            let Some(known_name) = find_known_name(&name) else {
                if may_be_password {
                    return Err(build_settings_error(format_args!("unknown parameter; {PERCENT_ENCODING_HINT}")));
                }
                return Err(build_settings_error(format_args!("unknown parameter {name:?}")));
            };
            // An empty shell variable in `sslmode=$MODE` must not turn into the default, which permits plaintext.
            if encoded_value.is_empty() && matches!(known_name, "ssl" | "sslmode" | "channel_binding") {
                return Err(build_settings_error(format_args!("{known_name} has no value")));
            }
            may_be_password |= is_password(known_name);
            self.insert_encoded(known_name, encoded_value)?;
        }
        Ok(())
    }

    fn insert_environment(&mut self, get_variable: impl Fn(&str) -> Option<String>) {
        for &(name, variable) in KNOWN_PARAMETERS {
            let Some(source) = variable else { continue };
            if let Some(value) = get_variable(source).filter(|value| !value.is_empty()) {
                self.by_name.entry(name).or_insert(Parameter { source, value, is_sensitive: is_password(name) });
            }
        }
    }
}

fn find_known_name(name: &str) -> Option<&'static str> {
    KNOWN_PARAMETERS.iter().map(|(known_name, _)| *known_name).find(|known_name| *known_name == name)
}

fn is_password(name: &str) -> bool {
    matches!(name, "password" | "sslpassword")
}

/// Splits `user:password` from what follows the first `@`.
///
/// A password may contain `?`, as in libpq, or `/`. The `@` belongs to a parameter value instead if both precede it,
/// or if a known parameter does, as in `host?user=name@domain`.
fn split_credentials(after_scheme: &str) -> (&str, &str) {
    let Some((credentials, location)) = after_scheme.split_once('@') else { return ("", after_scheme) };
    if let Some((before_query, query)) = credentials.split_once('?') {
        let mut names = query.split('&').filter_map(|pair| pair.split_once('=')).map(|(name, _)| name);
        if before_query.contains('/') || names.any(|name| find_known_name(name).is_some()) {
            return ("", after_scheme);
        }
    }
    (credentials, location)
}

/// Splits `host:port` or `[IPv6 address]:port`. Either part may be empty.
fn split_port(address: &str) -> Result<(&str, &str)> {
    let Some(bracketed) = address.strip_prefix('[') else {
        return Ok(address.split_once(':').unwrap_or((address, "")));
    };
    let without_port = || Some((bracketed.strip_suffix(']')?, ""));
    let host_and_port = bracketed.split_once("]:").or_else(without_port);
    host_and_port.ok_or_else(|| build_settings_error("an IPv6 host must have the form [address] or [address]:port"))
}
