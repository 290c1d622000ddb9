//! Groups settlements by batch, as the SQL function `apply_settlements` takes them, and decodes its result.

use foldhash::HashMap;
use serde::Serialize;

use super::{
    decode::{RecordReader, build_decode_error},
    encode::{QueueList, encode_duration, get_batch_id, get_mask_bit, to_json},
    records::encode_death_reason,
};
use crate::{
    Error, MessageId, Result,
    store::{Action, Applied, Precondition},
};

#[derive(Clone, Copy)]
pub struct SettlementRequest<'a> {
    pub id: MessageId,
    pub precondition: Precondition,
    pub action: &'a Action,
}

/// The JSON form of the SQL type `settlement`. A field whose name differs from the SQL's is silently null there.
#[derive(Serialize)]
struct Settlement<'a> {
    mask: i64,
    #[serde(flatten)]
    key: SettlementKey<'a>,
}

/// The attributes that all messages of a settlement share. The most common values are null, and take no space.
#[derive(Default, PartialEq, Serialize)]
struct SettlementKey<'a> {
    queue_index: usize,
    batch_id: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    precondition: Option<&'static str>,
    lease_token: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    action: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    duration: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    can_shorten_lease: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    delivery_count: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    failure_count: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_error: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pending_dead_letter_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    destination_indexes: Option<Vec<usize>>,
}

impl<'a> SettlementKey<'a> {
    fn new(request: SettlementRequest<'a>, queues: &mut QueueList) -> Self {
        let (precondition, lease_token) = match request.precondition {
            Precondition::Receipt(token) => (None, token),
            Precondition::LeaseActive(token) => (Some("lease_active"), token),
            Precondition::LeaseExpired(token) => (Some("lease_expired"), token),
            Precondition::Waiting => (Some("not_in_flight"), 0),
            Precondition::Any => (Some("none"), 0),
        };
        let mut key = Self {
            queue_index: queues.insert_queue(request.id.queue),
            batch_id: get_batch_id(request.id.sequence),
            precondition,
            lease_token: lease_token.cast_signed(),
            ..Self::default()
        };
        let mut delivery_state = None;
        match request.action {
            Action::Delete => {}
            Action::Move(pushes) => {
                key.destination_indexes = Some(pushes.iter().map(|push| queues.insert_queue(push.queue)).collect());
            }
            Action::Release { delay, delivery_state: progress } => {
                key.action = Some("release");
                key.duration = Some(encode_duration(*delay));
                delivery_state = Some(progress);
            }
            Action::SetLease { duration, can_shorten: shorten, delivery_state: progress } => {
                key.action = Some("set_lease");
                key.duration = Some(encode_duration(*duration));
                key.can_shorten_lease = shorten.then_some(true);
                delivery_state = progress.as_ref();
            }
        }
        if let Some(state) = delivery_state {
            key.delivery_count = Some(state.deliveries);
            key.failure_count = Some(state.failures);
            key.last_error = state.last_error.as_deref();
            key.pending_dead_letter_reason = state.pending_dead_letter_reason.map(encode_death_reason);
        }
        key
    }
}

impl Settlement<'_> {
    /// A move has its own settlement, on which its pushes depend. Messages that stay in the queue share one only if
    /// they are consecutive, so that segments never interleave.
    fn can_include(&self, key: &SettlementKey<'_>, mask_bit: i64) -> bool {
        let is_deletion = key.action.is_none();
        let is_consecutive = self.mask & (mask_bit >> 1) != 0;
        self.key == *key && key.destination_indexes.is_none() && (is_deletion || is_consecutive)
    }
}

#[derive(Clone, Copy, Default)]
pub struct SettlementLocation {
    /// The 1-based index in the SQL's array of settlements.
    pub settlement_number: usize,
    mask_bit: i64,
}

/// The parameters of `apply_settlements`, for requests that all name different messages.
pub struct EncodedSettlements {
    pub queues: QueueList,
    pub settlements_json: String,
    /// One for each request.
    pub locations: Vec<SettlementLocation>,
}

impl EncodedSettlements {
    pub fn new(requests: &[SettlementRequest<'_>]) -> Self {
        // Every node locks rows in sequence order, which prevents deadlocks.
        let mut request_indexes: Vec<_> = (0..requests.len()).collect();
        request_indexes.sort_unstable_by_key(|index| requests[*index].id.sequence);
        let mut settlements = Vec::<Settlement<'_>>::new();
        let mut locations = vec![SettlementLocation::default(); requests.len()];
        let mut queues = QueueList::default();
        for request_index in request_indexes {
            let request = requests[request_index];
            let key = SettlementKey::new(request, &mut queues);
            let mask_bit = get_mask_bit(request.id.sequence);
            if let Some(last) = settlements.last_mut().filter(|last| last.can_include(&key, mask_bit)) {
                debug_assert_eq!(last.mask & mask_bit, 0, "a statement settles each message once");
                last.mask |= mask_bit;
            } else {
                settlements.push(Settlement { mask: mask_bit, key });
            }
            locations[request_index] = SettlementLocation { settlement_number: settlements.len(), mask_bit };
        }
        Self { queues, settlements_json: to_json(&settlements), locations }
    }

    /// Returns a result for each request.
    pub fn decode_results(&self, reader: &mut RecordReader<'_>) -> Result<Vec<Result<Applied>>> {
        let settlement_numbers: Vec<i32> = reader.read_field::<Option<_>>("settlement_numbers")?.unwrap_or_default();
        let matched_masks: Vec<i64> = reader.read_field::<Option<_>>("matched_masks")?.unwrap_or_default();
        let error_codes: Vec<Option<&str>> = reader.read_field::<Option<_>>("error_codes")?.unwrap_or_default();
        debug_assert!(settlement_numbers.len() == matched_masks.len() && matched_masks.len() == error_codes.len());

        // A settlement matches several segments if its batch has been split.
        let mut matches_by_number: HashMap<usize, Vec<_>> = HashMap::default();
        for (number, segment_match) in settlement_numbers.into_iter().zip(matched_masks.into_iter().zip(error_codes)) {
            matches_by_number.entry(number as usize).or_default().push(segment_match);
        }
        let get_result = |location: &SettlementLocation| {
            let mut matches = matches_by_number.get(&location.settlement_number).into_iter().flatten();
            match matches.find(|(matched_mask, _)| matched_mask & location.mask_bit != 0) {
                None => Err(Error::NoSuchMessage(None)),
                Some((_, None)) => Ok(Applied::Settled),
                Some((_, Some(error_code))) => Err(decode_error_code(error_code)),
            }
        };
        Ok(self.locations.iter().map(get_result).collect())
    }
}

fn decode_error_code(error_code: &str) -> Error {
    match error_code {
        "no_such_message" => Error::NoSuchMessage(None),
        "no_such_queue" => Error::NoSuchQueue(None),
        "lease_lost" => Error::LeaseLost,
        "lease_ended" => Error::LeaseEnded,
        "in_flight" => Error::InFlight,
        _ => build_decode_error(format_args!("unknown settlement error code {error_code:?}")),
    }
}
