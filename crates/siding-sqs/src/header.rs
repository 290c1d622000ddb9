//! Converts between Siding headers and SQS message attributes.

use aws_sdk_sqs::{primitives::Blob, types::MessageAttributeValue};
use siding::Header;

use crate::error::REQUIRED_FIELDS_ARE_SET;

const JSON_DATA_TYPE: &str = "String.json";

pub fn to_attribute(header: &Header) -> MessageAttributeValue {
    let builder = MessageAttributeValue::builder();
    let builder = match header {
        Header::Text(text) if !text.is_empty() => builder.data_type("String").string_value(text),
        Header::Bytes(bytes) if !bytes.is_empty() => {
            builder.data_type("Binary").binary_value(Blob::new(bytes.to_vec()))
        }
        Header::Int(_) | Header::Float(_) | Header::Decimal(_) => {
            builder.data_type("Number").string_value(header.to_string())
        }
        // SQS has no other data types, and refuses empty values.
        _ => builder.data_type(JSON_DATA_TYPE).set_string_value(serde_json::to_string(header).ok()),
    };
    builder.build().expect(REQUIRED_FIELDS_ARE_SET)
}

pub fn from_attribute(attribute: &MessageAttributeValue) -> Header {
    if let Some(bytes) = attribute.binary_value() {
        return bytes.as_ref().to_vec().into();
    }
    let text = attribute.string_value().unwrap_or_default();
    if attribute.data_type().starts_with("Number") {
        // SQS numbers have up to 38 digits, so any that is not an `i64` stays text to keep its precision.
        return match text.parse() {
            Ok(integer) => Header::Int(integer),
            Err(_) => Header::Decimal(text.to_owned()),
        };
    }
    if attribute.data_type() == JSON_DATA_TYPE {
        // Another producer may use this data type for text that is not valid JSON.
        return serde_json::from_str(text).unwrap_or_else(|_| text.into());
    }
    text.into()
}

/// Returns the number of bytes that an attribute adds to the size of its message: its name, data type and value.
pub fn compute_attribute_size(name: &str, attribute: &MessageAttributeValue) -> usize {
    let value_size = match (attribute.string_value(), attribute.binary_value()) {
        (Some(text), _) => text.len(),
        (None, Some(bytes)) => bytes.as_ref().len(),
        (None, None) => 0,
    };
    name.len() + attribute.data_type().len() + value_size
}
