//! Turns a connection URL and the `PG*` environment variables into connection settings, with libpq's meanings.

mod parameters;
mod tls;

use std::time::Duration;

use tokio_postgres::{
    Config,
    config::{Host, SslMode},
};
use tokio_postgres_rustls::MakeRustlsConnect;

use self::parameters::{Parameter, Parameters, build_settings_error};
use crate::Result;

const DEFAULT_SCHEMA: &str = "siding";
const DEFAULT_POOL_SIZE: usize = 6;
const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Without these two, a connection that the network has dropped silently would hang for hours.
const DEFAULT_TCP_USER_TIMEOUT: Duration = Duration::from_secs(20);
const DEFAULT_KEEPALIVE_INTERVAL: Duration = Duration::from_secs(5);

/// The parameters that tokio-postgres implements, each with a description of the values that it accepts.
const DRIVER_PARAMETERS: [(&str, &str); 17] = [
    ("application_name", "text"),
    ("channel_binding", "disable, prefer or require"),
    ("connect_timeout", "a number of seconds"),
    ("dbname", "text"),
    ("host", "host names"),
    ("hostaddr", "IP addresses"),
    ("keepalives", "0 or 1"),
    ("keepalives_idle", "a number of seconds"),
    ("keepalives_interval", "a number of seconds"),
    ("keepalives_retries", "a number"),
    ("load_balance_hosts", "disable or random"),
    ("options", "text"),
    ("port", "numbers up to 65535"),
    ("sslnegotiation", "postgres or direct"),
    ("target_session_attrs", "any, read-write or read-only"),
    ("tcp_user_timeout", "a number of milliseconds"),
    ("user", "text"),
];

pub struct ConnectionSettings {
    pub config: Config,
    pub tls: MakeRustlsConnect,
    /// Contains only lower-case letters, digits and underscores, so it is safe to interpolate into SQL.
    pub schema: String,
    pub pool_size: usize,
}

impl ConnectionSettings {
    /// Parses `url`, with this process's environment variables as defaults.
    pub fn from_url(url: &str) -> Result<Self> {
        let get_variable = |name: &str| Some(std::env::var_os(name)?.to_string_lossy().into_owned());
        Self::from_parameters(Parameters::parse(url, get_variable)?)
    }

    fn from_parameters(mut parameters: Parameters) -> Result<Self> {
        let mut config = build_driver_config(&mut parameters)?;
        let (ssl_mode, tls_config) = tls::build_tls_config(&mut parameters)?;
        // Postgres has no TLS on Unix sockets, where libpq disregards `sslmode`.
        let uses_tcp =
            !config.get_hostaddrs().is_empty() || config.get_hosts().iter().any(|host| matches!(host, Host::Tcp(_)));
        config.ssl_mode(if uses_tcp { ssl_mode } else { SslMode::Disable });
        let schema = parameters.remove("siding_schema").map(parse_schema).transpose()?;
        let pool_size = parameters.remove("siding_pool_size").map(parse_pool_size).transpose()?;
        parameters.remove_fixed("client_encoding", &["UTF8", "UTF-8", "auto"])?;
        parameters.refuse_remaining()?;
        Ok(Self {
            config,
            tls: MakeRustlsConnect::new(tls_config),
            schema: schema.unwrap_or_else(|| DEFAULT_SCHEMA.to_owned()),
            pool_size: pool_size.unwrap_or(DEFAULT_POOL_SIZE),
        })
    }
}

fn build_driver_config(parameters: &mut Parameters) -> Result<Config> {
    // tokio-postgres parses these values only as part of a string. Later assignments replace these defaults.
    let keepalive_seconds = DEFAULT_KEEPALIVE_INTERVAL.as_secs();
    let mut assignments = format!("keepalives_idle={keepalive_seconds} keepalives_interval={keepalive_seconds}");
    for (name, expected_values) in DRIVER_PARAMETERS {
        let Some(parameter) = parameters.remove(name) else { continue };
        let assignment = format!(" {name}='{}'", parameter.value.replace('\\', "\\\\").replace('\'', "\\'"));
        if assignment.parse::<Config>().is_err() {
            return Err(parameter.build_error(format_args!("expected {expected_values}")));
        }
        assignments.push_str(&assignment);
    }
    let mut config: Config = assignments.parse().map_err(build_settings_error)?;

    if let Some(password) = parameters.remove("password") {
        config.password(password.value);
    }
    if let Some(count) = parameters.remove("keepalives_count") {
        config.keepalives_retries(count.parse_value("a number")?);
    }
    let fallback_name = parameters.remove("fallback_application_name");
    if config.get_application_name().is_none() {
        config.application_name(fallback_name.as_ref().map_or("siding", |name| name.value.as_str()));
    }
    if config.get_connect_timeout().is_none() {
        config.connect_timeout(DEFAULT_CONNECT_TIMEOUT);
    }
    if config.get_tcp_user_timeout().is_none() {
        config.tcp_user_timeout(DEFAULT_TCP_USER_TIMEOUT);
    }
    if config.get_hosts().is_empty() {
        // The TLS handshake needs a host name.
        let hosts: Vec<_> = config.get_hostaddrs().iter().map(ToString::to_string).collect();
        if hosts.is_empty() {
            return Err(build_settings_error("the URL names no host, and PGHOST is not set"));
        }
        for host in hosts {
            config.host(host);
        }
    }
    Ok(config)
}

