//! Committing a connection's publishes in batches, and mapping the engine's results back to the publishes.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture, stream::FuturesOrdered};
use siding::{Error, Limit, Message, Pushed};
use siding_core::engine::{Engine, QueueHandle};

use super::{
    flow_control::{FlowControl, MESSAGE_OVERHEAD_BYTES},
    routing::PublishRoute,
};
use crate::protocol::amqp::channel::ChannelId;

/// Consecutive publishes that share a route, and therefore a channel.
struct PublishGroup {
    channel_id: ChannelId,
    /// `None` unless the channel is in confirm mode.
    first_sequence_number: Option<u64>,
    route: Arc<PublishRoute>,
    publish_count: usize,
    /// Emptied at the commit, unless a target dead-letters refused messages.
    bodies: Vec<Bytes>,
}

/// A connection's publishes, from their assembly until the end of their commit.
#[derive(Default)]
pub struct PublishPipeline {
    pub flow_control: FlowControl,
    /// The commits in progress. They are yielded in submission order, which confirms rely on.
    pub commits: FuturesOrdered<BoxFuture<'static, CommittedBatch>>,
    unsubmitted_groups: Vec<PublishGroup>,
    unsubmitted_bytes: usize,
}

impl PublishPipeline {
    pub(super) fn is_empty(&self) -> bool {
        self.unsubmitted_groups.is_empty() && self.commits.is_empty()
    }

    pub(super) fn add_publish(
        &mut self,
        channel_id: ChannelId,
        sequence_number: Option<u64>,
        route: &Arc<PublishRoute>,
        body: Bytes,
    ) {
        let byte_count = body.len() + MESSAGE_OVERHEAD_BYTES * route.targets.len().max(1);
        self.unsubmitted_bytes += byte_count;
        self.flow_control.add_uncommitted_bytes(byte_count);
        match self.unsubmitted_groups.last_mut() {
            Some(group) if Arc::ptr_eq(&group.route, route) => {
                group.publish_count += 1;
                group.bodies.push(body);
            }
            _ => self.unsubmitted_groups.push(PublishGroup {
                channel_id,
                first_sequence_number: sequence_number,
                route: route.clone(),
                publish_count: 1,
                bodies: vec![body],
            }),
        }
    }

    /// Starts one commit for all unsubmitted publishes, and adds it to `commits`.
    pub fn submit_batch(&mut self, engine: &Engine) {
        if !self.unsubmitted_groups.is_empty() {
            let commit = self.start_commit(engine);
            self.commits.push_back(commit.boxed());
        }
    }

    pub(super) fn start_commit(&mut self, engine: &Engine) -> impl Future<Output = CommittedBatch> + use<> {
        let mut groups = std::mem::take(&mut self.unsubmitted_groups);
        let byte_count = std::mem::take(&mut self.unsubmitted_bytes);
        let mut pushes: Vec<(QueueHandle, Vec<Message>)> = Vec::new();
        for PublishGroup { route, bodies, .. } in &mut groups {
            let must_keep_bodies = route.targets.iter().any(|target| target.dead_letters_refused);
            for (target_index, target) in route.targets.iter().enumerate() {
                let is_last_use = target_index + 1 == route.targets.len() && !must_keep_bodies;
                let target_bodies = if is_last_use { std::mem::take(bodies) } else { bodies.clone() };
                let messages = target_bodies.into_iter().map(|body| route.build_message(target, body));
                match pushes.last_mut() {
                    Some((queue, batch)) if queue.get_id() == target.queue.get_id() => batch.extend(messages),
                    _ => pushes.push((target.queue.clone(), messages.collect())),
                }
            }
        }
        engine.push_to_queues(pushes).map(move |results| CommittedBatch { groups, results, byte_count })
    }
}

/// A batch whose commit has ended, successfully or not.
pub struct CommittedBatch {
    groups: Vec<PublishGroup>,
    /// One result per pushed message, ordered by group, then by target, then by publish.
    results: siding::Result<Vec<siding::Result<Pushed>>>,
    pub(super) byte_count: usize,
}

/// The result of one publish, over all of its targets.
pub struct PublishResult<'a> {
    pub channel_id: ChannelId,
    /// `None` unless the channel is in confirm mode.
    pub sequence_number: Option<u64>,
    pub failure: Option<PublishFailure<'a>>,
}

#[derive(Clone, Copy)]
pub struct PublishFailure<'a> {
    pub error: &'a Error,
    /// Whether the failure closes a channel that is not in confirm mode. It does not where RabbitMQ also drops the
    /// message silently: at a limit that the queue's declaration set, and for a queue that has been deleted.
    pub closes_channel: bool,
}

impl CommittedBatch {
    /// Calls `handle_result` for each publish in order, and dead-letters the refused messages of the queues that
    /// require it. It must therefore be called exactly once.
    pub(super) fn process_results(&self, mut handle_result: impl FnMut(PublishResult<'_>)) {
        let mut group_offset = 0;
        for group in &self.groups {
            for publish_index in 0..group.publish_count {
                handle_result(PublishResult {
                    channel_id: group.channel_id,
                    sequence_number: group.first_sequence_number.map(|first| first + publish_index as u64),
                    failure: self.process_target_results(group, group_offset, publish_index),
                });
            }
            group_offset += group.publish_count * group.route.targets.len();
        }
    }

    /// Returns the failure to report for one publish. A failure that closes the channel takes precedence.
    fn process_target_results(
        &self,
        group: &PublishGroup,
        group_offset: usize,
        publish_index: usize,
    ) -> Option<PublishFailure<'_>> {
        let mut failure: Option<PublishFailure<'_>> = None;
        for (target_index, target) in group.route.targets.iter().enumerate() {
            let result_index = group_offset + target_index * group.publish_count + publish_index;
            let Err(error) = self.results.as_ref().and_then(|results| results[result_index].as_ref()) else { continue };
            if matches!(error, Error::NoSuchQueue(_)) {
                // Another node may have recreated the queue, so a persistent message must not be confirmed.
                if !target.transient && failure.is_none() {
                    failure = Some(PublishFailure { error, closes_channel: false });
                }
                continue;
            }
            let is_declared_limit =
                target.has_declared_limits && matches!(error, Error::Full(Limit::Messages | Limit::Bytes));
            if is_declared_limit && target.dead_letters_refused {
                let message = group.route.build_message(target, group.bodies[publish_index].clone());
                target.queue.dead_letter_refused_push(message);
            }
            if failure.is_none_or(|earlier| !earlier.closes_channel) {
                failure = Some(PublishFailure { error, closes_channel: !is_declared_limit });
            }
        }
        failure
    }
}
