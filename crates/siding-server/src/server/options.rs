//! The options of `siding serve`. A flag overrides an environment variable, which overrides the settings file.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail};
use clap::builder::BoolishValueParser;
use serde::Deserialize;

use super::declare::{DeclaredLogin, DeclaredQueue, DeclaredSchedule};
use crate::{
    config::get_environment_variable,
    util::{files::open_text_input, units},
};

/// Defines `ServerOptions` and its field-by-field operations from one list of options.
macro_rules! define_options {
    ($($(#[$attribute:meta])* $name:ident: $value_type:ty,)*) => {
        #[derive(Clone, Default, clap::Args, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct ServerOptions {
            /// A TOML file with these options as keys, and queues, logins and schedules to declare
            #[arg(long, env = "SIDING_CONFIG", value_name = "FILE")]
            #[serde(skip)]
            pub config: Option<PathBuf>,
            $($(#[$attribute])* pub $name: Option<$value_type>,)*
            #[arg(skip)]
            pub queues: Vec<DeclaredQueue>,
            #[arg(skip)]
            pub logins: Vec<DeclaredLogin>,
            #[arg(skip)]
            pub schedules: Vec<DeclaredSchedule>,
        }

        impl ServerOptions {
            fn merge_file_options(self, file_options: Self) -> Self {
                Self { $($name: self.$name.or(file_options.$name),)* config: self.config, ..file_options }
            }

            /// Lists the options whose values differ. Declarations are not compared.
            pub fn list_changed_options(&self, other: &Self) -> Vec<&'static str> {
                let comparisons = [$((stringify!($name), self.$name == other.$name),)*];
                comparisons.into_iter().filter(|(_, is_equal)| !is_equal).map(|(name, _)| name).collect()
            }
        }
    };
}

define_options! {
    /// memory, sqlite:PATH or postgres://… [default: SQLite in the data directory]
    #[arg(long, env = "SIDING_STORE", hide_env_values = true)]
    store: String,
    /// The directory for the store, the admin token and the caches [default: the platform's data directory]
    #[arg(long, env = "SIDING_DATA_DIR", value_name = "DIR")]
    data_dir: PathBuf,
    /// The address for REST, SQS and the console [default: 127.0.0.1:8080, or every interface at $PORT]
    #[arg(long, env = "SIDING_HTTP", value_name = "ADDR")]
    http: String,
    /// The address for AMQP, or `off` [default: 127.0.0.1:5672]
    #[arg(long, env = "SIDING_AMQP", value_name = "ADDR|off")]
    amqp: String,
    /// The host name in apps' connection variables. Disables anonymous access
    #[arg(long, env = "SIDING_ADVERTISE_HOST", value_name = "HOST")]
    advertise_host: String,
    /// The base of the HTTP and SQS URLs that clients receive, such as a proxy's URL. Disables anonymous access
    #[arg(long, env = "SIDING_PUBLIC_URL", value_name = "URL")]
    public_url: String,
    /// Allows any client to use the app `default` without credentials
    #[arg(long, env = "SIDING_ALLOW_ANONYMOUS", num_args = 0..=1, default_missing_value = "true", value_parser = BoolishValueParser::new())]
    allow_anonymous: bool,
    /// A PEM certificate chain, which enables TLS on both ports
    #[arg(long, env = "SIDING_TLS_CERT", value_name = "FILE")]
    tls_cert: PathBuf,
    /// The certificate's PEM key
    #[arg(long, env = "SIDING_TLS_KEY", value_name = "FILE")]
    tls_key: PathBuf,
    /// The suffix that forms the name of a new queue's dead-letter queue [default: .dead]
    #[arg(long, env = "SIDING_DEAD_LETTER_SUFFIX", value_name = "SUFFIX")]
    dead_letter_suffix: String,
    /// Refuses pushes while messages use more memory than this [default: half of the machine's memory]
    #[arg(long, env = "SIDING_MAX_MEMORY", value_name = "SIZE")]
    max_memory: Size,
    /// The size of the SQLite store's in-memory cache of message bodies [default: 64MB]
    #[arg(long, env = "SIDING_BODY_CACHE", value_name = "SIZE")]
    body_cache: Size,
    /// SQLite refuses pushes while its disk has less free space than this [default: 64MB]
    #[arg(long, env = "SIDING_MIN_FREE_DISK", value_name = "SIZE")]
    min_free_disk: Size,
    /// The program that runs caches [default: valkey-server, then redis-server, on PATH]
    #[arg(long, env = "SIDING_CACHE_PROGRAM", value_name = "FILE")]
    cache_program: PathBuf,
    /// A private address that caches listen at [default: 127.0.0.1]
    #[arg(long, env = "SIDING_CACHE_BIND", value_name = "IP")]
    cache_bind: std::net::IpAddr,
    // The secrets have no flags, because any local user can read a process's arguments.
    #[arg(skip = get_environment_variable("SIDING_TOKEN"))]
    token: String,
    #[arg(skip = get_environment_variable("SIDING_METRICS_TOKEN"))]
    metrics_token: String,
}

/// A size: a number in the option's default unit, or text with a unit.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(untagged, expecting = "expected a size, such as 512 or \"512MB\"")]
pub enum Size {
    Number(f64),
    Text(String),
}

impl From<String> for Size {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

/// Converts `size`, the value of the option `name`, to bytes.
pub fn parse_size_option(size: Option<&Size>, name: &str, default_unit_bytes: u64) -> anyhow::Result<Option<u64>> {
    let text = match size {
        Some(Size::Number(number)) => number.to_string(),
        Some(Size::Text(text)) => text.clone(),
        None => return Ok(None),
    };
    units::parse_size(&text, default_unit_bytes).map(Some).map_err(|cause| anyhow!("{name}: {cause}"))
}

impl ServerOptions {
    /// Fills in the unset options from `PORT`, and then from the settings file.
    pub fn merge_settings_file(mut self) -> anyhow::Result<Self> {
        if let (None, Some(port)) = (&self.http, get_environment_variable("PORT")) {
            let port: u16 =
                port.trim().parse().with_context(|| format!("PORT is not valid: {port:?} is not a port number"))?;
            self.http = Some(format!("[::]:{port}"));
        }
        let Some(path) = &self.config else { return Ok(self) };
        let file_options = Self::read_settings_file(path)?;
        Ok(self.merge_file_options(file_options))
    }

    pub fn read_settings_file(path: &Path) -> anyhow::Result<Self> {
        let text = std::io::read_to_string(open_text_input(path)?)
            .with_context(|| format!("cannot read {}", path.display()))?;
        // The `Display` output of a TOML error quotes the line, which may contain a secret.
        let build_error = |error: &toml::de::Error, cause: &str| {
            let line_number = error.span().map_or(1, |span| 1 + text[..span.start].matches('\n').count());
            anyhow!("{} line {line_number}: {cause}", path.display())
        };
        let deserializer = toml::Deserializer::parse(&text).map_err(|error| build_error(&error, error.message()))?;
        serde_path_to_error::deserialize(deserializer)
            .map_err(|error| build_error(error.inner(), &format_value_error(&error)))
    }

    /// Returns the paths of the certificate and the key, or `None` if TLS is off.
    pub fn get_tls_paths(&self) -> anyhow::Result<Option<(&Path, &Path)>> {
        match (&self.tls_cert, &self.tls_key) {
            (Some(certificate), Some(key)) => Ok(Some((certificate, key))),
            (None, None) => Ok(None),
            (Some(_), None) => bail!("--tls-cert requires --tls-key"),
            (None, Some(_)) => bail!("--tls-key requires --tls-cert"),
        }
    }
}

/// Names the key and the expected type. Omits the actual value, which can be an unquoted password or a URL with
/// credentials.
fn format_value_error(error: &serde_path_to_error::Error<toml::de::Error>) -> String {
    let message = siding_core::format_serde_message(&error.inner().message());
    if message.starts_with("unknown field ") {
        // This message contains the key.
        return message;
    }
    let cause = match message.split_once(", got ") {
        Some((expectation, _)) => expectation.replace("an object", "a table"),
        None => message,
    };
    format!("{}: {cause}", error.path())
}
