use super::body_reader::BodyFetch;
use crate::{
    Result, StoredMessage,
    store::{Applied, Batch, CatalogChanges, Claimed, QueueCounts, ReplySender},
};

/// A call that waits for the next commit, with the response that it receives if the commit succeeds.
pub enum PendingCall {
    Commit(ReplySender<Batch<Result<Applied>>>, Batch<Result<Applied>>),
    Claim(ReplySender<Claimed>, Claimed, BodyFetch),
    Browse(ReplySender<Vec<StoredMessage>>, BodyFetch),
    Counts(ReplySender<Vec<QueueCounts>>, Vec<QueueCounts>),
    Catalog(ReplySender<CatalogChanges>, CatalogChanges),
    EditCatalog(ReplySender<Vec<Result<Applied>>>, Vec<Result<Applied>>),
}

impl PendingCall {
    pub fn get_body_fetch(&mut self) -> Option<&mut BodyFetch> {
        match self {
            Self::Claim(_, _, fetch) | Self::Browse(_, fetch) => Some(fetch),
            _ => None,
        }
    }

    pub fn send_response(self, commit_result: Result<()>) {
        match self {
            Self::Commit(replier, results) => replier.send(commit_result.map(|()| results)),
            Self::Claim(replier, claimed, fetch) => {
                replier.send(commit_result.map(|()| Claimed { messages: fetch.messages, ..claimed }));
            }
            Self::Browse(replier, fetch) => replier.send(commit_result.map(|()| fetch.messages)),
            Self::Counts(replier, counts) => replier.send(commit_result.map(|()| counts)),
            Self::Catalog(replier, changes) => replier.send(commit_result.map(|()| changes)),
            Self::EditCatalog(replier, results) => replier.send(commit_result.map(|()| results)),
        }
    }
}
