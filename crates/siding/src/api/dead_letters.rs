use super::{BrowseRequest, Queue, backend::dispatch};
use crate::{Error, Filter, MessageId, Result, Selection, StoredMessage};

/// A queue's dead letters. Each has its body and headers, and a [`death`](crate::Content::death) record with the
/// reason, last error, delivery count and times.
///
/// They are stored in an ordinary queue, `<name>.dead` by default, where each has a new id.
#[derive(Clone, Copy, Debug)]
pub struct DeadLetters<'a>(pub(super) &'a Queue);

impl<'a> DeadLetters<'a> {
    /// Reads a page of dead letters. Add a filter, then await the request.
    pub fn list(self) -> BrowseRequest<'a> {
        BrowseRequest::new(self.0, true)
    }

    /// Reads the dead letter `id`.
    pub async fn get(self, id: MessageId) -> Result<Option<StoredMessage>> {
        let previous_id = MessageId { sequence: id.sequence.saturating_sub(1), ..id };
        let mut page = self.list().after(previous_id).limit(1).await?;
        Ok(page.messages.pop().filter(|letter| letter.id == id))
    }

    /// Moves the dead letter `id` back to its queue, with its counters reset.
    pub async fn replay(self, id: MessageId) -> Result<()> {
        require_match(self.replay_selected(Selection::Ids(vec![id])).await?, self.0, id)
    }

    /// Replays all dead letters, and returns their number.
    pub async fn replay_all(self) -> Result<u64> {
        self.replay_selected(Selection::Matching(Filter::default())).await
    }

    /// Replays the dead letters in `selection`, and returns their number.
    pub async fn replay_selected(self, selection: Selection) -> Result<u64> {
        dispatch!(self.0.get_backend(), queue => queue.replay_dead_letters(selection).await)
    }

    /// Permanently deletes the dead letter `id`.
    pub async fn discard(self, id: MessageId) -> Result<()> {
        require_match(self.discard_selected(Selection::Ids(vec![id])).await?, self.0, id)
    }

    /// Permanently deletes all dead letters, and returns their number.
    pub async fn discard_all(self) -> Result<u64> {
        self.discard_selected(Selection::Matching(Filter::default())).await
    }

    /// Permanently deletes the dead letters in `selection`, and returns their number.
    pub async fn discard_selected(self, selection: Selection) -> Result<u64> {
        dispatch!(self.0.get_backend(), queue => queue.discard_dead_letters(selection).await)
    }
}

fn require_match(count: u64, queue: &Queue, id: MessageId) -> Result<()> {
    if count == 0 { Err(Error::from_missing_dead_letter(id, queue.get_name())) } else { Ok(()) }
}
