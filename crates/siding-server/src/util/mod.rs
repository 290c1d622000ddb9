//! Utilities that do not depend on queues or protocols.

pub mod files;
pub mod json;
pub mod process;
pub mod secrets;
pub mod shutdown;
pub mod units;
pub mod url;
