//! Keeps sequence numbers, and so message ids, unique across restarts and restores.
//!
//! The file stores a limit above every number issued, which protects a restart even if the clock was set back. A
//! restored copy has a stale limit, so each open also starts at a minimum derived from the wall clock. That minimum
//! rises faster than a queue can issue numbers, so it is above everything that the original has issued.

use std::time::{Duration, SystemTime};

use rusqlite::Connection;

use super::error::SqliteResult;
use crate::{Timestamp, store::memory::page_mask::PAGE_LEN};

/// About a billion per second.
const SEQUENCES_PER_MICROSECOND: u64 = 1024;
/// The clock reaches this in the year 2112. It leaves room below `i64::MAX` even if the clock is wrong.
const MAX_CLOCK_SEQUENCE: u64 = 1 << 62;
/// How far the stored limit is set above the highest number issued. It is raised when half remains. The clock covers
/// this distance in 66 ms.
const RESERVATION_SIZE: u64 = 1 << 26;
/// The range of the random offset that separates restored copies when the clock cannot.
const RANDOM_OFFSET_RANGE: u64 = 1 << 36;

pub fn read_sequence_limit(connection: &Connection) -> SqliteResult<u64> {
    let limit: i64 = connection.query_row("SELECT ceiling FROM sequence", [], |row| row.get(0))?;
    Ok(limit.cast_unsigned())
}

pub fn write_sequence_limit(connection: &Connection, limit: u64) -> SqliteResult<()> {
    connection.execute("UPDATE sequence SET ceiling = ?", [limit.cast_signed()])?;
    Ok(())
}

/// Returns a higher limit if `next_sequence` is close to `current_limit`.
pub fn compute_raised_limit(current_limit: u64, next_sequence: u64) -> Option<u64> {
    let is_close = next_sequence + RESERVATION_SIZE / 2 > current_limit;
    is_close.then(|| next_sequence.next_multiple_of(PAGE_LEN) + RESERVATION_SIZE)
}

/// Returns the first sequence number to issue after opening a file with `stored_limit`. It starts a new page.
pub fn choose_first_sequence(stored_limit: u64) -> u64 {
    // A file that was last opened moments ago has a limit slightly ahead of the clock. Two copies of it must not both
    // start at that limit, so wait for the clock to pass it.
    let clock_deficit = stored_limit.saturating_sub(get_clock_sequence());
    if (1..=RESERVATION_SIZE).contains(&clock_deficit) {
        std::thread::sleep(Duration::from_micros(clock_deficit.div_ceil(SEQUENCES_PER_MICROSECOND)));
    }
    let clock_sequence = get_clock_sequence();
    if clock_sequence >= stored_limit {
        return clock_sequence;
    }
    // The clock was set back, or is behind that of the machine that wrote the file.
    (stored_limit + crate::generate_random_u64() % RANDOM_OFFSET_RANGE).next_multiple_of(PAGE_LEN)
}

/// Uses the system time and not the store's `Clock`, because a manual clock does not advance between opens.
fn get_clock_sequence() -> u64 {
    const _: () = assert!(SEQUENCES_PER_MICROSECOND.is_multiple_of(PAGE_LEN));
    let microseconds = Timestamp::from(SystemTime::now()).as_micros().cast_unsigned();
    microseconds.saturating_mul(SEQUENCES_PER_MICROSECOND).min(MAX_CLOCK_SEQUENCE)
}
