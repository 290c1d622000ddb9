//! A minimal AMQP 0-9-1 client: one channel, no heartbeats, and frames that can be encoded in advance.

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, BufMut};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use url::Url;

/// A class id in the high 16 bits and a method id in the low 16 bits, as at the start of a method frame's payload.
pub type MethodId = u32;

const fn build_method_id(class_id: u32, method_id: u32) -> MethodId {
    class_id << 16 | method_id
}

const CONNECTION_CLASS: u32 = 10;
const BASIC_CLASS: u32 = 60;

const CONNECTION_START: MethodId = build_method_id(CONNECTION_CLASS, 10);
const CONNECTION_START_OK: MethodId = build_method_id(CONNECTION_CLASS, 11);
const CONNECTION_TUNE: MethodId = build_method_id(CONNECTION_CLASS, 30);
const CONNECTION_TUNE_OK: MethodId = build_method_id(CONNECTION_CLASS, 31);
const CONNECTION_OPEN: MethodId = build_method_id(CONNECTION_CLASS, 40);
const CONNECTION_CLOSE: MethodId = build_method_id(CONNECTION_CLASS, 50);
const CHANNEL_OPEN: MethodId = build_method_id(20, 10);
const CHANNEL_CLOSE: MethodId = build_method_id(20, 40);
pub const EXCHANGE_DECLARE: MethodId = build_method_id(40, 10);
pub const EXCHANGE_DELETE: MethodId = build_method_id(40, 20);
pub const QUEUE_DECLARE: MethodId = build_method_id(50, 10);
pub const QUEUE_BIND: MethodId = build_method_id(50, 20);
pub const QUEUE_DELETE: MethodId = build_method_id(50, 40);
pub const BASIC_QOS: MethodId = build_method_id(BASIC_CLASS, 10);
pub const BASIC_CONSUME: MethodId = build_method_id(BASIC_CLASS, 20);
pub const BASIC_PUBLISH: MethodId = build_method_id(BASIC_CLASS, 40);
pub const BASIC_DELIVER: MethodId = build_method_id(BASIC_CLASS, 60);
pub const BASIC_ACK: MethodId = build_method_id(BASIC_CLASS, 80);
pub const CONFIRM_SELECT: MethodId = build_method_id(85, 10);

const PROTOCOL_HEADER: &[u8] = b"AMQP\0\0\x09\x01";
const METHOD_FRAME: u8 = 1;
const HEADER_FRAME: u8 = 2;
const BODY_FRAME: u8 = 3;
const FRAME_END: u8 = 0xCE;
const FRAME_HEADER_BYTES: usize = 7;
const MAX_FRAME_BYTES: usize = 128 << 10;
/// The channel of all frames except those of the connection class, which use channel 0.
const DATA_CHANNEL: u16 = 1;