fn parse_schema(schema: Parameter) -> Result<String> {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'_';
    let name = &schema.value;
    let starts_with_digit = name.starts_with(|character: char| character.is_ascii_digit());
    if !(1..=50).contains(&name.len()) || !name.bytes().all(is_allowed) || starts_with_digit {
        return Err(
            schema.build_error("expected 1 to 50 lower-case letters, digits and underscores, with no leading digit")
        );
    }
    Ok(schema.value)
}

fn parse_pool_size(pool_size: Parameter) -> Result<usize> {
    match pool_size.value.parse() {
        Ok(size @ 2..=1000) => Ok(size),
        _ => Err(pool_size.build_error("expected a number from 2 to 1000")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_settings(url: &str, variables: &[(&str, &str)]) -> Result<ConnectionSettings> {
        let get_variable =
            |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| (*value).to_owned());
        ConnectionSettings::from_parameters(Parameters::parse(url, get_variable)?)
    }

    #[test]
    fn parse_accepts_urls_from_hosting_platforms() {
        for (url, expected_mode) in [
            ("postgresql://u:p%40ss@db.example:5432/railway", SslMode::Prefer),
            (
                "postgres://u:p@db.example/db?sslmode=require&channel_binding=require&options=endpoint%3Dx",
                SslMode::Require,
            ),
            ("postgres://u.x:p@db.example:6543/db?pgbouncer=true&connection_limit=1&schema=public", SslMode::Prefer),
            ("postgres://u:p@db.example/app?ssl=true", SslMode::Require),
            ("postgres://u:p@db.example/app?ssl%6dode=require", SslMode::Require),
            ("postgres://db.example:5432?sslmode=require&user=name@domain", SslMode::Require),
            ("postgres:///app?host=/run/postgresql&sslmode=require", SslMode::Disable),
        ] {
            let settings = parse_settings(url, &[]).unwrap();
            assert_eq!(settings.config.get_ssl_mode(), expected_mode, "{url}");
            assert_eq!(settings.schema, "siding");
        }
    }

    #[test]
    fn parse_keeps_parameters_when_password_has_reserved_characters() {
        for password in ["a?b", "a?b=c&d", "a/b", "a:b", "a#b", "?", "a'b\\"] {
            let url = format!("postgres://u:{password}@one:1,[::1]:2/db?sslmode=require&siding_schema=s");
            let settings = parse_settings(&url, &[]).unwrap();
            assert_eq!(settings.config.get_password(), Some(password.as_bytes()));
            assert_eq!(settings.config.get_hosts(), [Host::Tcp("one".into()), Host::Tcp("::1".into())]);
            assert_eq!(settings.config.get_ports(), [1, 2]);
            assert_eq!(settings.config.get_ssl_mode(), SslMode::Require);
            assert_eq!(settings.schema, "s");
        }
    }

    #[test]
    fn environment_supplies_only_what_url_omits() {
        let variables = [("PGHOST", "variable"), ("PGPORT", "7"), ("PGPASSWORD", "secret"), ("PGSSLMODE", "require")];
        let config = parse_settings("postgres://", &variables).unwrap().config;
        assert_eq!(config.get_hosts(), [Host::Tcp("variable".into())]);
        assert_eq!(config.get_password(), Some(b"secret".as_slice()));
        assert_eq!(config.get_ssl_mode(), SslMode::Require);

        let config = parse_settings("postgres://url?sslmode=disable", &variables).unwrap().config;
        assert_eq!(config.get_hosts(), [Host::Tcp("url".into())]);
        assert_eq!(config.get_ports(), [7]);
        assert_eq!(config.get_ssl_mode(), SslMode::Disable);
    }

    #[test]
    fn errors_name_parameter_and_omit_password() {
        for (url, expected_text) in [
            ("u:hunter2@h/d?sslmode=on", "sslmode=\"on\""),
            ("u:hunter2@h/d?sslmode=", "sslmode"),
            ("u:hunter2@h/d?siding_schema=a;b", "siding_schema"),
            ("u:hunter2@h/d?colour=red", "colour"),
            ("u:hunter2@h/d?gssencmode=require", "gssencmode"),
            ("u:hunter2@h/d?sslcert=client.pem", "sslkey"),
            ("u:hunter2@h/d?ssl=verify-full", "ssl="),
            ("u@h/d?sslpassword=hunter2", "sslpassword"),
            ("u@h/d?password=a&hunter2", "unknown parameter"),
            ("u:a@hunter2@h/d", "percent-encode"),
            ("u:1/a?hunter2@h/d?sslmode=require", "percent-encode"),
            ("u:hunter2", "port"),
        ] {
            let error = parse_settings(&format!("postgres://{url}"), &[]).err().unwrap().to_string();
            assert!(error.contains(expected_text) && !error.contains("hunter2"), "{error}");
        }
    }
}
