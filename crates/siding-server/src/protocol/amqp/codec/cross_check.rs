//! Tests of the codec against the `amq-protocol` crate as a reference, and against corrupted input.

use amq_protocol::{
    frame::{AMQPContentHeader, AMQPFrame, WriteContext, gen_frame, parse_frame},
    protocol::{AMQPClass, BasicProperties, basic, exchange, queue},
    types::{AMQPValue, DecimalValue, FieldTable},
};
use fastrand::Rng;
use siding::{Header, Headers, Timestamp};

use super::{
    CONTENT_HEADER_PREFIX_BYTES, FRAME_OVERHEAD_BYTES, Frame, Writer,
    method::{BindingChange, DecodedMethod, Method, Settlement},
    properties::{Properties, Property},
    table,
};
use crate::protocol::amqp::error::Result;

const CHANNEL_NUMBER: u16 = 7;
const MAX_DEPTH: u8 = 3;

#[derive(Clone, Copy)]
enum ValueTypes {
    /// Only the types that [`table::encode_table`] produces.
    Canonical,
    All,
}

fn generate_text(rng: &mut Rng) -> String {
    (0..rng.usize(..40)).map(|_| if rng.bool() { rng.alphanumeric() } else { rng.char(..) }).collect()
}

/// Returns a random value of the reference implementation, and the equivalent header.
fn generate_value(rng: &mut Rng, max_depth: u8, value_types: ValueTypes) -> (AMQPValue, Header) {
    let number = rng.i64(..);
    let text = generate_text(rng);
    let first_case = if max_depth == 0 { 2 } else { 0 };
    let case_count = match value_types {
        ValueTypes::Canonical => 10,
        ValueTypes::All => 17,
    };
    match rng.u8(first_case..case_count) {
        0 => {
            let (values, headers): (Vec<_>, _) =
                (0..rng.usize(..4)).map(|_| generate_value(rng, max_depth - 1, value_types)).unzip();
            (AMQPValue::FieldArray(values.into()), Header::List(headers))
        }
        1 => {
            let (reference_table, headers) = generate_table(rng, max_depth - 1, value_types);
            (AMQPValue::FieldTable(reference_table), Header::Table(headers))
        }
        2 => (AMQPValue::Void, Header::Null),
        3 => (AMQPValue::Boolean(number > 0), Header::Bool(number > 0)),
        4 => (AMQPValue::LongLongInt(number), Header::Int(number)),
        5 => (AMQPValue::Double(number as f64 / 7.0), Header::Float(number as f64 / 7.0)),
        6 => (AMQPValue::LongString(text.as_str().into()), Header::Text(text)),
        7 => (AMQPValue::ByteArray(text.as_bytes().into()), text.into_bytes().into()),
        8 => (
            AMQPValue::Timestamp((number as u32).into()),
            Timestamp::from_micros(i64::from(number as u32) * 1_000_000).into(),
        ),
        9 => (
            AMQPValue::DecimalValue(DecimalValue { scale: 3, value: (number as u8).into() }),
            Header::Decimal(format!("0.{:03}", number as u8)),
        ),
        10 => (AMQPValue::ShortShortInt(number as i8), Header::Int((number as i8).into())),
        11 => (AMQPValue::ShortShortUInt(number as u8), Header::Int((number as u8).into())),
        12 => (AMQPValue::ShortInt(number as i16), Header::Int((number as i16).into())),
        13 => (AMQPValue::ShortUInt(number as u16), Header::Int((number as u16).into())),
        14 => (AMQPValue::LongInt(number as i32), Header::Int((number as i32).into())),
        15 => (AMQPValue::LongUInt(number as u32), Header::Int((number as u32).into())),
        _ => (AMQPValue::Float(number as f32), Header::Float((number as f32).into())),
    }
}

/// Returns a random table of the reference implementation, and the equivalent headers.
fn generate_table(rng: &mut Rng, max_depth: u8, value_types: ValueTypes) -> (FieldTable, Headers) {
    let mut reference_table = FieldTable::default();
    let mut headers = Headers::new();
    for _ in 0..rng.usize(..5) {
        let key = generate_text(rng);
        let (value, header) = generate_value(rng, max_depth, value_types);
        reference_table.insert(key.as_str().into(), value);
        headers.insert(key, header);
    }
    (reference_table, headers)
}

