//! The retry policy for operations that fail while a store or server is unavailable.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

const MAX_DELAY: Duration = Duration::from_millis(250);
const MAX_BACKGROUND_DELAY: Duration = Duration::from_secs(1);

/// The delay stays short, because a lease remains in force until its settlement succeeds. Jitter adds up to 100%, so
/// that nodes do not retry in lockstep.
const RETRY_POLICY: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(50))
    .with_max_delay(MAX_DELAY)
    .with_jitter()
    .without_max_times();

/// The delays of one retry loop. It is initialised at the first failure, so a successful call pays nothing for it.
#[derive(Debug, Default)]
pub struct RetryBackoff(Option<ExponentialBackoff>);

impl RetryBackoff {
    /// Delays of 250 ms to 1 s, for a background task that logs each failure.
    pub fn for_background_task() -> Self {
        Self(Some(RETRY_POLICY.with_min_delay(MAX_DELAY).with_max_delay(MAX_BACKGROUND_DELAY).build()))
    }

    /// Returns the delay before the next attempt.
    pub fn get_next_delay(&mut self) -> Duration {
        self.0.get_or_insert_with(|| RETRY_POLICY.build()).next().unwrap_or(MAX_DELAY)
    }

    /// Sleeps for the delay before the next attempt.
    pub async fn wait_before_retry(&mut self) {
        tokio::time::sleep(self.get_next_delay()).await;
    }
}
