//! Message bodies and attributes: validation, MD5 checksums, and conversion to and from headers.

use std::{borrow::Cow, collections::BTreeMap};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use bytes::Bytes;
use md5::{Digest, Md5};
use serde::{Deserialize, Serialize};
use siding::{Content, Envelope, Header, Headers, limits::MAX_HEADER_BYTES};

use super::input::AttributeInput;
use crate::{
    protocol::aws::error::{AwsError, Result},
    protocol::aws::xml::is_xml_character,
    util::json::to_json,
};

const ENVELOPE_PROTOCOL: &str = "sqs";
const MAX_ATTRIBUTES: usize = 10;
/// Marks a body that was encoded because it is not valid SQS text.
pub const ENCODING_ATTRIBUTE: &str = "siding.encoding";
/// Contains the headers whose names are not valid attribute names.
const OTHER_HEADERS_ATTRIBUTE: &str = "siding.headers";
const JSON_TYPE: &str = "String.json";

/// Returns whether `text` is valid as a message body or a string attribute: not empty, with only XML characters.
pub fn is_valid_text(text: &str) -> bool {
    // Branchless fast path: a forbidden character is either a control character or starts with the byte 0xef.
    let has_only_safe_bytes =
        text.bytes().fold(true, |has_only_safe_bytes, byte| has_only_safe_bytes & (0x20..0xef).contains(&byte));
    !text.is_empty() && (has_only_safe_bytes || text.chars().all(is_xml_character))
}

/// An MD5 digest in hexadecimal.
#[derive(Clone, Copy)]
pub struct Checksum([u8; 32]);

impl Checksum {
    fn from_hasher(hasher: Md5) -> Self {
        let mut text = [0; 32];
        hex::encode_to_slice(hasher.finalize(), &mut text).expect("an MD5 digest is 16 bytes");
        Self(text)
    }

    pub fn from_bytes(bytes: &[u8]) -> Self {
        Self::from_hasher(Md5::new_with_prefix(bytes))
    }

    /// Returns `None` if there are no attributes. The hashed encoding is Amazon's, because SDKs verify the digest.
    pub fn from_attributes(attributes: &Attributes) -> Option<Self> {
        fn hash_with_length(hasher: &mut Md5, bytes: &[u8]) {
            hasher.update((bytes.len() as u32).to_be_bytes());
            hasher.update(bytes);
        }

        if attributes.is_empty() {
            return None;
        }
        let mut hasher = Md5::new();
        for (name, Attribute { data_type, value }) in attributes {
            let transport_type: u8 = if data_type.starts_with("Binary") { 2 } else { 1 };
            hash_with_length(&mut hasher, name.as_bytes());
            hash_with_length(&mut hasher, data_type.as_bytes());
            hasher.update([transport_type]);
            hash_with_length(&mut hasher, value);
        }
        Some(Self::from_hasher(hasher))
    }

    pub fn as_str(&self) -> &str {
        std::str::from_utf8(&self.0).expect("hexadecimal digits are ASCII")
    }
}

pub struct Attribute {
    pub data_type: String,
    /// UTF-8, unless the type is `Binary`.
    pub value: Bytes,
}

pub type Attributes = BTreeMap<String, Attribute>;

/// Returns the number of bytes that `attributes` add to the message size.
pub fn sum_attribute_sizes(attributes: &Attributes) -> usize {
    attributes.iter().map(|(name, attribute)| name.len() + attribute.data_type.len() + attribute.value.len()).sum()
}

/// The SQS-specific metadata that is stored in a message's envelope.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SqsMetadata {
    /// The data types that have a custom suffix, by attribute name.
    #[serde(rename = "types")]
    custom_types: BTreeMap<String, String>,
    #[serde(rename = "trace")]
    pub trace_header: Option<String>,
}

impl SqsMetadata {
    pub fn from_content(content: &Content) -> Self {
        let envelope = content.get_meta().envelope.as_ref().filter(|envelope| envelope.protocol == ENVELOPE_PROTOCOL);
        envelope.and_then(|envelope| serde_json::from_slice(&envelope.data).ok()).unwrap_or_default()
    }
}

fn is_valid_attribute_name(name: &str) -> bool {
    let lowercase_name = name.to_ascii_lowercase();
    name.chars().count() <= 256
        && name.chars().all(|character| character.is_alphanumeric() || "_-.".contains(character))
        && name.split('.').all(|part| !part.is_empty())
        && !lowercase_name.starts_with("aws.")
        && !lowercase_name.starts_with("amazon.")
}

