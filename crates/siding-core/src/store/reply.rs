use std::{
    pin::Pin,
    task::{Context, Poll},
};

use tokio::sync::oneshot;

use crate::{Error, Result};

/// The future result of a store operation that has already started.
#[derive(Debug)]
#[must_use = "the operation continues, but its error would be lost"]
pub struct Reply<T>(ReplyState<T>);

#[derive(Debug)]
enum ReplyState<T> {
    Ready(Option<Result<T>>),
    Waiting(oneshot::Receiver<Result<T>>),
}

/// Completes a [`Reply`]. Dropping it completes the reply with [`Error::Closed`].
#[derive(Debug)]
pub struct ReplySender<T>(oneshot::Sender<Result<T>>);

impl<T> Reply<T> {
    /// Creates a completed reply.
    pub fn ready(result: Result<T>) -> Self {
        Self(ReplyState::Ready(Some(result)))
    }

    /// Creates a reply and the sender that completes it.
    pub fn pending() -> (ReplySender<T>, Self) {
        let (sender, receiver) = oneshot::channel();
        (ReplySender(sender), Self(ReplyState::Waiting(receiver)))
    }
}

impl<T> ReplySender<T> {
    /// Completes the reply with `result`.
    pub fn send(self, result: Result<T>) {
        // Sending fails only if the caller has dropped the reply, which it is allowed to do.
        drop(self.0.send(result));
    }
}

impl<T> Unpin for Reply<T> {}

impl<T> Future for Reply<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        match &mut self.get_mut().0 {
            ReplyState::Ready(result) => Poll::Ready(result.take().expect("a reply is not polled after completion")),
            ReplyState::Waiting(receiver) => {
                Pin::new(receiver).poll(context).map(|sent| sent.unwrap_or(Err(Error::Closed)))
            }
        }
    }
}
