//! Consuming.
//!
//! [`subscription`] starts and cancels a channel's consumers. The [`dispatch`] task of a queue reserves messages
//! according to the prefetch credit of each [`consumer`], and sends them to the consumer's connection, where
//! [`delivery`] writes them. [`settlement`] handles acks, nacks and rejects, [`requeue`] decides which requeues count
//! a failure, and [`verdicts`] commits the results in batches.

mod arguments;
mod consumer;
mod delivery;
mod dispatch;
mod requeue;
mod settlement;
mod subscription;
mod verdicts;

use std::{collections::BTreeMap, sync::Arc};

pub use consumer::Consumer;
use consumer::Credit;
pub use dispatch::{DeliveryBatch, DispatcherMap};
use foldhash::HashMap;
pub use requeue::REQUEUE_POLL_INTERVAL;
use requeue::RequeueHistory;
pub use settlement::CloseKind;
use settlement::UncommittedSettlement;
use siding_core::Receipt;
pub use subscription::ConsumeRequest;
pub use verdicts::VerdictBuffer;

/// A delivery that the client has not settled.
struct UnackedDelivery {
    consumer: Arc<Consumer>,
    receipt: Receipt,
}

/// The consuming state of a channel.
#[derive(Default)]
pub struct ChannelConsumers {
    by_tag: HashMap<String, Arc<Consumer>>,
    /// The prefetch limit that the channel's consumers share.
    channel_credit: Arc<Credit>,
    /// The prefetch limit of each consumer that starts from now on. Zero means unlimited.
    consumer_prefetch: u32,
    last_delivery_tag: u64,
    /// By delivery tag.
    unacked: BTreeMap<u64, UnackedDelivery>,
    transaction: Vec<UncommittedSettlement>,
    requeue_history: RequeueHistory,
}
