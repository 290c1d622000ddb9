//! Memory limits and accounting.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::slot::{Slot, SlotExtension};
use crate::{Content, store::StoreOptions};

/// Estimated allocator and bookkeeping overheads.
const BODY_OVERHEAD_BYTES: u64 = 80;
const METADATA_OVERHEAD_BYTES: u64 = 512;
const KEY_OVERHEAD_BYTES: usize = 64;

#[derive(Clone, Copy)]
pub struct MemoryLimits {
    /// Pushes are refused above this.
    pub max_memory_bytes: u64,
    /// Bodies above this total are evicted to disk. `None` if the store has no disk.
    pub body_cache_bytes: Option<u64>,
}

impl MemoryLimits {
    pub fn for_memory_store(options: &StoreOptions) -> Self {
        let max_memory_bytes = options.max_memory_bytes.unwrap_or_else(get_default_memory_limit);
        Self { max_memory_bytes, body_cache_bytes: None }
    }

    pub fn for_persistent_store(options: &StoreOptions) -> Self {
        let max_memory_bytes = options.max_memory_bytes.unwrap_or_else(get_default_memory_limit);
        Self { max_memory_bytes, body_cache_bytes: Some(options.cache_bytes.min(max_memory_bytes / 4)) }
    }

    pub fn is_persistent(&self) -> bool {
        self.body_cache_bytes.is_some()
    }
}

/// Returns half of the container's memory, or of the machine's.
fn get_default_memory_limit() -> u64 {
    let mut system = sysinfo::System::new();
    system.refresh_memory_specifics(sysinfo::MemoryRefreshKind::nothing().with_ram());
    let total_bytes = system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory);
    // `sysinfo` returns 0 on unsupported systems.
    if total_bytes == 0 { u64::MAX } else { total_bytes / 2 }
}

/// The space that a set of messages uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The message sizes that count towards `max_bytes`.
    pub message_bytes: u64,
    /// The memory of the bodies that have not been evicted.
    pub body_bytes: u64,
    /// The part of `body_bytes` that is not persisted, and so cannot be evicted.
    pub transient_body_bytes: u64,
    /// The memory of slots and keys.
    pub index_bytes: u64,
}

impl Usage {
    pub fn from_slot(slot: &Slot) -> Self {
        let body_bytes = slot.content.as_deref().map_or(0, |content| estimate_body_memory(slot, content));
        // A slot's usage must not change when it is leased, so only an extension created by the push is counted.
        let SlotExtension { group, unique_key, expires_at, .. } = slot.get_extension();
        let key_bytes: usize =
            [group, unique_key].into_iter().flatten().map(|key| key.len() + KEY_OVERHEAD_BYTES).sum();
        let has_extension = key_bytes > 0 || expires_at.is_some();
        let extension_bytes = if has_extension { key_bytes + size_of::<SlotExtension>() } else { 0 };
        Self {
            message_bytes: slot.size_bytes.into(),
            body_bytes,
            transient_body_bytes: if slot.is_durable { 0 } else { body_bytes },
            index_bytes: (size_of::<Slot>() + extension_bytes) as u64,
        }
    }

    pub fn get_memory_bytes(self) -> u64 {
        self.body_bytes + self.index_bytes
    }

    fn to_array(self) -> [u64; 4] {
        [self.message_bytes, self.body_bytes, self.transient_body_bytes, self.index_bytes]
    }
}

fn estimate_body_memory(slot: &Slot, content: &Content) -> u64 {
    let metadata_bytes = if content.meta.is_some() { METADATA_OVERHEAD_BYTES } else { 0 };
    u64::from(slot.size_bytes) + BODY_OVERHEAD_BYTES + metadata_bytes
}

/// A running total that several queues share. It changes only under the store's lock, so a load followed by a store
/// is not a race; the atomics only make it `Sync`.
#[derive(Default)]
pub struct UsageCounter([AtomicU64; 4]);

impl UsageCounter {
    pub fn get_usage(&self) -> Usage {
        let [message_bytes, body_bytes, transient_body_bytes, index_bytes] =
            self.0.each_ref().map(|counter| counter.load(Relaxed));
        Usage { message_bytes, body_bytes, transient_body_bytes, index_bytes }
    }

    /// Subtracts `old_usage` and adds `new_usage`.
    pub fn replace_usage(&self, old_usage: Usage, new_usage: Usage) {
        for ((counter, old_bytes), new_bytes) in self.0.iter().zip(old_usage.to_array()).zip(new_usage.to_array()) {
            counter.store(counter.load(Relaxed) + new_bytes - old_bytes, Relaxed);
        }
    }
}
