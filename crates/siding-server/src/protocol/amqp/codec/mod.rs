//! The wire format of AMQP 0-9-1. Decoded values borrow from the input.

#[cfg(test)]
mod cross_check;
pub mod method;
pub mod properties;
pub mod table;

use bytes::{BufMut, BytesMut};
use method::{DecodedMethod, MethodId};

use super::error::{AmqpError, Result};

pub const PROTOCOL_HEADER: &[u8; 8] = b"AMQP\x00\x00\x09\x01";
pub const METHOD_FRAME: u8 = 1;
pub const HEADER_FRAME: u8 = 2;
pub const BODY_FRAME: u8 = 3;
pub const HEARTBEAT_FRAME: u8 = 8;
pub const CONNECTION_CLASS: u16 = 10;
pub const BASIC_CLASS: u16 = 60;
pub const MAX_SHORT_STRING_BYTES: usize = 255;
const FRAME_END: u8 = 0xce;
/// The size of a frame without its payload.
const FRAME_OVERHEAD_BYTES: usize = 8;
/// The size of a content header's fields before the properties: class, weight and body size.
const CONTENT_HEADER_PREFIX_BYTES: usize = 12;

/// Returns the size of the content header frame for the encoded `properties`. The protocol cannot split that frame.
pub fn get_header_frame_size(properties: &[u8]) -> usize {
    FRAME_OVERHEAD_BYTES + CONTENT_HEADER_PREFIX_BYTES + properties.len()
}

pub struct Frame<'a> {
    pub frame_type: u8,
    pub channel_number: u16,
    pub payload: &'a [u8],
}

impl<'a> Frame<'a> {
    /// Removes the first frame from `input`, or returns `None` if it is incomplete. An oversized frame is an error as
    /// soon as its size has arrived.
    pub fn decode_next(input: &mut &'a [u8], max_payload_size: usize) -> Result<Option<Self>> {
        let Some((prefix, after_prefix)) = input.split_first_chunk::<7>() else { return Ok(None) };
        let [frame_type, channel_high, channel_low, size_bytes @ ..] = *prefix;
        let payload_size = u32::from_be_bytes(size_bytes) as usize;
        if payload_size > max_payload_size {
            return Err(AmqpError::frame_error(format_args!(
                "a frame payload of {payload_size} bytes exceeds the limit of {max_payload_size}"
            )));
        }
        let Some((payload, [end_byte, remaining @ ..])) = after_prefix.split_at_checked(payload_size) else {
            return Ok(None);
        };
        if *end_byte != FRAME_END {
            return Err(AmqpError::frame_error(format_args!(
                "the frame end byte is {end_byte:#04x}, but must be {FRAME_END:#04x}"
            )));
        }
        *input = remaining;
        Ok(Some(Self { frame_type, channel_number: u16::from_be_bytes([channel_high, channel_low]), payload }))
    }

    /// Returns the method that the frame belongs to. Content from a client always belongs to basic.publish.
    pub fn get_method_id(&self) -> MethodId {
        match (self.frame_type, self.payload) {
            (METHOD_FRAME, &[class_high, class_low, method_high, method_low, ..]) => {
                (u16::from_be_bytes([class_high, class_low]), u16::from_be_bytes([method_high, method_low]))
            }
            (HEADER_FRAME | BODY_FRAME, _) => method::PUBLISH,
            _ => method::NONE,
        }
    }

    pub fn decode_method(&self) -> Result<DecodedMethod<'a>> {
        let mut fields = Reader(self.payload);
        fields.read_bytes(method::ID_BYTES)?;
        method::decode_method(self.get_method_id(), fields)
    }
}

