//! The file's format versions.
//!
//! Migration N turns format N - 1 into format N, and `PRAGMA user_version` holds the format of a file. Migrations are
//! additive, and a released one never changes. To change the format, add a file to [`MIGRATIONS`].

use rusqlite::Connection;

use super::{
    error::{SqliteError, SqliteResult},
    file::read_pragma,
};

const MIGRATIONS: [&str; 2] = [include_str!("0001_initial.sql"), include_str!("0002_rate_window.sql")];

pub const FORMAT_VERSION: u32 = MIGRATIONS.len() as u32;

/// "SIDG", in the header field that identifies the program that owns a SQLite file.
const APPLICATION_ID: u32 = 0x5349_4447;

pub fn check_format(application_id: u32, format_version: u32) -> SqliteResult<()> {
    if application_id != APPLICATION_ID {
        return Err(SqliteError::Other("it is another program's database; Siding needs a file of its own".into()));
    }
    if !(1..=FORMAT_VERSION).contains(&format_version) {
        return Err(SqliteError::Other(format!(
            "it has format version {format_version}, and this Siding reads versions 1 up to {FORMAT_VERSION}; \
             upgrade Siding"
        )));
    }
    Ok(())
}

/// Initializes an empty database. It uses one transaction, because a file that was interrupted with a header but no
/// application id would be refused as another program's.
pub fn create_schema(connection: &Connection) -> SqliteResult<()> {
    connection.execute_batch("PRAGMA page_size = 8192; BEGIN; PRAGMA auto_vacuum = INCREMENTAL;")?;
    connection.pragma_update(None, "application_id", APPLICATION_ID)?;
    apply_migrations(connection)?;
    Ok(connection.execute_batch("COMMIT")?)
}

/// Applies the missing migrations in the caller's transaction, and returns the previous format version. The version
/// is part of that transaction, so an interrupted migration leaves no trace and runs again at the next open.
pub fn apply_migrations(connection: &Connection) -> SqliteResult<u32> {
    debug_assert!(!connection.is_autocommit());
    let previous_version = read_pragma(connection, "user_version")?;
    for (version, sql) in (1u32..).zip(MIGRATIONS).skip(previous_version as usize) {
        connection.execute_batch(sql)?;
        connection.pragma_update(None, "user_version", version)?;
    }
    Ok(previous_version)
}
