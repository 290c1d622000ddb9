//! The round-robin property of a queue that is not ordered.
//!
//! The manual does not say which group is served first, or how the groups are interleaved within one reserve. So the
//! model accepts any order in which no group starves and the groups of one reserve get nearly equal shares.

use std::collections::{BTreeMap, BTreeSet};

/// How many reserves may serve one group while another deliverable group of the same priority gets nothing. Strict
/// round-robin needs 1; the second allows a group to be last in one cycle and first in the next.
const MAX_RESERVES_WHILE_WAITING: u32 = 2;
/// How many more messages one reserve may take from one group than from another that still has deliverable messages.
const MAX_SHARE_DIFFERENCE: usize = 2;

/// A participant in the round-robin. Messages without a group participate as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FairGroup {
    pub priority: u8,
    pub group: Option<u8>,
}

#[derive(Default)]
pub struct FairnessChecker {
    /// For each waiting group, how many reserves have served each other group since it began to wait.
    reserves_while_waiting: BTreeMap<FairGroup, BTreeMap<FairGroup, u32>>,
}

impl FairnessChecker {
    /// Restarts the wait of each group that is not in `deliverable_groups`.
    pub fn retain_groups(&mut self, deliverable_groups: &BTreeSet<FairGroup>) {
        self.reserves_while_waiting.retain(|group, _| deliverable_groups.contains(group));
    }

    /// Checks one reserve, given the number of messages that it took from each group and the groups that still have
    /// deliverable messages. Returns whether any two groups competed.
    pub fn check_reserve(&mut self, shares: &BTreeMap<FairGroup, usize>, waiting_groups: &BTreeSet<FairGroup>) -> bool {
        self.reserves_while_waiting.retain(|group, _| !shares.contains_key(group));
        let mut has_competition = false;
        for waiting in waiting_groups {
            let waiting_share = shares.get(waiting).copied().unwrap_or(0);
            for (served, &served_share) in shares {
                if served == waiting || served.priority != waiting.priority {
                    continue;
                }
                has_competition = true;
                assert!(
                    served_share <= waiting_share + MAX_SHARE_DIFFERENCE,
                    "{served:?} got {served_share} messages, but {waiting:?} got {waiting_share} and has more"
                );
                if waiting_share == 0 {
                    let reserve_count =
                        self.reserves_while_waiting.entry(*waiting).or_default().entry(*served).or_default();
                    *reserve_count += 1;
                    assert!(
                        *reserve_count <= MAX_RESERVES_WHILE_WAITING,
                        "{reserve_count} reserves served {served:?} while {waiting:?} got nothing"
                    );
                }
            }
        }
        has_competition
    }
}
