//! Groups pushes into the batches that the SQL function `enqueue` takes, and decodes its result.

use foldhash::{HashMap, HashSet};
use serde::Serialize;
use tokio_postgres::types::Type;

use super::{
    database::Parameter,
    decode::{RecordReader, build_decode_error},
    encode::{QueueList, encode_duration, to_json},
    records::encode_metadata,
};
use crate::{
    Content, Error, Key, Limit, MessageId, Pushed, QueueId, QueueSettings, Result, Timestamp, When,
    store::{Applied, Push, PushMode},
};

/// One fewer than a mask has bits, so that a mask is never negative.
const MAX_BATCH_LENGTH: usize = 63;
/// Limits what splitting a segment must copy.
const MAX_BATCH_BYTES: u64 = 64 << 10;
/// The two lengths that precede each message in `contents`.
const MESSAGE_HEADER_BYTES: usize = 2 * size_of::<i32>();
/// The settlement number of a forced push that is not part of a move.
const NO_SETTLEMENT: usize = 0;

/// Which of a queue's messages with equal [`BatchKey`]s may share a batch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BatchingPolicy {
    /// Correct for any settings, so it is used when they are unknown.
    Never,
    /// Only consecutive messages, so that a limit refuses or drops messages in push order.
    Consecutive,
    /// Consecutive messages of any groups, in an ordered queue.
    ConsecutiveAcrossGroups,
    /// Messages that are consecutive within their priority and group, which is the only order that delivery has.
    PerPriorityAndGroup,
}

impl BatchingPolicy {
    pub fn from_settings(settings: &QueueSettings) -> Self {
        let quota_bytes = settings.quota.as_ref().and_then(|quota| quota.max_bytes);
        if settings.ordered {
            Self::ConsecutiveAcrossGroups
        } else if settings.max_messages.or(settings.max_bytes).or(quota_bytes).is_some() {
            Self::Consecutive
        } else {
            Self::PerPriorityAndGroup
        }
    }
}

#[derive(Clone, Copy)]
pub struct PushRequest<'a> {
    pub push: &'a Push,
    /// For a push that is part of a move, the settlement that must succeed for it to be stored.
    pub settlement_number: Option<usize>,
}

impl<'a> PushRequest<'a> {
    pub fn new(push: &'a Push) -> Self {
        Self { push, settlement_number: None }
    }
}

/// The JSON form of the SQL type `push_batch`. A field whose name differs from the SQL's is silently null there.
#[derive(Default, Serialize)]
struct PushBatch<'a> {
    first_index: usize,
    last_index: usize,
    size_bytes: u64,
    #[serde(flatten)]
    key: BatchKey<'a>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    ordered_groups: Vec<Option<&'a str>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    keys: Vec<&'a str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    settlement_numbers: Vec<usize>,
    #[serde(skip)]
    messages: Vec<&'a Content>,
}

impl PushBatch<'_> {
    fn has_capacity(&self, size_bytes: u64) -> bool {
        self.messages.len() < MAX_BATCH_LENGTH && self.size_bytes + size_bytes <= MAX_BATCH_BYTES
    }
}

/// The attributes that all messages of a batch share.
#[derive(Default, PartialEq, Serialize)]
struct BatchKey<'a> {
    queue_index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    priority: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    delay: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    deliver_at: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    expire_after: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    expire_at: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message_group: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    keys_are_unique: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    delivery_count: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    failure_count: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_error: Option<&'a str>,
    #[serde(skip)]
    is_forced: bool,
}

impl<'a> BatchKey<'a> {
    fn new(queue_index: usize, Push { message, .. }: &'a Push, key: Option<&Key>, is_forced: bool) -> Self {
        let (delay, deliver_at) = split_relative_and_absolute(message.deliver);
        let (expire_after, expire_at) = split_relative_and_absolute(message.expire);
        let delivery_state = message.delivery_state.as_deref();
        Self {
            queue_index,
            priority: Some(message.priority).filter(|priority| *priority != 0),
            delay,
            deliver_at,
            expire_after,
            expire_at,
            message_group: message.content.get_group(),
            keys_are_unique: key.map(|key| matches!(key, Key::Unique(_))),
            delivery_count: delivery_state.map(|state| state.deliveries),
            failure_count: delivery_state.map(|state| state.failures),
            last_error: delivery_state.and_then(|state| state.last_error.as_deref()),
            is_forced,
        }
    }
}

