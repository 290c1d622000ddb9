//! The baselines that Siding is compared with: other queues, and the machine's limits.

pub mod honker;
pub mod lease_rows;
pub mod machine;
pub mod noop_server;
pub mod pgmq;
pub mod rustack;

/// The number of messages per call for baselines that require explicit batching.
const BATCH_SIZE: usize = 1000;

/// The number of messages that a baseline's connections pushed and removed.
#[derive(Default)]
struct MessageCounts {
    pushed: u64,
    removed: u64,
}

impl std::iter::Sum for MessageCounts {
    fn sum<I: Iterator<Item = Self>>(all_counts: I) -> Self {
        let mut total = Self::default();
        for counts in all_counts {
            total.pushed += counts.pushed;
            total.removed += counts.removed;
        }
        total
    }
}

impl MessageCounts {
    /// Checks that no message was lost or duplicated, given the number that the queue still contains.
    fn check_remaining_count(&self, remaining: i64) -> anyhow::Result<()> {
        let Self { pushed, removed } = *self;
        anyhow::ensure!(
            pushed == removed + remaining.unsigned_abs(),
            "message counts do not match: pushed={pushed}, removed={removed}, remaining={remaining}"
        );
        Ok(())
    }
}
