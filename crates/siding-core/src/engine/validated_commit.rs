//! Commits the valid items of a batch, and merges their results with the errors of the invalid ones.

use super::Engine;
use crate::{
    Error, Result,
    store::{Applied, Batch, Change, Reply},
};

/// A commit in progress, from which the items that failed validation were left out.
pub(super) struct ValidatedCommit {
    reply: Reply<Batch<Result<Applied>>>,
    /// Each error with its item's index, in ascending order.
    validation_errors: Vec<(usize, Error)>,
    item_count: usize,
}

impl ValidatedCommit {
    pub fn start_commit(engine: &Engine, items: impl Iterator<Item = Result<Change>>) -> Self {
        let mut changes = Vec::with_capacity(items.size_hint().0);
        let mut validation_errors = Vec::new();
        for (index, item) in items.enumerate() {
            match item {
                Ok(change) => changes.push(change),
                Err(error) => validation_errors.push((index, error)),
            }
        }
        let item_count = changes.len() + validation_errors.len();
        let reply = if changes.is_empty() {
            Reply::ready(Ok(Batch::new()))
        } else {
            engine.0.store.commit_changes(Batch::from_vec(changes))
        };
        Self { reply, validation_errors, item_count }
    }

    /// Waits for the commit, and returns a result for every item, in order.
    pub async fn into_results(self) -> Result<std::vec::IntoIter<Result<Applied>>> {
        let mut store_results = self.reply.await?.into_vec().into_iter();
        debug_assert_eq!(store_results.len() + self.validation_errors.len(), self.item_count);
        if self.validation_errors.is_empty() {
            return Ok(store_results);
        }
        let mut errors = self.validation_errors.into_iter().peekable();
        let results =
            (0..self.item_count).map(|index| match errors.next_if(|(error_index, _)| *error_index == index) {
                Some((_, error)) => Err(error),
                None => store_results.next().expect("the store returns a result for every change"),
            });
        Ok(results.collect::<Vec<_>>().into_iter())
    }
}
