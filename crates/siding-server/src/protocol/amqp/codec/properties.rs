//! The properties in a content header.

use bytes::BufMut;

use super::{Reader, Writer};
use crate::protocol::amqp::error::{AmqpError, Result};

/// The properties of the basic class, in wire order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Property {
    ContentType,
    ContentEncoding,
    Headers,
    DeliveryMode,
    Priority,
    CorrelationId,
    ReplyTo,
    Expiration,
    MessageId,
    Timestamp,
    Type,
    UserId,
    AppId,
    ClusterId,
}

const PROPERTY_COUNT: usize = Property::ClusterId as usize + 1;
/// The bits of the property flags that correspond to no property.
const UNUSED_FLAGS: u16 = 0b11;

/// The value of each property that is present, without its length prefix.
#[derive(Clone, Copy, Default)]
pub struct Properties<'a>([Option<&'a [u8]>; PROPERTY_COUNT]);

enum Encoding {
    ShortString,
    LongString,
    FixedSize(usize),
}

fn get_encoding(index: usize) -> Encoding {
    match index {
        _ if index == Property::Headers as usize => Encoding::LongString,
        _ if index == Property::DeliveryMode as usize || index == Property::Priority as usize => Encoding::FixedSize(1),
        _ if index == Property::Timestamp as usize => Encoding::FixedSize(8),
        _ => Encoding::ShortString,
    }
}

/// Returns the flag that marks the property at `index` as present. The first property has the most significant bit.
fn get_presence_flag(index: usize) -> u16 {
    0x8000 >> index
}

impl<'a> Properties<'a> {
    pub fn from_bytes(encoded: &'a [u8]) -> Result<Self> {
        let mut reader = Reader(encoded);
        let flags = reader.read_u16()?;
        if flags & UNUSED_FLAGS != 0 {
            return Err(AmqpError::frame_error(format_args!(
                "the property flags {flags:#06x} include a property that the basic class does not have"
            )));
        }
        let mut properties = Self::default();
        for (index, value) in properties.0.iter_mut().enumerate() {
            if flags & get_presence_flag(index) != 0 {
                *value = Some(match get_encoding(index) {
                    Encoding::ShortString => reader.read_short_string()?,
                    Encoding::LongString => reader.read_long_string()?,
                    Encoding::FixedSize(byte_count) => reader.read_bytes(byte_count)?,
                });
            }
        }
        reader.expect_end()?;
        Ok(properties)
    }

    pub fn to_bytes(self) -> Vec<u8> {
        let iter_present = || self.0.iter().enumerate().filter_map(|(index, value)| Some((index, (*value)?)));
        let max_values_size: usize = iter_present().map(|(_, value)| size_of::<u32>() + value.len()).sum();
        let mut encoded = Vec::with_capacity(size_of::<u16>() + max_values_size);
        encoded.put_u16(iter_present().map(|(index, _)| get_presence_flag(index)).sum());
        for (index, value) in iter_present() {
            match get_encoding(index) {
                Encoding::ShortString => {
                    encoded.put_u8(value.len() as u8);
                    encoded.put_slice(value);
                }
                Encoding::LongString => encoded.put_long_string(value),
                Encoding::FixedSize(_) => encoded.put_slice(value),
            }
        }
        encoded
    }

    pub fn get_value(&self, property: Property) -> Option<&'a [u8]> {
        self.0[property as usize]
    }

    pub fn set_value(&mut self, property: Property, value: Option<&'a [u8]>) {
        self.0[property as usize] = value;
    }
}
