//! The sliding window behind a queue's [`Rate`].

use std::collections::VecDeque;

use crate::{Rate, Timestamp};

#[derive(Default)]
pub struct RateLimiter {
    /// The deliveries in the current window, oldest first.
    entries: VecDeque<RateWindowEntry>,
    /// The sum of the entries' `delivery_count`.
    delivery_count: usize,
}

/// Deliveries that count towards the rate until `expires_at`.
#[derive(Clone, Copy)]
pub struct RateWindowEntry {
    pub expires_at: Timestamp,
    pub delivery_count: usize,
}

impl RateLimiter {
    pub fn remove_expired_entries(&mut self, now: Timestamp) {
        while let Some(entry) = self.entries.pop_front_if(|entry| entry.expires_at <= now) {
            self.delivery_count -= entry.delivery_count;
        }
    }

    /// Returns how many deliveries `rate` permits at `now`.
    pub fn get_available_deliveries(&mut self, rate: Rate, now: Timestamp) -> usize {
        self.remove_expired_entries(now);
        (rate.deliveries as usize).saturating_sub(self.delivery_count)
    }

    pub fn add_entry(&mut self, entry: RateWindowEntry) {
        self.delivery_count += entry.delivery_count;
        self.entries.push_back(entry);
    }

    /// Returns when the oldest entry expires if `rate` is exhausted, and otherwise [`Timestamp::NEVER`].
    pub fn get_next_available_at(&self, rate: Rate) -> Timestamp {
        match self.entries.front() {
            Some(entry) if self.delivery_count >= rate.deliveries as usize => entry.expires_at,
            _ => Timestamp::NEVER,
        }
    }
}
