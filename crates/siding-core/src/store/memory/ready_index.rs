//! The order in which claims take ready messages.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use foldhash::HashMap;

use super::sequence_set::SequenceSet;

/// The claimable messages, ordered by priority, then round-robin over message groups, then FIFO. All ungrouped
/// messages of a priority level count as one group.
#[derive(Default)]
pub struct ReadyIndex {
    levels_by_priority: BTreeMap<u8, PriorityLevel>,
    /// The groups at their in-flight limit, with the priority levels whose rotation they were removed from.
    throttled_groups: HashMap<Arc<str>, Vec<u8>>,
}

#[derive(Default)]
struct PriorityLevel {
    ungrouped_messages: SequenceSet,
    /// An empty set stays until its group reaches the front of `rotation`, so that no group is in `rotation` twice.
    messages_by_group: HashMap<Arc<str>, SequenceSet>,
    rotation: VecDeque<Arc<str>>,
    /// The number of groups to visit before the next ungrouped message.
    groups_before_ungrouped: usize,
}

impl ReadyIndex {
    pub fn insert(&mut self, sequence: u64, priority: u8, group: Option<&Arc<str>>) {
        let level = self.levels_by_priority.entry(priority).or_default();
        let messages = match group {
            None => &mut level.ungrouped_messages,
            Some(group) => level.messages_by_group.entry(group.clone()).or_insert_with(|| {
                level.rotation.push_back(group.clone());
                SequenceSet::default()
            }),
        };
        messages.insert(sequence);
    }

    pub fn remove(&mut self, sequence: u64, priority: u8, group: Option<&Arc<str>>) {
        let Some(level) = self.levels_by_priority.get_mut(&priority) else { return };
        let messages = match group {
            None => Some(&mut level.ungrouped_messages),
            Some(group) => level.messages_by_group.get_mut(group),
        };
        if let Some(messages) = messages {
            messages.remove(sequence);
        }
    }

    /// Returns the next message and advances the rotation. The caller must then remove that message.
    ///
    /// Empty and throttled groups leave the rotation when they are visited, so the amortized cost is constant.
    pub fn select_next(&mut self, is_group_at_limit: impl Fn(&str) -> bool) -> Option<u64> {
        for (priority, level) in self.levels_by_priority.iter_mut().rev() {
            loop {
                if level.groups_before_ungrouped == 0 || level.rotation.is_empty() {
                    level.groups_before_ungrouped = level.rotation.len();
                    if let Some(sequence) = level.ungrouped_messages.first() {
                        return Some(sequence);
                    }
                }
                let Some(group) = level.rotation.pop_front() else { break };
                level.groups_before_ungrouped -= 1;
                let Some(sequence) = level.messages_by_group[&group].first() else {
                    level.messages_by_group.remove(&group);
                    continue;
                };
                if is_group_at_limit(&group) {
                    self.throttled_groups.entry(group).or_default().push(*priority);
                    continue;
                }
                level.rotation.push_back(group);
                return Some(sequence);
            }
        }
        None
    }

    /// Returns false only if [`Self::select_next`] would return `None`.
    pub fn may_have_next(&self) -> bool {
        self.levels_by_priority.values().any(|level| !level.ungrouped_messages.is_empty() || !level.rotation.is_empty())
    }

    pub fn unthrottle_group(&mut self, group: &Arc<str>) {
        for priority in self.throttled_groups.remove(group).unwrap_or_default() {
            self.levels_by_priority.entry(priority).or_default().rotation.push_back(group.clone());
        }
    }

    pub fn unthrottle_all_groups(&mut self) {
        let groups: Vec<_> = self.throttled_groups.keys().cloned().collect();
        for group in groups {
            self.unthrottle_group(&group);
        }
    }
}