/// Reads fields from the front of a byte slice.
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn read_bytes(&mut self, byte_count: usize) -> Result<&'a [u8]> {
        self.0.split_off(..byte_count).ok_or_else(|| {
            AmqpError::frame_error(format_args!("a field needs {byte_count} bytes, but only {} remain", self.0.len()))
        })
    }

    fn read_array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.read_bytes(N)?.try_into().expect("read_bytes returns N bytes"))
    }

    pub fn read_u8(&mut self) -> Result<u8> {
        self.read_array().map(u8::from_be_bytes)
    }

    pub fn read_u16(&mut self) -> Result<u16> {
        self.read_array().map(u16::from_be_bytes)
    }

    pub fn read_u32(&mut self) -> Result<u32> {
        self.read_array().map(u32::from_be_bytes)
    }

    pub fn read_u64(&mut self) -> Result<u64> {
        self.read_array().map(u64::from_be_bytes)
    }

    /// Reads one byte as `N` flags, starting at the least significant bit.
    pub fn read_flags<const N: usize>(&mut self) -> Result<[bool; N]> {
        let bits = self.read_u8()?;
        Ok(std::array::from_fn(|index| (bits >> index) & 1 == 1))
    }

    pub fn read_flag(&mut self) -> Result<bool> {
        let [flag] = self.read_flags()?;
        Ok(flag)
    }

    pub fn read_short_string(&mut self) -> Result<&'a [u8]> {
        let byte_count = self.read_u8()?;
        self.read_bytes(byte_count.into())
    }

    pub fn read_long_string(&mut self) -> Result<&'a [u8]> {
        let byte_count = self.read_u32()?;
        self.read_bytes(byte_count as usize)
    }

    /// Reads a short string that must be UTF-8.
    pub fn read_name(&mut self) -> Result<&'a str> {
        let name = self.read_short_string()?;
        std::str::from_utf8(name)
            .map_err(|_| AmqpError::frame_error(format_args!("the name '{}' is not valid UTF-8", name.escape_ascii())))
    }

    pub fn expect_end(self) -> Result<()> {
        if !self.is_empty() {
            return Err(AmqpError::frame_error(format_args!(
                "a frame has {} bytes after its last field",
                self.0.len()
            )));
        }
        Ok(())
    }
}

/// Appends fields and frames to a buffer.
pub trait Writer: BufMut + AsMut<[u8]> + Sized {
    /// Truncates `text` to [`MAX_SHORT_STRING_BYTES`].
    fn put_short_string(&mut self, text: &str) {
        let text = &text[..text.floor_char_boundary(MAX_SHORT_STRING_BYTES)];
        self.put_u8(text.len() as u8);
        self.put_slice(text.as_bytes());
    }

    fn put_long_string(&mut self, bytes: &[u8]) {
        self.put_u32(bytes.len() as u32);
        self.put_slice(bytes);
    }

    /// Appends the output of `write_content`, preceded by its 32-bit length, and returns the function's result.
    fn put_length_prefixed<T>(&mut self, write_content: impl FnOnce(&mut Self) -> T) -> T {
        self.put_u32(0);
        let content_start = self.as_mut().len();
        let result = write_content(self);
        let buffer = self.as_mut();
        let content_size = (buffer.len() - content_start) as u32;
        buffer[content_start - size_of::<u32>()..content_start].copy_from_slice(&content_size.to_be_bytes());
        result
    }

    fn put_frame(&mut self, frame_type: u8, channel_number: u16, write_payload: impl FnOnce(&mut Self)) {
        let [channel_high, channel_low] = channel_number.to_be_bytes();
        self.put_slice(&[frame_type, channel_high, channel_low]);
        self.put_length_prefixed(write_payload);
        self.put_u8(FRAME_END);
    }

    fn put_method_id(&mut self, (class_id, method_number): MethodId) {
        self.put_u32((u32::from(class_id) << 16) | u32::from(method_number));
    }

    fn put_method(&mut self, channel_number: u16, method_id: MethodId, write_fields: impl FnOnce(&mut Self)) {
        self.put_frame(METHOD_FRAME, channel_number, |payload| {
            payload.put_method_id(method_id);
            write_fields(payload);
        });
    }

    /// Appends connection.close for channel 0, and channel.close for any other channel.
    fn put_close(&mut self, channel_number: u16, error: &AmqpError, failed_method_id: MethodId) {
        let method_id = if channel_number == 0 { method::CONNECTION_CLOSE } else { method::CHANNEL_CLOSE };
        self.put_method(channel_number, method_id, |fields| {
            fields.put_u16(error.reply_code);
            fields.put_short_string(&error.reply_text);
            fields.put_method_id(failed_method_id);
        });
    }

    /// Splits `body` to fit `frame_max`. The caller checks `properties` with [`get_header_frame_size`].
    fn put_content(&mut self, channel_number: u16, properties: &[u8], body: &[u8], frame_max: usize) {
        self.put_frame(HEADER_FRAME, channel_number, |header| {
            // The class is followed by a 16-bit weight of zero.
            header.put_u32(u32::from(BASIC_CLASS) << 16);
            header.put_u64(body.len() as u64);
            header.put_slice(properties);
        });
        for chunk in body.chunks(frame_max - FRAME_OVERHEAD_BYTES) {
            self.put_frame(BODY_FRAME, channel_number, |payload| payload.put_slice(chunk));
        }
    }
}

impl Writer for BytesMut {}
impl Writer for Vec<u8> {}
