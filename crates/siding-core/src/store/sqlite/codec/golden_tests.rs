//! Pins the bytes of format 1. A failure here means that existing files would no longer open.

use std::sync::Arc;

use bytes::Bytes;

use super::*;
use crate::{
    Content, Death, DeathReason, DeliveryState, Envelope, Header, Headers, Key, LeaseKind, MessageId, Meta, QueueId,
    Route, Timestamp,
    store::memory::{
        dedupe::DedupeEntry,
        page_mask::PageMask,
        slot::{Slot, SlotExtension},
        table::{Page, PageLocation},
    },
};

const BODY_ROW_HEX: &str = "\
    0002ba010602046c697374050900010102d70403000000000000f83f040474657874060200ff0704312e35300880897a090105696e6e6572\
    0202046e756c6c00010567726f7570010106756e6971756501066576656e74730203612e6201630104616d7170030102c804046a6f627307\
    ac020000030214003c00046a6f627307ac020101056572726f7203021401283c01066576656e74730203612e620163046a6f627307ac0202\
    00030214003c00046a6f627307ac020300030214003c00626f64792030010106626f64792031050006626f647920357f020e080000010006\
    646564757065000000626f647920313237a74f6355";
const PAGE_HEX: &str = "\
    818080808080808080808080808080808080028780808080808080808080808080808080800200d00fd00fac0209000102ce0fac02090108\
    070605040302010100019e1f030201056572726f72010201b61701fe7c010567726f75700106756e697175650202cc0fac02090100000000\
    0000000001010000000000000000007ffa01d20dac02090100000000000000000102000000000000000000f32f8570";
const DEDUPE_HEX: &str = "020161ac02d00f026263ac02d00f17f78e75";

fn to_hex(blob: &[u8]) -> String {
    blob.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Uses every field and variant.
fn build_full_meta() -> Meta {
    let route = Route { exchange: "events".into(), keys: vec!["a.b".into(), "c".into()] };
    let values = vec![
        Header::Null,
        Header::Bool(true),
        Header::Int(-300),
        Header::Float(1.5),
        Header::Text("text".into()),
        Header::Bytes(Bytes::from_static(&[0, 255])),
        Header::Decimal("1.50".into()),
        Header::Timestamp(Timestamp::from_micros(1_000_000)),
        Header::Table(Headers::from([("inner".into(), Header::Int(1))])),
    ];
    let reasons = [DeathReason::DeliveryLimit, DeathReason::Rejected, DeathReason::Expired, DeathReason::Overflow];
    let deaths = reasons.map(|reason| {
        let has_details = reason == DeathReason::Rejected;
        Death {
            queue: "jobs".into(),
            id: MessageId { queue: QueueId(7), sequence: 300 },
            reason,
            error: has_details.then(|| "error".into()),
            deliveries: 3,
            count: 2,
            enqueued_at: Timestamp::from_micros(10),
            first_delivered_at: has_details.then_some(Timestamp::from_micros(20)),
            died_at: Timestamp::from_micros(30),
            route: has_details.then(|| route.clone()),
        }
    });
    Meta {
        headers: Headers::from([("list".into(), Header::List(values)), ("null".into(), Header::Null)]),
        group: Some("group".into()),
        key: Some(Key::Unique("unique".into())),
        route: Some(route),
        envelope: Some(Envelope { protocol: "amqp".into(), data: Bytes::from_static(&[1, 2, 200]) }),
        deaths: deaths.into(),
    }
}

#[test]
fn body_row_matches_golden_bytes() {
    let full_meta = Arc::new(build_full_meta());
    let dedupe_meta = Arc::new(Meta { key: Some(Key::Dedupe("dedupe".into())), ..Meta::default() });
    let metas = [(0, Some(full_meta.clone())), (1, Some(full_meta)), (5, None), (127, Some(dedupe_meta))];
    let bodies =
        metas.map(|(offset, meta)| (offset, Arc::new(Content { body: format!("body {offset}").into(), meta })));

    let blob = encode_body_row(&bodies);
    assert_eq!(to_hex(&blob), BODY_ROW_HEX);
    let mut row = BodyRow::decode_blob(blob.into()).unwrap();
    for (offset, content) in bodies {
        assert_eq!(row.decode_content(offset).unwrap(), content);
    }
}

#[test]
fn page_matches_golden_bytes() {
    let build_slot = |offset: u8, extension: Option<SlotExtension>| Slot {
        enqueued_at: Timestamp::from_micros(1000 + i64::from(offset)),
        ready_at: Timestamp::from_micros(2000),
        size_bytes: 300,
        priority: 9,
        is_durable: true,
        extension: extension.map(Box::new),
        ..Slot::default()
    };
    let full_extension = SlotExtension {
        lease_token: 0x0102_0304_0506_0708,
        lease_kind: Some(LeaseKind::Timed),
        deadline: Timestamp::from_micros(3000),
        delivery_state: DeliveryState {
            deliveries: 3,
            failures: 2,
            last_error: Some("error".into()),
            pending_dead_letter_reason: Some(DeathReason::Expired),
        },
        first_delivered_at: Some(Timestamp::from_micros(2500)),
        expires_at: Some(Timestamp::from_micros(9000)),
        group: Some("group".into()),
        unique_key: Some("unique".into()),
    };
    let mut page = Page::default();
    page.location = PageLocation {
        row_id: 1,
        body_row_starts: PageMask::from_iter([0, 127]),
        stored_bodies: PageMask::from_iter([0, 1, 2, 127]),
    };
    page.append_slot(0, build_slot(0, None));
    page.append_slot(1, build_slot(1, Some(full_extension)));
    for (offset, lease_kind) in [(2, LeaseKind::Worker), (127, LeaseKind::Relay)] {
        let extension =
            SlotExtension { lease_kind: Some(lease_kind), deadline: Timestamp::NEVER, ..Default::default() };
        page.append_slot(offset, build_slot(offset, Some(extension)));
    }

    let blob = encode_page(&page);
    assert_eq!(to_hex(&blob), PAGE_HEX);
    assert_eq!(encode_page(&decode_page(1, &blob).unwrap()), blob);
}

#[test]
fn dedupe_entries_match_golden_bytes() {
    let entries =
        ["a", "bc"].map(|key| DedupeEntry { key: key.into(), sequence: 300, expires_at: Timestamp::from_micros(1000) });
    let blob = encode_dedupe_entries(&entries);
    assert_eq!(to_hex(&blob), DEDUPE_HEX);
    assert_eq!(encode_dedupe_entries(&decode_dedupe_entries(&blob).unwrap()), blob);
}
