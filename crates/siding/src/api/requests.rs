//! Request builders, which are executed by awaiting them.

use std::time::Duration;

use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use siding_core::engine::{Reserve, Search};

use super::{Delivery, Queue, backend::dispatch};
use crate::{MessageId, MessageState, Page, Result};

/// A request to reserve messages. If its future is dropped, any reserved messages are released.
#[must_use = "nothing is reserved until this is awaited"]
pub struct ReserveMany<'a> {
    pub(super) queue: &'a Queue,
    pub(super) request: Reserve,
}

impl ReserveMany<'_> {
    /// Waits up to `wait` for the first message. A partial batch is returned without further waiting.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.request.wait_timeout = wait;
        self
    }

    /// Sets the lease duration, overriding the queue's setting.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.request.lease_duration = Some(lease);
        self
    }
}

impl<'a> IntoFuture for ReserveMany<'a> {
    type Output = Result<Vec<Delivery>>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { queue, request } = self;
        let build_delivery = |(receipt_handle, message)| Delivery { queue: queue.clone(), receipt_handle, message };
        let reservation = queue.get_backend().reserve_messages(request);
        reservation.map_ok(move |reserved| reserved.into_iter().map(build_delivery).collect()).boxed()
    }
}

/// A request to reserve one message. If its future is dropped, a reserved message is released.
#[must_use = "nothing is reserved until this is awaited"]
pub struct ReserveOne<'a>(pub(super) ReserveMany<'a>);

impl ReserveOne<'_> {
    /// Waits up to `wait` for a message.
    pub fn wait(self, wait: Duration) -> Self {
        Self(self.0.wait(wait))
    }

    /// Sets the lease duration, overriding the queue's setting.
    pub fn lease(self, lease: Duration) -> Self {
        Self(self.0.lease(lease))
    }
}

impl<'a> IntoFuture for ReserveOne<'a> {
    type Output = Result<Option<Delivery>>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        self.0.into_future().map_ok(|mut deliveries| deliveries.pop()).boxed()
    }
}

/// A request for a page of messages, in push order.
#[must_use = "nothing is read until this is awaited"]
pub struct BrowseRequest<'a> {
    queue: &'a Queue,
    lists_dead_letters: bool,
    search: Search,
}

impl<'a> BrowseRequest<'a> {
    pub(super) fn new(queue: &'a Queue, lists_dead_letters: bool) -> Self {
        Self { queue, lists_dead_letters, search: Search::default() }
    }

    /// Only messages in this state.
    pub fn state(mut self, state: MessageState) -> Self {
        self.search.state = Some(state);
        self
    }

    /// Starts after the previous page's [`next`](Page::next).
    pub fn after(mut self, next: impl Into<Option<MessageId>>) -> Self {
        self.search.after = next.into();
        self
    }

    /// Sets the maximum number of messages in the page: 100 by default.
    pub fn limit(mut self, limit: usize) -> Self {
        self.search.limit = limit;
        self
    }

    /// Only messages whose body, group or headers contain `text`.
    pub fn containing(mut self, text: impl Into<String>) -> Self {
        self.search.filter.text = Some(text.into());
        self
    }
}

impl<'a> IntoFuture for BrowseRequest<'a> {
    type Output = Result<Page>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        if self.lists_dead_letters {
            dispatch!(self.queue.get_backend(), queue => queue.browse_dead_letters(self.search).boxed())
        } else {
            dispatch!(self.queue.get_backend(), queue => queue.browse_messages(self.search).boxed())
        }
    }
}
