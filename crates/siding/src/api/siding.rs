use std::{fmt, time::Duration};

use siding_core::{
    engine::{DEFAULT_APP, Engine},
    store::{MemoryStore, Store, StoreOptions},
};

use super::{App, QueueRequest, backend::StoreBackend};
use crate::{Clock, Error, Result, worker::Supervisor};

/// How long [`Siding::close`] waits for running handlers.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(30);

/// An open store of queues. Clones share it, and it stays open while any clone, queue or worker exists.
#[derive(Clone)]
pub struct Siding {
    pub(crate) backend: StoreBackend,
    pub(super) workers: Supervisor,
}

impl Siding {
    /// Opens a store.
    ///
    /// | `store` | Queues are stored |
    /// | --- | --- |
    /// | `memory` | In this process, until it exits |
    /// | `sqlite:PATH` | In a file that this process owns |
    /// | `postgres://…` | In a database that any number of processes share (feature `postgres`) |
    /// | `http://user:password@host:8080` | On a Siding server (feature `remote`) |
    pub async fn open(store: &str) -> Result<Self> {
        Self::builder().open(store).await
    }

    /// Returns a builder for opening a store with options.
    pub fn builder() -> SidingBuilder {
        SidingBuilder { options: StoreOptions::default(), dead_letter_suffix: ".dead".to_owned() }
    }

    /// Opens the queue `name` of the default app, and creates it if it does not exist. Add settings, then await the
    /// request.
    ///
    /// On a server, the default app is the login's app.
    pub fn queue(&self, name: &str) -> QueueRequest {
        self.get_default_app().queue(name)
    }

    /// Returns the app `name`, which is a namespace of queues.
    pub fn get_app(&self, name: &str) -> App {
        App { siding: self.clone(), name: name.to_owned() }
    }

    /// Returns the app that [`queue`](Self::queue) uses.
    pub fn get_default_app(&self) -> App {
        match &self.backend {
            StoreBackend::Local(_) => self.get_app(DEFAULT_APP),
            #[cfg(feature = "remote")]
            StoreBackend::Remote(client) => self.get_app(client.get_login_app().unwrap_or(DEFAULT_APP)),
        }
    }

    /// Renders the metrics of every queue, as the text to serve at `/metrics` with the content type
    /// [`METRICS_CONTENT_TYPE`](Self::METRICS_CONTENT_TYPE).
    #[cfg(feature = "metrics")]
    pub async fn metrics(&self) -> Result<String> {
        match &self.backend {
            StoreBackend::Local(engine) => Ok(engine.render_metrics().await),
            #[cfg(feature = "remote")]
            StoreBackend::Remote(client) => client.fetch_metrics().await,
        }
    }

    /// The content type of [`metrics`](Self::metrics).
    #[cfg(feature = "metrics")]
    pub const METRICS_CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

    /// Shuts down every worker, waiting up to 30 seconds for running handlers, and closes the store.
    pub async fn close(&self) -> Result<()> {
        self.workers.shutdown(CLOSE_TIMEOUT).await;
        match self.backend.as_local() {
            Some(engine) => engine.close().await,
            None => Ok(()),
        }
    }
}

impl fmt::Debug for Siding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let store_kind = self.backend.as_local().map_or("remote", |engine| engine.get_health().kind);
        f.debug_tuple("Siding").field(&store_kind).finish()
    }
}

/// Options for opening a store.
#[derive(Clone, Debug)]
#[must_use]
pub struct SidingBuilder {
    options: StoreOptions,
    dead_letter_suffix: String,
}

impl SidingBuilder {
    /// Sets the time source, such as a [`Clock::manual`] in a test.
    pub fn clock(mut self, clock: Clock) -> Self {
        self.options.clock = clock;
        self
    }

    /// Sets the suffix of a new queue's dead-letter queue: `.dead` by default.
    pub fn dead_letter_suffix(mut self, suffix: impl Into<String>) -> Self {
        self.dead_letter_suffix = suffix.into();
        self
    }

    /// Refuses pushes while messages use more than `bytes` of memory: half of the machine's memory by default.
    pub fn max_memory_bytes(mut self, bytes: u64) -> Self {
        self.options.max_memory_bytes = Some(bytes);
        self
    }

    /// Sets the size of SQLite's in-memory cache of bodies: 64 MiB by default.
    pub fn cache_bytes(mut self, bytes: u64) -> Self {
        self.options.cache_bytes = bytes;
        self
    }

    /// Makes SQLite refuse pushes while its disk has less than `bytes` free: 64 MiB by default.
    pub fn min_free_disk_bytes(mut self, bytes: u64) -> Self {
        self.options.min_free_disk_bytes = bytes;
        self
    }

    /// Opens `store`, which has one of the forms in [`Siding::open`].
    pub async fn open(self, store: &str) -> Result<Siding> {
        if self.dead_letter_suffix.is_empty() {
            return Err(Error::invalid("dead_letter_suffix cannot be empty"));
        }
        let build_feature_error =
            |feature| Error::Open(format!("this store needs the `{feature}` feature of the siding crate"));
        let (scheme, rest) = store.split_once(':').unwrap_or((store, ""));
        let store: Box<dyn Store> = match scheme {
            "memory" if rest.is_empty() => Box::new(MemoryStore::new(&self.options)),
            #[cfg(feature = "sqlite")]
            "sqlite" => match rest.strip_prefix("//").unwrap_or(rest) {
                "" | ":memory:" => {
                    return Err(Error::Open("give a file, as in `sqlite:queue.db`, or use `memory`".into()));
                }
                path => Box::new(siding_core::store::SqliteStore::open(path, &self.options).await?),
            },
            #[cfg(feature = "postgres")]
            "postgres" | "postgresql" => Box::new(siding_core::store::PostgresStore::open(store, &self.options).await?),
            #[cfg(feature = "remote")]
            "http" | "https" => {
                let backend = StoreBackend::Remote(crate::remote::Client::connect(store).await?);
                return Ok(Siding { backend, workers: Supervisor::default() });
            }
            _ if scheme == "sqlite" => return Err(build_feature_error("sqlite")),
            _ if matches!(scheme, "postgres" | "postgresql") => return Err(build_feature_error("postgres")),
            _ if matches!(scheme, "http" | "https") => return Err(build_feature_error("remote")),
            // The error omits the value, because it can contain a password.
            _ => return Err(Error::Open("a store is `memory`, `sqlite:PATH`, `postgres://…` or `http://…`".into())),
        };
        let engine = Engine::start(store, self.options.clock, self.dead_letter_suffix).await?;
        Ok(Siding { backend: StoreBackend::Local(engine), workers: Supervisor::default() })
    }
}
