//! Creating and migrating the schema.
//!
//! Tables change through the numbered files in `migrations/`. Functions hold no state, so each release installs the
//! files in `functions/` under a name prefix that is a hash of their text, and two releases run side by side.
//!
//! A new migration must be additive, so that the previous release keeps running: it keeps `min_reader_version`, and
//! gives each new column a default. To avoid deadlocks with users' transactions, it may wait for only one table lock,
//! and must take any others with `NOWAIT`. A released migration never changes.
//!
//! In SQL text, `siding.` stands for the configured schema, and `versioned.` for that schema and the name prefix.
//! The files may also use `@schema`, `@function_version` and `@planner_settings`.

#[cfg(test)]
mod tests;

use siphasher::sip::SipHasher24;
use tokio_postgres::types::Type;

use super::database::{Database, Parameter, StatementError, get_column};
use crate::{Error, Result};

const MIN_SERVER_VERSION: i32 = 150_000;

#[derive(Clone, Copy)]
struct Migration {
    /// The lowest format version of a node that can run on the migrated schema.
    min_reader_version: i32,
    sql: &'static str,
}

/// The migration at index `n` produces format version `n + 1`.
const MIGRATIONS: [Migration; 2] = [
    Migration { min_reader_version: 1, sql: include_str!("../migrations/0001_create_tables.sql") },
    Migration { min_reader_version: 2, sql: include_str!("../migrations/0002_version_functions.sql") },
];

/// In dependency order: types, and functions in the language `sql`, must exist before they are used.
const FUNCTIONS: &str = concat!(
    include_str!("../functions/common.sql"),
    include_str!("../functions/segments.sql"),
    include_str!("../functions/keys.sql"),
    include_str!("../functions/batch_ids.sql"),
    include_str!("../functions/enqueue.sql"),
    include_str!("../functions/push.sql"),
    include_str!("../functions/settle.sql"),
    include_str!("../functions/commit.sql"),
    include_str!("../functions/ordered_groups.sql"),
    include_str!("../functions/overdue.sql"),
    include_str!("../functions/read.sql"),
    include_str!("../functions/lease.sql"),
    include_str!("../functions/claim.sql"),
    include_str!("../functions/catalog.sql"),
    include_str!("../functions/nodes.sql"),
    include_str!("../functions/compact.sql"),
);
const ENTRY_POINTS: &str = include_str!("../functions/entry_points.sql");
const MIGRATION_SCRIPT: &str = include_str!("migrate.sql");

/// A queue's tables change between empty and huge faster than their statistics do. So each function that a node calls
/// restricts the planner to index scans, and plans each statement once.
const PLANNER_SETTINGS: &str = "
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET enable_incremental_sort = off
SET enable_hashjoin = off SET enable_mergejoin = off SET enable_material = off SET enable_memoize = off
SET jit = off SET max_parallel_workers_per_gather = 0 SET plan_cache_mode = force_generic_plan";

/// The SQL of one release, for one configured schema name.
pub struct Schema {
    name: String,
    migrations: Vec<Migration>,
    functions: &'static str,
    function_version: String,
    schema_prefix: String,
    versioned_prefix: String,
}

impl Schema {
    pub fn new(name: &str) -> Self {
        Self::from_sources(name, MIGRATIONS.to_vec(), FUNCTIONS)
    }

    fn from_sources(name: &str, migrations: Vec<Migration>, functions: &'static str) -> Self {
        let hash = SipHasher24::new().hash([functions, ENTRY_POINTS, PLANNER_SETTINGS].concat().as_bytes());
        let function_version = format!("v{:012x}", hash >> 16);
        Self {
            name: name.to_owned(),
            migrations,
            functions,
            schema_prefix: format!("\"{name}\"."),
            versioned_prefix: format!("\"{name}\".{function_version}_"),
            function_version,
        }
    }

    /// Replaces `siding.` and `versioned.` in `template`.
    pub fn qualify_names(&self, template: &str) -> String {
        template.replace("siding.", &self.schema_prefix).replace("versioned.", &self.versioned_prefix)
    }

    fn get_format_version(&self) -> i32 {
        self.migrations.len() as i32
    }

