//! Delivering messages over HTTP: long polling, and releasing the messages of a response that is never sent.

use std::{
    convert::Infallible,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use hyper::body::{Frame, SizeHint};
use siding_core::engine::{QueueHandle, Reserve, Reserved};

use super::HttpContext;

/// The maximum duration of a long poll.
const MAX_WAIT_TIMEOUT: Duration = Duration::from_secs(60);

/// Reserves messages from `queue`. Returns no messages if the server starts to shut down during the wait.
pub async fn reserve_messages(
    context: &HttpContext,
    queue: &QueueHandle,
    mut request: Reserve,
) -> siding::Result<Reserved> {
    request.wait_timeout = request.wait_timeout.min(MAX_WAIT_TIMEOUT);
    tokio::select! {
        biased;
        reserved = queue.reserve_messages(request) => reserved,
        () = context.shutdown.token.cancelled() => Ok(Reserved::default()),
    }
}

/// Builds a response body from `content`. If the connection closes before the body is polled, the messages in
/// `reserved` are released, and their delivery is not counted.
pub fn build_delivery_body(content: Vec<u8>, queue: QueueHandle, reserved: Reserved) -> Body {
    Body::new(DeliveryBody { pending: Some(PendingDelivery { content: content.into(), queue, reserved }) })
}

struct DeliveryBody {
    /// `None` once the connection has taken the content.
    pending: Option<PendingDelivery>,
}

struct PendingDelivery {
    content: Bytes,
    queue: QueueHandle,
    reserved: Reserved,
}

impl HttpBody for DeliveryBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.pending.take().map(|pending| Ok(Frame::data(pending.content))))
    }

    fn is_end_stream(&self) -> bool {
        self.pending.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.pending.as_ref().map_or(0, |pending| pending.content.len() as u64))
    }
}

impl Drop for DeliveryBody {
    fn drop(&mut self) {
        if let Some(pending) = self.pending.take() {
            pending.queue.release_undelivered(pending.reserved.iter_receipts());
        }
    }
}
