//! The dedupe keys that one queue has accepted within its dedupe window.

use std::{collections::VecDeque, sync::Arc};

use foldhash::HashMap;

use crate::Timestamp;

/// The estimated memory of one key's entries in both collections, excluding its text.
const ENTRY_OVERHEAD_BYTES: usize = 112;

#[derive(Default)]
pub struct DedupeWindow {
    /// The sequence number and expiry of each key's newest entry.
    entries_by_key: HashMap<Arc<str>, (u64, Timestamp)>,
    entries_by_age: VecDeque<DedupeEntry>,
    pub memory_bytes: u64,
}

#[derive(Clone)]
pub struct DedupeEntry {
    pub key: Arc<str>,
    /// The message that was accepted with `key`.
    pub sequence: u64,
    pub expires_at: Timestamp,
}

impl DedupeEntry {
    fn estimate_memory(&self) -> u64 {
        (self.key.len() + ENTRY_OVERHEAD_BYTES) as u64
    }
}

impl DedupeWindow {
    /// Returns the sequence number of the message that a push with `key` would duplicate.
    pub fn find_original(&self, key: &str, now: Timestamp) -> Option<u64> {
        let (sequence, expires_at) = self.entries_by_key.get(key)?;
        (*expires_at > now).then_some(*sequence)
    }

    pub fn add_entry(&mut self, entry: DedupeEntry) {
        self.memory_bytes += entry.estimate_memory();
        self.entries_by_key.insert(entry.key.clone(), (entry.sequence, entry.expires_at));
        self.entries_by_age.push_back(entry);
    }

    pub fn remove_expired_entries(&mut self, now: Timestamp, max_entries: usize) {
        for _ in 0..max_entries {
            let Some(entry) = self.entries_by_age.pop_front_if(|entry| entry.expires_at <= now) else { break };
            self.memory_bytes -= entry.estimate_memory();
            // The key may have been reused by a newer message since this entry expired.
            if self.entries_by_key.get(&entry.key).is_some_and(|(sequence, _)| *sequence == entry.sequence) {
                self.entries_by_key.remove(&entry.key);
            }
        }
        if self.entries_by_age.is_empty() {
            debug_assert_eq!(self.memory_bytes, 0);
            // Frees the capacity of both collections.
            *self = Self::default();
        }
    }

    pub fn get_next_expiry(&self) -> Timestamp {
        self.entries_by_age.front().map_or(Timestamp::NEVER, |entry| entry.expires_at)
    }
}