    pub fn render_migration_script(&self) -> String {
        let render_step = |(Migration { min_reader_version, sql }, version): (&Migration, i32)| {
            format!(
                "IF stored_version < {version} THEN
EXECUTE $migration$
{sql}
UPDATE siding.siding_format SET version = {version}{};
$migration$;
END IF;
",
                if version == 1 { String::new() } else { format!(", min_reader_version = {min_reader_version}") }
            )
        };
        let steps: String = self.migrations.iter().zip(1..).map(render_step).collect();
        let template = MIGRATION_SCRIPT
            .replace("@migrations", &steps)
            .replace("@functions", self.functions)
            .replace("@entry_points", ENTRY_POINTS)
            .replace("@planner_settings", PLANNER_SETTINGS)
            .replace("@format_version", &self.get_format_version().to_string())
            .replace("@function_version", &self.function_version);
        self.qualify_names(&template).replace("@schema", &self.name)
    }
}

/// Applies pending migrations and installs this release's functions, unless that has been done. Any number of nodes
/// may call it at once.
pub async fn ensure_migrated(database: &Database) -> Result<()> {
    check_server_settings(database).await.map_err(convert_open_error)?;
    if mark_functions_used(database).await.map_err(convert_open_error)? {
        return Ok(());
    }
    run_migration_script(database).await
}

/// Makes `siding.push` call this release's functions. It calls those that were installed last, which can belong to a
/// release that was rolled back, or to an old process that started late.
pub async fn ensure_entry_points_current(database: &Database) -> Result<()> {
    let sql = "SELECT FROM siding.siding_format WHERE entry_point_version = $1";
    if database.query(sql, &[(&database.schema.function_version, Type::TEXT)]).await?.is_empty() {
        run_migration_script(database).await?;
    }
    Ok(())
}

async fn run_migration_script(database: &Database) -> Result<()> {
    let schema = &database.schema;
    match database.query_verbatim(&schema.render_migration_script(), &[]).await {
        Ok(_) => Ok(()),
        Err(StatementError::PermissionDenied(cause)) => Err(Error::Open(format!(
            "the schema {} needs a migration to format version {} and function version {}, which this role may not \
             apply ({cause}); run `siding migrate` as the schema's owner, or run the output of `siding migrate --print` \
             in psql",
            schema.name,
            schema.get_format_version(),
            schema.function_version,
        ))),
        Err(error) => Err(convert_open_error(error)),
    }
}

/// Drops the function versions that no node has used for a minute, if this role may.
pub async fn drop_unused_functions(database: &Database) -> Result<()> {
    database.query("SELECT versioned.drop_unused_function_versions()", &[]).await?;
    Ok(())
}

/// A retry cannot repair a wrong login or a missing privilege.
fn convert_open_error(error: StatementError) -> Error {
    match error {
        StatementError::LoginFailed(cause) | StatementError::PermissionDenied(cause) => Error::Open(cause),
        error => error.into(),
    }
}

async fn check_server_settings(database: &Database) -> Result<(), StatementError> {
    let sql = "SELECT current_setting('server_version_num')::int4 AS version,
        current_setting('transaction_isolation') AS isolation, current_setting('server_encoding') AS encoding";
    let row = database.query_one(sql, &[]).await?;
    let version: i32 = get_column(&row, "version")?;
    let isolation: &str = get_column(&row, "isolation")?;
    let encoding: &str = get_column(&row, "encoding")?;
    let message = if version < MIN_SERVER_VERSION {
        format!("the server is PostgreSQL {}, but Siding needs 15 or later", version / 10_000)
    } else if matches!(isolation, "repeatable read" | "serializable") {
        format!(
            "`default_transaction_isolation` is `{isolation}`, but Siding's role needs `read committed`; set it with ALTER ROLE"
        )
    } else if !matches!(encoding, "UTF8" | "SQL_ASCII") {
        format!("the database's encoding is {encoding}, but Siding needs UTF8")
    } else {
        return Ok(());
    };
    Err(Error::Open(message).into())
}

/// Returns whether this release can run on the schema as it is. If so, its functions stay for at least a minute.
async fn mark_functions_used(database: &Database) -> Result<bool, StatementError> {
    let row = database.query_one("SELECT to_regclass('siding.function_version') IS NOT NULL AS has_table", &[]).await?;
    if !get_column::<bool>(&row, "has_table")? {
        return Ok(false);
    }
    let sql = "UPDATE siding.function_version SET unused_since = NULL
        WHERE version = $1 AND (SELECT $2 BETWEEN stored.min_reader_version AND stored.version FROM siding.siding_format stored)
        RETURNING version";
    let format_version = database.schema.get_format_version();
    let parameters: [Parameter<'_>; 2] =
        [(&database.schema.function_version, Type::TEXT), (&format_version, Type::INT4)];
    Ok(!database.query(sql, &parameters).await?.is_empty())
}