fn split_relative_and_absolute(when: Option<When>) -> (Option<i64>, Option<i64>) {
    match when {
        Some(When::After(duration)) => (Some(encode_duration(duration)), None),
        Some(When::At(time)) => (None, Some(time.as_micros())),
        None => (None, None),
    }
}

struct PushLocation {
    queue: QueueId,
    batch_index: usize,
    batch_offset: usize,
}

/// The parameters of `enqueue` for a list of pushes.
#[derive(Default)]
pub struct EncodedPushes {
    pub queues: QueueList,
    pub batches_json: String,
    pub message_sizes: Vec<i32>,
    pub content_offsets: Vec<i32>,
    pub contents: Vec<u8>,
    /// One for each push.
    locations: Vec<PushLocation>,
    /// The 0-based index of each batch's first message in the per-message arrays.
    batch_start_indexes: Vec<usize>,
}

/// The result of `enqueue`. The per-message arrays are empty if every message was stored.
pub struct EnqueueResult {
    /// Per batch.
    sequences: Vec<Option<i64>>,
    refusals: Vec<Option<String>>,
    original_sequences: Vec<Option<i64>>,
    pub enqueued_at: Timestamp,
}

impl EnqueueResult {
    pub fn from_record(reader: &mut RecordReader<'_>) -> Result<Self> {
        Ok(Self {
            sequences: reader.read_field::<Option<_>>("sequences")?.unwrap_or_default(),
            refusals: reader.read_field::<Option<_>>("refusals")?.unwrap_or_default(),
            original_sequences: reader.read_field::<Option<_>>("original_sequences")?.unwrap_or_default(),
            enqueued_at: reader.read_time("now")?,
        })
    }
}

impl EncodedPushes {
    pub fn new(requests: &[PushRequest<'_>], get_policy: impl Fn(QueueId) -> BatchingPolicy) -> Self {
        let mut encoded = Self { content_offsets: vec![0], ..Self::default() };
        let mut batches = encoded.build_batches(requests, get_policy);
        let message_bytes: u64 = batches.iter().map(|batch| batch.size_bytes).sum();
        encoded.contents.reserve(message_bytes as usize + MESSAGE_HEADER_BYTES * requests.len());
        for batch in &mut batches {
            debug_assert!((1..=MAX_BATCH_LENGTH).contains(&batch.messages.len()));
            let start_index = encoded.message_sizes.len();
            encoded.batch_start_indexes.push(start_index);
            // SQL arrays are 1-based.
            batch.first_index = start_index + 1;
            batch.last_index = start_index + batch.messages.len();
            for content in &batch.messages {
                encoded.append_content(content);
            }
        }
        debug_assert_eq!(encoded.message_sizes.len(), requests.len());
        encoded.batches_json = to_json(&batches);
        encoded
    }

    /// Adds each push to the open batch of its queue, or of its priority and group, or opens a new one. Only the latest
    /// batch is open, because sequence numbers follow batch order, and must increase in delivery order.
    fn build_batches<'a>(
        &mut self,
        requests: &[PushRequest<'a>],
        get_policy: impl Fn(QueueId) -> BatchingPolicy,
    ) -> Vec<PushBatch<'a>> {
        let mut batches = Vec::<PushBatch<'a>>::new();
        let mut policies = Vec::new();
        let mut open_batch_indexes = HashMap::default();
        let mut seen_keys = HashSet::default();
        for &PushRequest { push, settlement_number } in requests {
            let content = &push.message.content;
            let size_bytes = content.get_size();
            let queue_index = self.queues.insert_queue(push.queue);
            policies.resize_with(self.queues.ids.len(), || get_policy(push.queue));
            let policy = policies[queue_index - 1];
            let mode = if settlement_number.is_some() { PushMode::Forced } else { push.mode };
            let is_forced = mode != PushMode::Checked;
            let settlement_number = settlement_number.or(is_forced.then_some(NO_SETTLEMENT));

            let key = content.get_meta().key.as_ref().filter(|_| mode != PushMode::Forced);
            // Keys are acquired in batch order, and the first push must get its key, so a duplicate opens a new batch.
            if key.is_some_and(|key| !seen_keys.insert((queue_index, key.as_str()))) {
                open_batch_indexes = HashMap::default();
            }
            let mut batch_key = BatchKey::new(queue_index, push, key, is_forced);
            let ordered_group =
                (policy == BatchingPolicy::ConsecutiveAcrossGroups).then(|| batch_key.message_group.take());
            let priority_and_group = (policy == BatchingPolicy::PerPriorityAndGroup)
                .then_some((batch_key.priority, batch_key.message_group));

            let batch_index = open_batch_indexes.entry((queue_index, priority_and_group)).or_insert(batches.len());
            let can_join = policy != BatchingPolicy::Never
                && batches.get(*batch_index).is_some_and(|open| open.key == batch_key && open.has_capacity(size_bytes));
            if !can_join {
                *batch_index = batches.len();
                batches.push(PushBatch { key: batch_key, ..PushBatch::default() });
            }
            let batch = &mut batches[*batch_index];
            let batch_offset = batch.messages.len();
            self.locations.push(PushLocation { queue: push.queue, batch_index: *batch_index, batch_offset });
            batch.messages.push(content);
            batch.ordered_groups.extend(ordered_group);
            batch.keys.extend(key.map(Key::as_str));
            batch.settlement_numbers.extend(settlement_number);
            batch.size_bytes += size_bytes;
        }
        batches
    }