fn encode_reference_frame(frame: &AMQPFrame) -> Vec<u8> {
    gen_frame(frame)(WriteContext::from(Vec::new())).unwrap().into_inner().0
}

fn build_header_frame(body_size: u64, properties: BasicProperties) -> AMQPFrame {
    AMQPFrame::Header(CHANNEL_NUMBER, AMQPContentHeader { class_id: 60, body_size, properties })
}

/// Returns the bytes that are the properties if `frame` is a content header.
fn slice_properties(frame: &[u8]) -> &[u8] {
    let properties_start = FRAME_OVERHEAD_BYTES - 1 + CONTENT_HEADER_PREFIX_BYTES;
    frame.get(properties_start..frame.len() - 1).unwrap_or_default()
}

fn decode_method_frame(mut bytes: &[u8]) -> Option<DecodedMethod<'_>> {
    Frame::decode_next(&mut bytes, usize::MAX).ok()??.decode_method().ok()
}

fn copy_table(encoded_table: &[u8]) -> Result<Vec<u8>> {
    let mut copy = Vec::new();
    table::copy_entries(&table::split_entries(encoded_table)?, &mut copy)?;
    Ok(copy)
}

#[test]
fn reference_properties_are_decoded_and_copied_exactly() {
    let rng = &mut Rng::with_seed(1);
    for _ in 0..1000 {
        let (reference_table, expected_headers) = generate_table(rng, MAX_DEPTH, ValueTypes::All);
        let message_id = generate_text(rng);
        let reference_properties = BasicProperties::default()
            .with_headers(reference_table)
            .with_message_id(message_id.as_str().into())
            .with_timestamp(9)
            .with_priority(4);
        let frame = encode_reference_frame(&build_header_frame(0, reference_properties));

        let properties = Properties::from_bytes(slice_properties(&frame)).unwrap();
        let encoded_table = properties.get_value(Property::Headers).unwrap();
        assert_eq!(table::decode_table(encoded_table).unwrap(), expected_headers);
        assert_eq!(properties.get_value(Property::MessageId), Some(message_id.as_bytes()));
        assert_eq!(copy_table(encoded_table).unwrap(), encoded_table);
        assert_eq!(properties.to_bytes(), slice_properties(&frame));
    }
}

#[test]
fn reference_decodes_encoded_tables_and_content_frames() {
    let rng = &mut Rng::with_seed(2);
    for _ in 0..1000 {
        let (expected_table, headers) = generate_table(rng, MAX_DEPTH, ValueTypes::Canonical);
        let mut encoded_table = Vec::new();
        table::encode_table(&headers, &mut encoded_table);
        let mut properties = Properties::default();
        properties.set_value(Property::Headers, Some(&encoded_table));
        let mut frames = Vec::new();
        frames.put_content(CHANNEL_NUMBER, &properties.to_bytes(), b"body", 4096);

        let (remaining, header_frame) = parse_frame(&*frames).unwrap();
        assert_eq!(header_frame, build_header_frame(4, BasicProperties::default().with_headers(expected_table)));
        assert_eq!(parse_frame(remaining).unwrap().1, AMQPFrame::Body(CHANNEL_NUMBER, b"body".to_vec()));
    }
}