/// Returns the number `text` as SQS returns it: with no exponent and no redundant zeros. Returns `None` if it is not a
/// number, has over 38 significant digits, or is out of range.
fn normalize_number(text: &str) -> Option<String> {
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let exponent = exponent.parse::<i16>().ok()?;
    let unsigned = mantissa.strip_prefix(['-', '+']).unwrap_or(mantissa);
    let (integer_part, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let digits = [integer_part, fraction].concat();
    let significant = digits.trim_matches('0');
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) || significant.len() > 38 {
        return None;
    }
    if significant.is_empty() {
        return Some("0".to_owned());
    }
    let leading_zero_count = digits.len() - digits.trim_start_matches('0').len();
    // The position of the decimal point, relative to the first significant digit.
    let point_offset = integer_part.len() as isize + isize::from(exponent) - leading_zero_count as isize;
    let point_distance = point_offset.unsigned_abs();
    let magnitude = match point_offset {
        ..-127 | 128.. => return None,
        ..=0 => format!("0.{}{significant}", "0".repeat(point_distance)),
        _ if point_distance >= significant.len() => {
            format!("{significant}{}", "0".repeat(point_distance - significant.len()))
        }
        _ => format!("{}.{}", &significant[..point_distance], &significant[point_distance..]),
    };
    Some(if mantissa.starts_with('-') { format!("-{magnitude}") } else { magnitude })
}

pub fn parse_attributes(inputs: Option<BTreeMap<String, AttributeInput>>) -> Result<Attributes> {
    let inputs = inputs.unwrap_or_default();
    if inputs.len() > MAX_ATTRIBUTES {
        return Err(AwsError::invalid_value(format_args!(
            "Number of message attributes [{}] exceeds the allowed maximum [10].",
            inputs.len()
        )));
    }
    let mut attributes = Attributes::new();
    for (name, input) in inputs {
        let attribute = parse_attribute(&name, input)?;
        attributes.insert(name, attribute);
    }
    Ok(attributes)
}

fn parse_attribute(name: &str, attribute: AttributeInput) -> Result<Attribute> {
    let build_error =
        |reason: &str| AwsError::invalid_value(format_args!("The message attribute {name:.256?} {reason}."));
    if !is_valid_attribute_name(name) {
        return Err(build_error(
            "has an invalid name: use up to 256 letters, digits, `_`, `-` and single inner dots, and no `AWS.` or `Amazon.` prefix",
        ));
    }
    if [attribute.string_list_values, attribute.binary_list_values].iter().flatten().any(|list| !list.is_empty()) {
        return Err(build_error("has StringListValues or BinaryListValues, which SQS does not support"));
    }
    let has_string = attribute.string_value.as_ref().is_some_and(|text| !text.is_empty());
    if has_string && attribute.binary_value.as_ref().is_some_and(|bytes| !bytes.0.is_empty()) {
        return Err(build_error("has both a StringValue and a BinaryValue"));
    }
    let data_type = attribute
        .data_type
        .filter(|data_type| data_type.chars().count() <= 256 && is_valid_text(data_type))
        .unwrap_or_default();
    let value = match (data_type.split('.').next(), attribute.string_value, attribute.binary_value) {
        (Some("Binary"), _, Some(bytes)) if !bytes.0.is_empty() => bytes.0,
        (Some("Number"), Some(text), _) if normalize_number(&text).is_some() => text.into(),
        (Some("String"), Some(text), _) if is_valid_text(&text) => text.into(),
        (Some("Number"), Some(_), _) => return Err(build_error("must be a number of at most 38 digits")),
        (Some("String" | "Number" | "Binary"), ..) => {
            return Err(build_error("must contain a non-empty value of its type, with no invalid characters"));
        }
        _ => return Err(build_error("has an invalid type: it must start with String, Number or Binary")),
    };
    Ok(Attribute { data_type, value })
}

