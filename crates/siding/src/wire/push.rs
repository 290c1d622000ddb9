//! The push request and its response.

use super::{NewMessage, Problem};
use crate::{MessageId, Pushed, Result, Timestamp};

wire_struct! {
    /// Messages to push in one commit.
    #[serde(deny_unknown_fields)]
    PushRequest {
        /// The messages.
        messages: Vec<NewMessage>,
    }
}

wire_struct! {
    /// The result for one pushed message: an id or an error.
    PushResult {
        /// The message's id; for a duplicate, the first message's.
        id?: Option<MessageId>,
        /// Whether the key matched an earlier message, in which case nothing was stored.
        duplicate?: bool,
        /// The error, if the message was refused.
        problem?: Option<Problem>,
    }
}

wire_struct! {
    /// The response to a push.
    PushResponse {
        /// The store's time at the push.
        at: Timestamp,
        /// One for each message, in order.
        results: Vec<PushResult>,
    }
}

impl PushResponse {
    /// Builds the response for `results`. `now` is its time if no message was accepted.
    pub fn new(results: Vec<Result<Pushed>>, now: Timestamp) -> Self {
        let at = results.iter().flatten().next().map_or(now, |pushed| pushed.at);
        let encode_result = |result: Result<Pushed>| match result {
            Ok(Pushed { id, duplicate, .. }) => PushResult { id: Some(id), duplicate, problem: None },
            Err(error) => PushResult { problem: Some(error.into()), ..PushResult::default() },
        };
        Self { at, results: results.into_iter().map(encode_result).collect() }
    }

    /// Returns the result for each message.
    pub fn into_results(self) -> Vec<Result<Pushed>> {
        let decode_result = |result: PushResult| match result.id {
            Some(id) => Ok(Pushed::new(id, self.at, result.duplicate)),
            None => Err(result.problem.unwrap_or_default().into()),
        };
        self.results.into_iter().map(decode_result).collect()
    }
}