/// Encodes random methods with the reference implementation, asserts that they decode correctly, and returns the frames.
fn generate_verified_method_frames(rng: &mut Rng) -> Vec<Vec<u8>> {
    let names: [String; 3] = std::array::from_fn(|_| generate_text(rng));
    let names = names.each_ref().map(String::as_str);
    let flags: [bool; 4] = std::array::from_fn(|_| rng.bool());
    let nowait = rng.bool();
    let delivery_tag = rng.u64(..);

    let mut frames = Vec::new();
    let mut verify_method = |reference_method: AMQPClass, expected_method: Method<'_>, expected_no_wait: bool| {
        let frame = encode_reference_frame(&AMQPFrame::Method(CHANNEL_NUMBER, reference_method));
        let decoded = decode_method_frame(&frame).unwrap();
        assert_eq!(decoded.method, expected_method);
        assert_eq!(decoded.no_wait, expected_no_wait);
        frames.push(frame);
    };
    verify_method(
        AMQPClass::Queue(queue::AMQPMethod::Declare(queue::Declare {
            queue: names[0].into(),
            passive: flags[0],
            durable: flags[1],
            exclusive: flags[2],
            auto_delete: flags[3],
            nowait,
            arguments: FieldTable::default(),
        })),
        Method::QueueDeclare {
            name: names[0],
            passive: flags[0],
            durable: flags[1],
            exclusive: flags[2],
            auto_delete: flags[3],
            arguments: &[],
        },
        nowait,
    );
    verify_method(
        AMQPClass::Exchange(exchange::AMQPMethod::Unbind(exchange::Unbind {
            destination: names[0].into(),
            source: names[1].into(),
            routing_key: names[2].into(),
            nowait,
            arguments: FieldTable::default(),
        })),
        Method::ChangeBinding(BindingChange {
            destination: names[0],
            source: names[1],
            routing_key: names[2],
            arguments: &[],
            is_queue_destination: false,
            is_unbind: true,
        }),
        nowait,
    );
    verify_method(
        AMQPClass::Basic(basic::AMQPMethod::Consume(basic::Consume {
            queue: names[0].into(),
            consumer_tag: names[1].into(),
            no_local: flags[0],
            no_ack: flags[1],
            exclusive: flags[2],
            nowait,
            arguments: FieldTable::default(),
        })),
        Method::Consume {
            queue_name: names[0],
            consumer_tag: names[1],
            no_ack: flags[1],
            exclusive: flags[2],
            arguments: &[],
        },
        nowait,
    );
    verify_method(
        AMQPClass::Basic(basic::AMQPMethod::Publish(basic::Publish {
            exchange: names[0].into(),
            routing_key: names[1].into(),
            mandatory: flags[0],
            immediate: flags[1],
        })),
        Method::Publish { exchange: names[0], routing_key: names[1], mandatory: flags[0], immediate: flags[1] },
        false,
    );
    verify_method(
        AMQPClass::Basic(basic::AMQPMethod::Nack(basic::Nack { delivery_tag, multiple: flags[0], requeue: true })),
        Method::Settle { delivery_tag, multiple: flags[0], settlement: Settlement::RequeueByNack },
        false,
    );
    frames
}

fn has_valid_header_table(frame: &[u8]) -> bool {
    let Ok(properties) = Properties::from_bytes(slice_properties(frame)) else { return false };
    let Some(encoded_table) = properties.get_value(Property::Headers) else { return false };
    table::decode_table(encoded_table).is_ok() && copy_table(encoded_table).is_ok()
}

#[test]
fn reference_methods_are_decoded_and_corrupted_frames_do_not_panic() {
    let rng = &mut Rng::with_seed(3);
    let mut invalid_count = 0;
    for _ in 0..3000 {
        let mut frames = generate_verified_method_frames(rng);
        let (reference_table, _headers) = generate_table(rng, MAX_DEPTH, ValueTypes::All);
        let properties = BasicProperties::default().with_headers(reference_table);
        frames.push(encode_reference_frame(&build_header_frame(0, properties)));
        for mut frame in frames {
            for _ in 0..rng.usize(1..4) {
                let index = rng.usize(..frame.len());
                frame[index] = rng.u8(..);
            }
            if !has_valid_header_table(&frame) && decode_method_frame(&frame).is_none() {
                invalid_count += 1;
            }
        }
    }
    // Both the error paths and the success paths must have been exercised.
    assert!((6000..17_000).contains(&invalid_count), "{invalid_count} of 18000 corrupted frames were invalid");
}

#[test]
fn deeply_nested_table_is_an_error_and_does_not_overflow_the_stack() {
    let mut nested_table = Vec::new();
    for _ in 0..5000 {
        let mut outer_table = b"\x01kF".to_vec();
        outer_table.put_long_string(&nested_table);
        nested_table = outer_table;
    }
    assert_eq!(table::decode_table(&nested_table).unwrap_err().reply_code, 406);
}