/// Stores `attributes` as headers of `content`, and their custom types and `trace_header` in its envelope.
pub fn attach_attributes(content: &mut Content, attributes: Attributes, trace_header: Option<String>) {
    let mut metadata = SqsMetadata { custom_types: BTreeMap::new(), trace_header };
    for (name, Attribute { data_type, value }) in attributes {
        let text = String::from_utf8_lossy(&value);
        let header = match data_type.split('.').next() {
            Some("Binary") => Header::Bytes(value.clone()),
            Some("Number") => {
                let number = normalize_number(&text).unwrap_or_default();
                number.parse().map_or(Header::Decimal(number), Header::Int)
            }
            _ => Header::Text(text.into_owned()),
        };
        if data_type.contains('.') {
            metadata.custom_types.insert(name.clone(), data_type);
        }
        content.get_meta_mut().headers.insert(name, header);
    }
    // The envelope also exempts the message from the engine's header limit, which is lower than SQS's.
    if metadata != SqsMetadata::default() || content.get_meta().get_header_bytes() > MAX_HEADER_BYTES {
        content.get_meta_mut().envelope =
            Some(Envelope { protocol: ENVELOPE_PROTOCOL.into(), data: to_json(&metadata).into() });
    }
}

/// JSON allows U+FFFE and U+FFFF unescaped, but XML does not allow them at all.
fn build_json_attribute(value: &impl Serialize) -> Attribute {
    let text = serde_json::to_string(value)
        .expect("headers serialize to JSON")
        .replace('\u{fffe}', "\\ufffe")
        .replace('\u{ffff}', "\\uffff");
    Attribute { data_type: JSON_TYPE.into(), value: text.into() }
}

/// Converts the headers of `content` to attributes. A value that has no SQS type is encoded as JSON.
pub fn build_attributes(content: &Content) -> Attributes {
    let mut custom_types = SqsMetadata::from_content(content).custom_types;
    let mut attributes = Attributes::new();
    let mut other_headers = Headers::new();
    for (name, header) in content.get_headers() {
        if !is_valid_attribute_name(name) {
            other_headers.insert(name.clone(), header.clone());
            continue;
        }
        let mut build_attribute = |base_type: &str, value| Attribute {
            data_type: custom_types.remove(name).unwrap_or_else(|| base_type.into()),
            value,
        };
        let attribute = match header {
            Header::Int(_) | Header::Float(_) | Header::Decimal(_) => match normalize_number(&header.to_string()) {
                Some(number) => build_attribute("Number", number.into()),
                None => build_json_attribute(header),
            },
            Header::Text(text) if is_valid_text(text) => build_attribute("String", text.clone().into()),
            Header::Bytes(bytes) if !bytes.is_empty() => build_attribute("Binary", bytes.clone()),
            _ => build_json_attribute(header),
        };
        attributes.insert(name.clone(), attribute);
    }
    if !other_headers.is_empty() {
        attributes.insert(OTHER_HEADERS_ATTRIBUTE.to_owned(), build_json_attribute(&other_headers));
    }
    attributes
}

/// Returns the body as SQS text. A body that is empty, binary or has forbidden characters becomes an owned `data:` URL.
pub fn encode_body(content: &Content) -> Cow<'_, str> {
    match content.text() {
        Ok(text) if is_valid_text(text) => text.into(),
        _ => format!("data:application/octet-stream;base64,{}", BASE64_STANDARD.encode(content.body())).into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn normalize_number_removes_exponent_and_redundant_zeros() {
        let cases = [
            ("1.50", "1.5"),
            (".5", "0.5"),
            ("0.000", "0"),
            ("100", "100"),
            ("-007.0", "-7"),
            ("12e-4", "0.0012"),
            ("1E2", "100"),
        ];
        for (text, expected) in cases {
            assert_eq!(normalize_number(text).as_deref(), Some(expected));
        }
        assert!(["", ".", "1e999", "1x", "--1", &"1".repeat(39)].iter().all(|text| normalize_number(text).is_none()));
    }

    #[test]
    fn attribute_checksum_matches_amazon() {
        let build_entry = |name: &str, data_type: &str, value: &'static str| {
            (name.to_owned(), Attribute { data_type: data_type.into(), value: value.into() })
        };
        let compute_checksum =
            |attributes: Attributes| Checksum::from_attributes(&attributes).unwrap().as_str().to_owned();
        assert_eq!(compute_checksum([build_entry("Foo", "String", "Bar")].into()), "ae7155c6026991b6d54b11589678bf9c");
        assert_eq!(
            compute_checksum([build_entry("testname", "Binary", "123")].into()),
            "4969dd151b0a6c8b619ebb802f76e035"
        );
    }
}
