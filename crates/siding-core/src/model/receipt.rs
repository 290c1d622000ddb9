use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use bytes::{Buf, BufMut};
use siphasher::sip128::SipHasher24;

use super::{MessageId, QueueId};
use crate::{Error, Result, Timestamp};

/// Identifies one delivery of a message. It is valid until the message is delivered again.
///
/// `QueueHandle::sign_receipt` encodes it as signed text for another process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    /// The message.
    pub id: MessageId,
    /// The lease token of the claim, or 0 for a message that has never been delivered.
    pub token: u64,
    /// The delivery count, including this delivery.
    pub deliveries: u32,
    /// The failure count before this delivery.
    pub failures: u32,
    /// The time of the delivery.
    pub issued_at: Timestamp,
}

impl Receipt {
    /// Creates a receipt that is valid until the first delivery of the message `id`.
    pub fn for_undelivered_message(id: MessageId) -> Self {
        Self { id, token: 0, deliveries: 0, failures: 0, issued_at: Timestamp::EPOCH }
    }
}

/// Signs receipts, so that a client cannot forge one.
pub(crate) struct ReceiptKey(SipHasher24);

const FIELD_BYTES: usize = 40;
const SIGNED_BYTES: usize = FIELD_BYTES + 16;

impl ReceiptKey {
    pub fn new(key: [u64; 2]) -> Self {
        Self(SipHasher24::new_with_keys(key[0], key[1]))
    }

    pub fn sign_receipt(&self, receipt: &Receipt) -> String {
        let mut signed = [0; SIGNED_BYTES];
        let (fields, signature) = signed.split_at_mut(FIELD_BYTES);
        let mut writer = &mut *fields;
        writer.put_u64(receipt.id.queue.0);
        writer.put_u64(receipt.id.sequence);
        writer.put_u64(receipt.token);
        writer.put_u32(receipt.deliveries);
        writer.put_u32(receipt.failures);
        writer.put_i64(receipt.issued_at.as_micros());
        debug_assert!(writer.is_empty(), "the fields fill FIELD_BYTES");
        signature.copy_from_slice(&self.0.hash(fields).as_u128().to_be_bytes());
        BASE64_URL_SAFE_NO_PAD.encode(signed)
    }

    pub fn verify_receipt(&self, text: &str) -> Result<Receipt> {
        let mut signed = [0; SIGNED_BYTES];
        if BASE64_URL_SAFE_NO_PAD.decode_slice(text, &mut signed) != Ok(SIGNED_BYTES) {
            return Err(Error::InvalidReceipt);
        }
        let (mut fields, mut signature) = signed.split_at(FIELD_BYTES);
        // A single integer comparison takes constant time, so it does not reveal where a forged signature differs.
        if self.0.hash(fields).as_u128() != signature.get_u128() {
            return Err(Error::InvalidReceipt);
        }
        Ok(Receipt {
            id: MessageId { queue: QueueId(fields.get_u64()), sequence: fields.get_u64() },
            token: fields.get_u64(),
            deliveries: fields.get_u32(),
            failures: fields.get_u32(),
            issued_at: Timestamp::from_micros(fields.get_i64()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn verification_requires_exact_text_and_same_key() {
        let key = ReceiptKey::new([1, 2]);
        let id = MessageId { queue: QueueId(7), sequence: 9 };
        let receipt = Receipt { id, token: 3, deliveries: 2, failures: 1, issued_at: Timestamp::from_micros(5) };
        let signed = key.sign_receipt(&receipt);
        assert_eq!(key.verify_receipt(&signed), Ok(receipt));
        assert_eq!(ReceiptKey::new([1, 3]).verify_receipt(&signed), Err(Error::InvalidReceipt));

        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let mut text: Vec<char> = signed.chars().collect();
            let index = random.usize(..text.len());
            match random.u8(..3) {
                0 => text[index] = random.alphanumeric(),
                1 => text.insert(index, random.char(..)),
                _ => text.truncate(index),
            }
            let text = String::from_iter(text);
            assert_eq!(key.verify_receipt(&text).is_ok(), text == signed, "{text}");
        }
    }
}
