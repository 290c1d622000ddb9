//! Field tables, and the conversion between their values and headers.

use bytes::{BufMut, Bytes};
use siding::{Header, Headers, Timestamp, limits::MAX_HEADER_DEPTH};

use super::{Reader, Writer};
use crate::protocol::amqp::error::{AmqpError, Result};

/// The start of the year 9999, in seconds since the epoch.
const TIMESTAMP_LIMIT_SECONDS: u64 = 253_370_764_800;

/// An entry of an encoded table.
pub struct EncodedEntry<'a> {
    pub key: &'a [u8],
    value: EncodedValue<'a>,
}

#[derive(Clone, Copy)]
struct EncodedValue<'a> {
    type_tag: u8,
    /// The value without its length prefix.
    bytes: &'a [u8],
}

/// Splits `table` into its entries, without decoding their values.
pub fn split_entries(table: &[u8]) -> Result<Vec<EncodedEntry<'_>>> {
    let mut reader = Reader(table);
    let mut entries = Vec::new();
    while !reader.is_empty() {
        entries.push(EncodedEntry { key: reader.read_short_string()?, value: read_value(&mut reader)? });
    }
    Ok(entries)
}

fn read_value<'a>(reader: &mut Reader<'a>) -> Result<EncodedValue<'a>> {
    let type_tag = reader.read_u8()?;
    let bytes = match type_tag {
        b'V' => &[],
        b't' | b'b' | b'B' => reader.read_bytes(1)?,
        b's' | b'u' => reader.read_bytes(2)?,
        b'I' | b'i' | b'f' => reader.read_bytes(4)?,
        b'D' => reader.read_bytes(5)?,
        b'l' | b'L' | b'd' | b'T' => reader.read_bytes(8)?,
        b'S' | b'x' | b'A' | b'F' => reader.read_long_string()?,
        _ => {
            return Err(AmqpError::internal_error(format_args!(
                "a table has a value of the unknown type {:?}",
                char::from(type_tag)
            )));
        }
    };
    Ok(EncodedValue { type_tag, bytes })
}

/// Decodes the entries of `table`. If a key is repeated, its first value is used.
pub fn decode_table(table: &[u8]) -> Result<Headers> {
    decode_nested_table(table, 1)
}

fn decode_nested_table(table: &[u8], depth: usize) -> Result<Headers> {
    let mut reader = Reader(table);
    let mut headers = Headers::new();
    while !reader.is_empty() {
        let key = String::from_utf8_lossy(reader.read_short_string()?).into_owned();
        let value = decode_value(&mut reader, depth)?;
        headers.entry(key).or_insert(value);
    }
    Ok(headers)
}

fn decode_array(array: &[u8], depth: usize) -> Result<Vec<Header>> {
    let mut reader = Reader(array);
    let mut items = Vec::new();
    while !reader.is_empty() {
        items.push(decode_value(&mut reader, depth)?);
    }
    Ok(items)
}

fn decode_value(reader: &mut Reader<'_>, depth: usize) -> Result<Header> {
    if depth > MAX_HEADER_DEPTH {
        return Err(AmqpError::precondition_failed(format_args!(
            "a table is nested more than {MAX_HEADER_DEPTH} levels deep"
        )));
    }
    let EncodedValue { type_tag, bytes } = read_value(reader)?;
    let mut value = Reader(bytes);
    Ok(match type_tag {
        b'V' => Header::Null,
        b't' => Header::Bool(value.read_u8()? != 0),
        b'b' => Header::Int(value.read_u8()?.cast_signed().into()),
        b'B' => Header::Int(value.read_u8()?.into()),
        b's' => Header::Int(value.read_u16()?.cast_signed().into()),
        b'u' => Header::Int(value.read_u16()?.into()),
        b'I' => Header::Int(value.read_u32()?.cast_signed().into()),
        b'i' => Header::Int(value.read_u32()?.into()),
        b'l' | b'L' => Header::Int(value.read_u64()?.cast_signed()),
        b'f' => convert_float(f32::from_bits(value.read_u32()?).into())?,
        b'd' => convert_float(f64::from_bits(value.read_u64()?))?,
        b'D' => Header::Decimal(format_decimal(value.read_u8()?.into(), value.read_u32()?.cast_signed())),
        b'T' => convert_timestamp(value.read_u64()?),
        b'S' if let Ok(text) = std::str::from_utf8(bytes) => text.into(),
        b'S' | b'x' => Bytes::copy_from_slice(bytes).into(),
        b'A' => Header::List(decode_array(bytes, depth + 1)?),
        // `read_value` accepts no other type than `F`.
        _ => Header::Table(decode_nested_table(bytes, depth + 1)?),
    })
}

