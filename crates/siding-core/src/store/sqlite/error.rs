use std::io;

use rusqlite::ErrorCode;

use crate::Error;

pub type SqliteResult<T> = Result<T, SqliteError>;

#[derive(Debug, thiserror::Error)]
pub enum SqliteError {
    #[error(transparent)]
    Database(#[from] rusqlite::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("row {row_id} of table \"{table}\" is missing or invalid")]
    DamagedRow { table: &'static str, row_id: i64 },
    #[error("{0}")]
    Other(String),
}

impl SqliteError {
    pub fn is_corruption(&self) -> bool {
        match self {
            Self::Database(error) => {
                matches!(error.sqlite_error_code(), Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
            }
            Self::DamagedRow { .. } => true,
            Self::Io(_) | Self::Other(_) => false,
        }
    }

    pub fn is_disk_full(&self) -> bool {
        matches!(self, Self::Database(error) if error.sqlite_error_code() == Some(ErrorCode::DiskFull))
    }

    /// Returns the text for users, with the remedy if there is one.
    pub fn to_message(&self) -> String {
        if self.is_corruption() {
            format!("the file is damaged ({self}); restore it from a backup")
        } else {
            self.to_string()
        }
    }
}

impl From<&SqliteError> for Error {
    fn from(error: &SqliteError) -> Self {
        Self::Unavailable(error.to_message())
    }
}