    fn append_content(&mut self, content: &Content) {
        let to_int4 = |length: usize| i32::try_from(length).unwrap_or(i32::MAX);
        let metadata = content.meta.as_deref().map(encode_metadata).unwrap_or_default();
        self.contents.extend_from_slice(&to_int4(metadata.len()).to_be_bytes());
        self.contents.extend_from_slice(&to_int4(content.body.len()).to_be_bytes());
        self.contents.extend_from_slice(metadata.as_bytes());
        self.contents.extend_from_slice(&content.body);
        self.message_sizes.push(to_int4(content.get_size() as usize));
        self.content_offsets.push(to_int4(self.contents.len()));
    }

    /// The first five parameters of `commit_changes` and `enqueue_in_transaction`, followed by `remaining`.
    pub fn build_parameters<'a>(&'a self, remaining: &[Parameter<'a>]) -> Vec<Parameter<'a>> {
        let leading: [Parameter<'a>; 5] = [
            (&self.queues.ids, Type::INT8_ARRAY),
            (&self.batches_json, Type::TEXT),
            (&self.message_sizes, Type::INT4_ARRAY),
            (&self.content_offsets, Type::INT4_ARRAY),
            (&self.contents, Type::BYTEA),
        ];
        [&leading, remaining].concat()
    }

    /// The result of the push at `push_index`, or `None` if an open transaction has locked its key.
    pub fn get_push_result(&self, push_index: usize, result: &EnqueueResult) -> Option<Result<Applied>> {
        let PushLocation { queue, batch_index, batch_offset } = self.locations[push_index];
        let message_index = self.batch_start_indexes[batch_index] + batch_offset;
        let build_pushed = |sequence: Option<i64>, duplicate| {
            let sequence = sequence.ok_or(Error::NoSuchQueue(None))?.cast_unsigned();
            Ok(Pushed { id: MessageId { queue, sequence }, at: result.enqueued_at, duplicate })
        };
        let original_sequence = result.original_sequences.get(message_index).copied().flatten();
        Some(match result.refusals.get(message_index).and_then(Option::as_deref) {
            None => {
                let first_sequence = result.sequences.get(batch_index).copied().flatten();
                let pushed = build_pushed(first_sequence.map(|sequence| sequence + batch_offset as i64), false);
                pushed.map(if original_sequence.is_some() { Applied::PushedWithoutKey } else { Applied::Pushed })
            }
            Some("duplicate") => build_pushed(original_sequence, true).map(Applied::Pushed),
            Some("key_locked") => return None,
            Some("messages") => Err(Error::Full(Limit::Messages)),
            Some("bytes") => Err(Error::Full(Limit::Bytes)),
            Some("quota") => Err(Error::Full(Limit::Quota)),
            Some(refusal) => Err(build_decode_error(format_args!("unknown push refusal {refusal:?}"))),
        })
    }
}