/// Headers must be representable in JSON, so an infinity becomes text.
fn convert_float(number: f64) -> Result<Header> {
    if number.is_nan() {
        return Err(AmqpError::internal_error("a table has a floating-point value that is NaN"));
    }
    Ok(if number.is_infinite() { Header::Text(number.to_string()) } else { Header::Float(number) })
}

/// Clients often send milliseconds instead of seconds, so a value that is out of range is kept as a number.
fn convert_timestamp(seconds: u64) -> Header {
    if seconds < TIMESTAMP_LIMIT_SECONDS {
        Timestamp::from_micros(seconds.cast_signed() * 1_000_000).into()
    } else {
        Header::Decimal(seconds.to_string())
    }
}

/// Formats `mantissa` with `scale` digits after the decimal point.
fn format_decimal(scale: usize, mantissa: i32) -> String {
    let digits = format!("{:0>width$}", mantissa.unsigned_abs(), width = scale + 1);
    let (integer_part, fraction) = digits.split_at(digits.len() - scale);
    let sign = if mantissa < 0 { "-" } else { "" };
    let decimal_point = if scale > 0 { "." } else { "" };
    format!("{sign}{integer_part}{decimal_point}{fraction}")
}

/// Returns `None` if `text` does not fit AMQP's decimal type, which is an 8-bit scale and a 32-bit mantissa.
fn encode_decimal(text: &str) -> Option<[u8; 5]> {
    let (integer_part, fraction) = text.split_once('.').unwrap_or((text, ""));
    let scale = u8::try_from(fraction.len()).ok()?;
    let mantissa: i32 = [integer_part, fraction].concat().parse().ok()?;
    let mut encoded = [scale; 5];
    encoded[1..].copy_from_slice(&mantissa.to_be_bytes());
    Some(encoded)
}

/// Appends `entries` to `output`. Their table must have passed [`decode_table`], which bounds the recursion depth.
pub fn copy_entries(entries: &[EncodedEntry<'_>], output: &mut Vec<u8>) -> Result<()> {
    for entry in entries {
        output.put_u8(entry.key.len() as u8);
        output.put_slice(entry.key);
        copy_value(entry.value, output)?;
    }
    Ok(())
}

/// Replaces the type `L`, which py-amqp writes and other clients cannot read, with `l`.
fn copy_value(EncodedValue { type_tag, bytes }: EncodedValue<'_>, output: &mut Vec<u8>) -> Result<()> {
    output.put_u8(if type_tag == b'L' { b'l' } else { type_tag });
    match type_tag {
        b'A' => output.put_length_prefixed(|output| copy_array(bytes, output))?,
        b'F' => output.put_length_prefixed(|output| copy_entries(&split_entries(bytes)?, output))?,
        b'S' | b'x' => output.put_long_string(bytes),
        _ => output.put_slice(bytes),
    }
    Ok(())
}

fn copy_array(array: &[u8], output: &mut Vec<u8>) -> Result<()> {
    let mut reader = Reader(array);
    while !reader.is_empty() {
        copy_value(read_value(&mut reader)?, output)?;
    }
    Ok(())
}

/// Appends the entries of a table, without its length prefix.
pub fn encode_table(headers: &Headers, output: &mut impl Writer) {
    for (key, header) in headers {
        encode_entry(key, header, output);
    }
}

pub fn encode_entry(key: &str, header: &Header, output: &mut impl Writer) {
    output.put_short_string(key);
    encode_value(header, output);
}

/// Integers are encoded as `l`, the only width that every client decodes correctly.
fn encode_value(header: &Header, output: &mut impl Writer) {
    let mut put_fixed_size = |type_tag: u8, bytes: &[u8]| {
        output.put_u8(type_tag);
        output.put_slice(bytes);
    };
    match header {
        Header::Null => put_fixed_size(b'V', &[]),
        Header::Bool(flag) => put_fixed_size(b't', &[u8::from(*flag)]),
        Header::Int(number) => put_fixed_size(b'l', &number.to_be_bytes()),
        Header::Float(number) => put_fixed_size(b'd', &number.to_be_bytes()),
        Header::Timestamp(time) => put_fixed_size(b'T', &time.as_secs().max(0).to_be_bytes()),
        Header::Decimal(text) if let Some(encoded) = encode_decimal(text) => put_fixed_size(b'D', &encoded),
        Header::Text(text) | Header::Decimal(text) => {
            output.put_u8(b'S');
            output.put_long_string(text.as_bytes());
        }
        Header::Bytes(bytes) => {
            output.put_u8(b'x');
            output.put_long_string(bytes);
        }
        Header::List(items) => {
            output.put_u8(b'A');
            output.put_length_prefixed(|output| items.iter().for_each(|item| encode_value(item, output)));
        }
        Header::Table(table) => {
            output.put_u8(b'F');
            output.put_length_prefixed(|output| encode_table(table, output));
        }
    }
}