#[derive(Clone, Copy)]
pub enum Field<'a> {
    Octet(u8),
    Short(u16),
    Long(u32),
    LongLong(u64),
    ShortString(&'a str),
    LongString(&'a str),
    /// A field table whose values are all long strings.
    Table(&'a [(&'a str, &'a str)]),
}

/// The reserved first field of most methods.
pub const RESERVED: Field<'_> = Field::Short(0);
pub const NO_FLAGS: Field<'_> = Field::Octet(0);
pub const NO_ARGUMENTS: Field<'_> = Field::Table(&[]);

impl Field<'_> {
    fn encode_into(self, buffer: &mut Vec<u8>) {
        match self {
            Self::Octet(value) => buffer.put_u8(value),
            Self::Short(value) => buffer.put_u16(value),
            Self::Long(value) => buffer.put_u32(value),
            Self::LongLong(value) => buffer.put_u64(value),
            Self::ShortString(text) => {
                buffer.put_u8(text.len() as u8);
                buffer.put_slice(text.as_bytes());
            }
            Self::LongString(text) => encode_length_prefixed(buffer, |buffer| buffer.put_slice(text.as_bytes())),
            Self::Table(entries) => encode_length_prefixed(buffer, |buffer| {
                for (name, value) in entries {
                    Self::ShortString(name).encode_into(buffer);
                    buffer.put_u8(b'S');
                    Self::LongString(value).encode_into(buffer);
                }
            }),
        }
    }
}

/// Appends a 32-bit length, followed by the bytes that `encode_payload` appends.
fn encode_length_prefixed(buffer: &mut Vec<u8>, encode_payload: impl FnOnce(&mut Vec<u8>)) {
    let length_offset = buffer.len();
    buffer.put_u32(0);
    let payload_offset = buffer.len();
    encode_payload(buffer);
    let length = (buffer.len() - payload_offset) as u32;
    buffer[length_offset..payload_offset].copy_from_slice(&length.to_be_bytes());
}

fn encode_frame(buffer: &mut Vec<u8>, frame_type: u8, channel: u16, encode_payload: impl FnOnce(&mut Vec<u8>)) {
    buffer.put_u8(frame_type);
    buffer.put_u16(channel);
    encode_length_prefixed(buffer, encode_payload);
    buffer.put_u8(FRAME_END);
}

pub fn encode_method_frame(buffer: &mut Vec<u8>, method: MethodId, fields: &[Field<'_>]) {
    let channel = if method >> 16 == CONNECTION_CLASS { 0 } else { DATA_CHANNEL };
    encode_frame(buffer, METHOD_FRAME, channel, |buffer| {
        buffer.put_u32(method);
        for field in fields {
            field.encode_into(buffer);
        }
    });
}

/// The encoded header frame and body frames that follow `basic.publish`.
pub struct ContentFrames {
    pub bytes: Vec<u8>,
    /// The offset of the first body byte in `bytes`.
    pub body_offset: usize,
}

impl ContentFrames {
    pub fn new(body: &[u8], is_persistent: bool) -> Self {
        const DELIVERY_MODE_FLAG: u16 = 1 << 12;
        const TRANSIENT: u8 = 1;
        const PERSISTENT: u8 = 2;
        let mut bytes = Vec::new();
        encode_frame(&mut bytes, HEADER_FRAME, DATA_CHANNEL, |buffer| {
            buffer.put_u16(BASIC_CLASS as u16);
            // The unused `weight` field.
            buffer.put_u16(0);
            buffer.put_u64(body.len() as u64);
            buffer.put_u16(DELIVERY_MODE_FLAG);
            buffer.put_u8(if is_persistent { PERSISTENT } else { TRANSIENT });
        });
        let body_offset = bytes.len() + FRAME_HEADER_BYTES;
        for chunk in body.chunks(MAX_FRAME_BYTES - FRAME_HEADER_BYTES - 1) {
            encode_frame(&mut bytes, BODY_FRAME, DATA_CHANNEL, |buffer| buffer.put_slice(chunk));
        }
        Self { bytes, body_offset }
    }
}

pub enum Frame<'a> {
    /// A method, with its encoded fields.
    Method(MethodId, &'a [u8]),
    Body(&'a [u8]),
    Other,
}

pub struct Connection {
    stream: TcpStream,
    read_buffer: Vec<u8>,
    /// The number of bytes of `read_buffer` that `parse_frame` has consumed.
    parsed_length: usize,
    /// The bytes that the next `flush_writes` sends.
    pub write_buffer: Vec<u8>,
}

impl Connection {
    /// Authenticates to the virtual host `/`, and opens a channel.
    pub async fn connect_to(url: &Url) -> Result<Self> {
        use Field::{Long, LongString, Short, ShortString};
        let host = url.host_str().context("the AMQP URL has no host")?;
        let stream = TcpStream::connect((host, url.port().unwrap_or(5672))).await?;
        stream.set_nodelay(true)?;
        let mut connection =
            Self { stream, read_buffer: Vec::new(), parsed_length: 0, write_buffer: PROTOCOL_HEADER.to_vec() };
        connection.wait_for_method(CONNECTION_START).await?;

        let sasl_response = match url.password() {
            Some(password) => format!("\0{}\0{password}", url.username()),
            None => "\0guest\0guest".to_owned(),
        };
        let start_fields = [NO_ARGUMENTS, ShortString("PLAIN"), LongString(&sasl_response), ShortString("en_US")];
        connection.buffer_method(CONNECTION_START_OK, &start_fields);
        connection.wait_for_method(CONNECTION_TUNE).await?;

        // The fields are `channel-max`, `frame-max` and `heartbeat`.
        connection.buffer_method(CONNECTION_TUNE_OK, &[Short(DATA_CHANNEL), Long(MAX_FRAME_BYTES as u32), Short(0)]);
        connection.call_method(CONNECTION_OPEN, &[ShortString("/"), ShortString(""), NO_FLAGS]).await?;
        connection.call_method(CHANNEL_OPEN, &[ShortString("")]).await?;
        Ok(connection)
    }

    /// Returns after the broker has processed every frame sent so far.
    pub async fn close_gracefully(mut self) -> Result<()> {
        let close_fields = [Field::Short(200), Field::ShortString(""), Field::Long(0)];
        self.call_method(CHANNEL_CLOSE, &close_fields).await?;
        self.call_method(CONNECTION_CLOSE, &close_fields).await?;
        Ok(())
    }

    pub fn buffer_method(&mut self, method: MethodId, fields: &[Field<'_>]) {
        encode_method_frame(&mut self.write_buffer, method, fields);
    }

    /// Sends `method`, and returns the encoded fields of its response. For every method that this client calls, the id
    /// of the response is `method + 1`.
    pub async fn call_method(&mut self, method: MethodId, fields: &[Field<'_>]) -> Result<Vec<u8>> {
        self.buffer_method(method, fields);
        self.wait_for_method(method + 1).await
    }

    /// Flushes the write buffer, and skips frames until `expected_method` arrives.
    async fn wait_for_method(&mut self, expected_method: MethodId) -> Result<Vec<u8>> {
        self.flush_writes().await?;
        loop {
            match self.parse_frame()? {
                Some(Frame::Method(method, fields)) if method == expected_method => return Ok(fields.to_vec()),
                Some(_) => {}
                None => self.fill_buffer().await?,
            }
        }
    }

    pub async fn flush_writes(&mut self) -> Result<()> {
        self.stream.write_all(&self.write_buffer).await?;
        self.write_buffer.clear();
        Ok(())
    }

    /// Reads more input. It is cancel-safe.
    pub async fn fill_buffer(&mut self) -> Result<()> {
        self.read_buffer.drain(..self.parsed_length);
        self.parsed_length = 0;
        self.read_buffer.reserve(2 * MAX_FRAME_BYTES);
        let byte_count = self.stream.read_buf(&mut self.read_buffer).await?;
        ensure!(byte_count > 0, "the broker closed the connection");
        Ok(())
    }

    /// Returns the next frame, or `None` if it is not completely buffered. A close from the broker is an error.
    pub fn parse_frame(&mut self) -> Result<Option<Frame<'_>>> {
        let unparsed = &self.read_buffer[self.parsed_length..];
        let Some((header, remainder)) = unparsed.split_first_chunk::<FRAME_HEADER_BYTES>() else { return Ok(None) };
        let [frame_type, _, _, length_bytes @ ..] = *header;
        let payload_length = u32::from_be_bytes(length_bytes) as usize;
        let Some([payload @ .., frame_end]) = remainder.get(..=payload_length) else { return Ok(None) };
        ensure!(*frame_end == FRAME_END, "the frame-end octet is {frame_end:#04x}, expected {FRAME_END:#04x}");
        self.parsed_length += FRAME_HEADER_BYTES + payload_length + 1;
        let frame = match frame_type {
            METHOD_FRAME => parse_method(payload)?,
            BODY_FRAME => Frame::Body(payload),
            _ => Frame::Other,
        };
        Ok(Some(frame))
    }
}

fn parse_method(mut payload: &[u8]) -> Result<Frame<'_>> {
    let method = payload.try_get_u32()?;
    if matches!(method, CONNECTION_CLOSE | CHANNEL_CLOSE) {
        let reply_code = payload.try_get_u16()?;
        let reply_text = String::from_utf8_lossy(read_short_string(&mut payload)?);
        bail!("the broker sent a close with reply code {reply_code}: {reply_text}");
    }
    Ok(Frame::Method(method, payload))
}

pub fn read_short_string<'a>(fields: &mut &'a [u8]) -> Result<&'a [u8]> {
    let length = usize::from(fields.try_get_u8()?);
    fields.split_off(..length).with_context(|| format!("a short string of {length} bytes exceeds its frame"))
}
