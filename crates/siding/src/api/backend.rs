//! Dispatches calls to an engine in this process or to a remote server.

use futures_util::{FutureExt, future::BoxFuture};
use siding_core::{
    Receipt,
    engine::{Engine, QueueHandle, Reserve},
};

#[cfg(feature = "remote")]
use crate::remote::{Client, RemoteQueue};
use crate::{QueueSettings, Result, StoredMessage, Verdict};

#[derive(Clone)]
pub enum StoreBackend {
    Local(Engine),
    #[cfg(feature = "remote")]
    Remote(Client),
}

impl StoreBackend {
    pub fn as_local(&self) -> Option<&Engine> {
        match self {
            Self::Local(engine) => Some(engine),
            #[cfg(feature = "remote")]
            Self::Remote(_) => None,
        }
    }
}

#[derive(Clone)]
pub enum QueueBackend {
    Local(QueueHandle),
    #[cfg(feature = "remote")]
    Remote(RemoteQueue),
}

/// Evaluates `$call` on the local or the remote queue, which have methods of the same names.
macro_rules! dispatch {
    ($backend:expr, $queue:ident => $call:expr) => {
        match $backend {
            $crate::api::backend::QueueBackend::Local($queue) => $call,
            #[cfg(feature = "remote")]
            $crate::api::backend::QueueBackend::Remote($queue) => $call,
        }
    };
}
pub(super) use dispatch;

/// A receipt, which is signed only when it leaves the process, because signing is slow for the hot path.
#[derive(Clone, Debug)]
pub enum ReceiptHandle {
    Unsigned(Receipt),
    Signed(Box<str>),
}

impl QueueBackend {
    pub fn as_local(&self) -> Option<&QueueHandle> {
        match self {
            Self::Local(queue) => Some(queue),
            #[cfg(feature = "remote")]
            Self::Remote(_) => None,
        }
    }

    pub async fn fetch_settings(&self) -> Result<QueueSettings> {
        dispatch!(self, queue => queue.fetch_settings().await)
    }

    pub async fn reserve_messages(&self, request: Reserve) -> Result<Vec<(ReceiptHandle, StoredMessage)>> {
        Ok(match self {
            Self::Local(queue) => {
                let deliveries = queue.reserve_messages(request).await?.into_deliveries();
                deliveries.map(|(receipt, message)| (ReceiptHandle::Unsigned(receipt), message)).collect()
            }
            #[cfg(feature = "remote")]
            Self::Remote(queue) => {
                let deliveries = queue.reserve_messages(request).await?.into_iter();
                deliveries.map(|(receipt, message)| (ReceiptHandle::Signed(receipt.into()), message)).collect()
            }
        })
    }

    pub fn sign_receipt(&self, receipt_handle: &ReceiptHandle) -> String {
        match (self, receipt_handle) {
            (Self::Local(queue), ReceiptHandle::Unsigned(receipt)) => queue.sign_receipt(receipt),
            (_, ReceiptHandle::Signed(text)) => text.to_string(),
            #[cfg(feature = "remote")]
            (Self::Remote(_), ReceiptHandle::Unsigned(_)) => unreachable!("a server returns only signed receipts"),
        }
    }

    pub fn settle_messages(
        &self,
        verdicts: &[(ReceiptHandle, Verdict)],
    ) -> BoxFuture<'static, Result<Vec<Result<()>>>> {
        match self {
            Self::Local(queue) => {
                let resolve_receipt = |(receipt_handle, verdict): &(ReceiptHandle, Verdict)| match receipt_handle {
                    ReceiptHandle::Unsigned(receipt) => Ok((*receipt, verdict.clone())),
                    ReceiptHandle::Signed(text) => Ok((queue.verify_receipt(text)?, verdict.clone())),
                };
                queue.try_settle_messages(&mut verdicts.iter().map(resolve_receipt)).boxed()
            }
            #[cfg(feature = "remote")]
            Self::Remote(queue) => queue
                .settle_messages(
                    verdicts.iter().map(|(receipt_handle, verdict)| (self.sign_receipt(receipt_handle), verdict)),
                )
                .boxed(),
        }
    }
}
