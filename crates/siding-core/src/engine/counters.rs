//! Per-queue activity counters of this process.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

use super::{QueueHandle, transition::CounterIncrements};

macro_rules! define_counters {
    ($(#[doc = $help:literal] $name:ident,)*) => {
        /// A queue's counters in this process, since the process started.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
        pub struct Activity {
            $(#[doc = $help] pub $name: u64,)*
        }

        #[derive(Default)]
        pub(super) struct Counters {
            $(pub $name: AtomicU64,)*
        }

        impl Counters {
            fn to_activity(&self) -> Activity {
                Activity { $($name: self.$name.load(Relaxed),)* }
            }
        }
    };
}

define_counters! {
    /// Messages stored.
    pushed,
    /// Pushes refused at a limit.
    refused,
    /// Deliveries.
    delivered,
    /// Messages deleted by a consumer.
    processed,
    /// Deliveries that failed, were rejected or reached lease expiry.
    errors,
    /// Failures that led to a redelivery.
    retries,
    /// Messages dead-lettered.
    dead,
    /// Messages that expired or were dropped from a full queue.
    expired,
    /// Messages delivered for the first time.
    first_deliveries,
    /// The total time from push to first delivery, in microseconds.
    waited_micros,
    /// The current number of workers, subscriptions and waiting reserves.
    consumers,
}

impl Counters {
    /// Sums a batch first, so that it costs at most one atomic operation per counter.
    pub fn add_increments(&self, batch: impl Iterator<Item = CounterIncrements>) {
        let mut sums = Activity::default();
        for increments in batch {
            sums.processed += u64::from(increments.processed);
            sums.errors += u64::from(increments.failed);
            sums.retries += u64::from(increments.retried);
            sums.dead += u64::from(increments.dead);
            sums.expired += u64::from(increments.expired);
        }
        let add_sum = |counter: &AtomicU64, sum| {
            if sum > 0 {
                counter.fetch_add(sum, Relaxed);
            }
        };
        add_sum(&self.processed, sums.processed);
        add_sum(&self.errors, sums.errors);
        add_sum(&self.retries, sums.retries);
        add_sum(&self.dead, sums.dead);
        add_sum(&self.expired, sums.expired);
    }
}

impl QueueHandle {
    /// Returns the queue's counters in this process.
    pub fn get_activity(&self) -> Activity {
        self.core.counters.to_activity()
    }
}
