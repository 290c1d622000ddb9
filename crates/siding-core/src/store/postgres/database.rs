//! Running statements. Each is its own transaction, so a frozen node holds no lock, and each is unnamed, so PgBouncer
//! can pool them.

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use deadpool_postgres::{Manager, Object, Pool, PoolError, QueueMode};
use tokio::time::{sleep, timeout};
use tokio_postgres::{
    Row,
    error::{DbError, SqlState},
    types::{FromSql, ToSql, Type},
};

use super::{connect::ConnectionSettings, decode::build_decode_error, schema::Schema};
use crate::{Error, Result, format_error_chain};

/// Limits the wait for a connection, and for a statement's result.
const STATEMENT_TIMEOUT: Duration = Duration::from_secs(30);
const DEADLOCK_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(1))
    .with_max_delay(Duration::from_millis(100))
    .with_jitter()
    .without_max_times();

pub type Parameter<'a> = (&'a (dyn ToSql + Sync), Type);

pub struct Database {
    pub settings: ConnectionSettings,
    pub schema: Schema,
    pool: Pool,
}

/// A failed statement, in the categories that callers handle differently.
pub enum StatementError {
    /// `lock_timeout` expired, as it does when an open transaction has locked a key. Nothing was changed.
    LockTimeout,
    /// The role, its password or the database is wrong. That fails a start, but a running node waits for a repair.
    LoginFailed(String),
    PermissionDenied(String),
    /// Another node dropped this node's function version.
    MissingFunction(String),
    Other(Error),
}

impl From<tokio_postgres::Error> for StatementError {
    fn from(error: tokio_postgres::Error) -> Self {
        let message = error.as_db_error().map_or("", DbError::message);
        // Siding's SQL raises the codes of class `SD`.
        match error.code().map_or("", SqlState::code) {
            "55P03" => Self::LockTimeout,
            "28000" | "28P01" | "3D000" => Self::LoginFailed(format_error(&error)),
            "42501" => Self::PermissionDenied(format_error(&error)),
            "42883" => Self::MissingFunction(format_error(&error)),
            "SD404" => Self::Other(Error::NoSuchQueue(None)),
            "SD408" => Self::Other(Error::Unavailable(message.to_owned())),
            "SD409" => Self::Other(Error::Conflict(None)),
            "SD422" => Self::Other(Error::invalid(message)),
            "SD423" | "SD426" => Self::Other(Error::Open(message.to_owned())),
            _ => Self::Other(build_unavailable_error(&error)),
        }
    }
}

impl From<Error> for StatementError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl From<StatementError> for Error {
    fn from(error: StatementError) -> Self {
        match error {
            StatementError::LockTimeout => Self::Unavailable("Postgres: lock_timeout expired".into()),
            StatementError::LoginFailed(cause)
            | StatementError::PermissionDenied(cause)
            | StatementError::MissingFunction(cause) => Self::Unavailable(cause),
            StatementError::Other(error) => error,
        }
    }
}

fn format_error(error: &(dyn std::error::Error + 'static)) -> String {
    format!("Postgres: {}", format_error_chain(error))
}

pub fn build_unavailable_error(error: &(dyn std::error::Error + 'static)) -> Error {
    Error::Unavailable(format_error(error))
}

pub fn build_timeout_error(operation: &str, timeout: Duration) -> Error {
    Error::Unavailable(format!("Postgres: {operation} timed out after {timeout:?}"))
}

pub fn get_column<'a, T: FromSql<'a>>(row: &'a Row, name: &str) -> Result<T> {
    row.try_get(name).map_err(|_| build_decode_error(format_args!("column {name} is missing, or has the wrong type")))
}

pub fn get_first_row(rows: Vec<Row>) -> Result<Row> {
    rows.into_iter().next().ok_or_else(|| build_decode_error("the statement returned no row"))
}

fn is_deadlock(error: &tokio_postgres::Error) -> bool {
    error.code() == Some(&SqlState::T_R_DEADLOCK_DETECTED)
}

fn log_deadlock(_: &tokio_postgres::Error, retry_delay: Duration) {
    tracing::warn!(?retry_delay, "Postgres rolled back a statement to resolve a deadlock; retrying");
}

impl Database {
    pub fn new(settings: ConnectionSettings, schema: Schema) -> Result<Self> {
        let manager = Manager::new(settings.config.clone(), settings.tls.clone());
        // The most recently used connection has cached plans.
        let pool = Pool::builder(manager).max_size(settings.pool_size).queue_mode(QueueMode::Lifo).build();
        let pool = pool.map_err(|error| Error::Open(error.to_string()))?;
        Ok(Self { settings, schema, pool })
    }

    pub fn close(&self) {
        self.pool.close();
    }

    pub async fn acquire_connection(&self) -> Result<Object, StatementError> {
        match timeout(STATEMENT_TIMEOUT, self.pool.get()).await {
            Ok(Ok(connection)) => Ok(connection),
            Ok(Err(PoolError::Closed)) => Err(Error::Closed.into()),
            Ok(Err(PoolError::Backend(error))) => Err(error.into()),
            Ok(Err(error)) => Err(build_unavailable_error(&error).into()),
            Err(_) => Err(build_timeout_error("waiting for a connection", STATEMENT_TIMEOUT).into()),
        }
    }

    /// Runs `template`, after [`Schema::qualify_names`].
    pub async fn query(&self, template: &str, parameters: &[Parameter<'_>]) -> Result<Vec<Row>, StatementError> {
        self.query_verbatim(&self.schema.qualify_names(template), parameters).await
    }

    pub async fn query_verbatim(&self, sql: &str, parameters: &[Parameter<'_>]) -> Result<Vec<Row>, StatementError> {
        let connection = self.acquire_connection().await?;
        let client: &tokio_postgres::Client = &connection;
        // A deadlock rolls back the whole statement, so it is safe to repeat.
        let run_statement = || client.query_typed(sql, parameters);
        let attempts = run_statement.retry(DEADLOCK_BACKOFF).sleep(sleep).when(is_deadlock).notify(log_deadlock);
        let Ok(result) = timeout(STATEMENT_TIMEOUT, attempts).await else {
            // The statement may still be running, so the connection must not return to the pool.
            drop(Object::take(connection));
            return Err(build_timeout_error("a statement", STATEMENT_TIMEOUT).into());
        };
        Ok(result?)
    }

    pub async fn query_one(&self, template: &str, parameters: &[Parameter<'_>]) -> Result<Row, StatementError> {
        Ok(get_first_row(self.query(template, parameters).await?)?)
    }

    /// Evaluates `expression`, which takes locks, and commits before the result is sent. The result's column `records`
    /// is an array of binary records.
    pub async fn evaluate_and_commit(
        &self,
        expression: &str,
        parameters: &[Parameter<'_>],
    ) -> Result<Row, StatementError> {
        self.query_one(&format!("CALL versioned.return_after_commit({expression})"), parameters).await
    }
}
