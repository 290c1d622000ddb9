//! Exclusive ownership of the database file, and the connection to it.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use rusqlite::{Connection, OpenFlags, config::DbConfig};

use super::{
    error::{SqliteError, SqliteResult},
    migrations,
};

/// Earlier versions can corrupt a WAL.
const MIN_SQLITE_VERSION: i32 = 3_051_003;
/// Overwriting a WAL syncs faster than extending it, so it is only truncated to this size, after an unusual burst.
const WAL_SIZE_LIMIT_BYTES: u32 = 48 << 20;
const PAGE_CACHE_KIB: i32 = 8192;

/// The layout of SQLite's file header.
const HEADER_BYTES: u64 = 100;
const HEADER_MAGIC: &[u8] = b"SQLite format 3\0";
const USER_VERSION_OFFSET: usize = 60;
const APPLICATION_ID_OFFSET: usize = 68;

/// A database file whose `.lock` file this process has locked.
pub struct DatabaseFile {
    pub path: PathBuf,
    _lock_file: File,
}

pub fn append_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Returns options for a file that only its owner can access, since the store holds messages and credentials. SQLite
/// gives the WAL the mode of the database file.
pub fn get_private_file_options() -> fs::OpenOptions {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.read(true).write(true);
    options
}

pub fn read_pragma(connection: &Connection, name: &str) -> rusqlite::Result<u32> {
    connection.pragma_query_value(None, name, |row| row.get(0))
}

/// Opens a connection to an existing database file.
pub fn open_connection(path: &Path) -> rusqlite::Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags(path, flags)?;
    // Closing must not write to a file that has not been validated yet.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    connection.execute_batch("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA temp_store = MEMORY;")?;
    Ok(connection)
}

impl DatabaseFile {
    /// Creates the file if it is missing, locks it and checks its header.
    pub fn acquire_lock(path: &Path) -> SqliteResult<Self> {
        if let Some(directory) = path.parent() {
            fs::create_dir_all(directory)?;
        }
        // Not `create`: closing any descriptor of a database releases all of this process's POSIX locks on it.
        if let Err(error) = get_private_file_options().create_new(true).open(path)
            && error.kind() != io::ErrorKind::AlreadyExists
        {
            return Err(error.into());
        }
        let path = fs::canonicalize(path)?;
        if !path.is_file() {
            return Err(SqliteError::Other("it is not a regular file".into()));
        }
        let lock_file = open_lock_file(&append_suffix(&path, ".lock"))?;
        check_header(&path)?;
        Ok(Self { path, _lock_file: lock_file })
    }

    /// Opens the writer's connection, and creates the schema in an empty file.
    pub fn open_writer_connection(&self) -> SqliteResult<Connection> {
        if rusqlite::version_number() < MIN_SQLITE_VERSION {
            let version = rusqlite::version();
            return Err(SqliteError::Other(format!("SQLite {version} is linked; 3.51.3 or later is required")));
        }
        let connection = open_connection(&self.path)?;
        if read_pragma(&connection, "schema_version")? == 0 {
            migrations::create_schema(&connection)?;
        }
        // The header in the file was accepted, but the WAL may hold a newer one.
        migrations::check_format(
            read_pragma(&connection, "application_id")?,
            read_pragma(&connection, "user_version")?,
        )?;
        let journal_mode: String = connection.pragma_update_and_check(None, "journal_mode", "WAL", |row| row.get(0))?;
        if journal_mode != "wal" {
            return Err(SqliteError::Other("its file system does not support a write-ahead log".into()));
        }
        // SQLite still syncs around checkpoints, and the `Syncer` syncs after commits.
        connection.pragma_update(None, "synchronous", "NORMAL")?;
        connection.pragma_update(None, "journal_size_limit", WAL_SIZE_LIMIT_BYTES)?;
        // A negative cache size is in KiB.
        connection.pragma_update(None, "cache_size", -PAGE_CACHE_KIB)?;
        connection.set_prepared_statement_cache_capacity(32);
        Ok(connection)
    }

    /// Opens the WAL, which exists once a connection has read the database. SQLite holds no POSIX lock on it.
    pub fn open_wal(&self) -> io::Result<File> {
        get_private_file_options().open(append_suffix(&self.path, "-wal"))
    }
}

/// Locks the file at `lock_path` and records this process in it as the owner.
fn open_lock_file(lock_path: &Path) -> SqliteResult<File> {
    let mut lock_file = get_private_file_options().create(true).truncate(false).open(lock_path)?;
    match lock_file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::Error(error)) => return Err(error.into()),
        Err(TryLockError::WouldBlock) => {
            let owner = fs::read_to_string(lock_path).ok().filter(|owner| !owner.is_empty());
            return Err(SqliteError::Other(format!(
                "it is in use by {}. One process owns a SQLite store, so that process must stop before another can \
                 open or migrate the file. To share queues, use a server or Postgres",
                owner.as_deref().unwrap_or("another process")
            )));
        }
    }
    let executable = std::env::current_exe().unwrap_or_default();
    let owner = format!("process {} ({})", std::process::id(), executable.display());
    // The owner is used only in the error above, and a full disk must not prevent startup.
    if let Err(error) = lock_file.set_len(0).and_then(|()| lock_file.write_all(owner.as_bytes())) {
        tracing::debug!(path = %lock_path.display(), %error, "cannot record the owner in the lock file");
    }
    Ok(lock_file)
}

/// Checks the header without SQLite, because SQLite can write to a file when it opens it.
fn check_header(path: &Path) -> SqliteResult<()> {
    let mut header = Vec::new();
    File::open(path)?.take(HEADER_BYTES).read_to_end(&mut header)?;
    if header.is_empty() {
        if fs::metadata(append_suffix(path, "-wal")).is_ok_and(|wal| wal.len() > 0) {
            return Err(SqliteError::Other("it is empty, but its write-ahead log is not".into()));
        }
        return Ok(());
    }
    if !header.starts_with(HEADER_MAGIC) {
        return Err(SqliteError::Other("it is not a SQLite database".into()));
    }
    let read_field = |offset: usize| {
        let bytes = header.get(offset..).and_then(<[u8]>::first_chunk);
        bytes.map_or(0, |bytes| u32::from_be_bytes(*bytes))
    };
    migrations::check_format(read_field(APPLICATION_ID_OFFSET), read_field(USER_VERSION_OFFSET))
}
