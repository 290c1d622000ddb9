//! A minimal HTTP/1.1 client: one request at a time on a keep-alive connection.

use std::net::SocketAddr;

use anyhow::{Result, anyhow, ensure};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

pub struct Connection {
    stream: TcpStream,
    read_buffer: Vec<u8>,
}

pub struct Response<'a> {
    pub status: u16,
    pub body: &'a [u8],
}

struct ResponseHead {
    status: u16,
    body_offset: usize,
    /// `None` if the body is chunked.
    body_length: Option<usize>,
}

impl Connection {
    pub async fn connect_to(address: SocketAddr) -> Result<Self> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        Ok(Self { stream, read_buffer: Vec::with_capacity(4096) })
    }

    /// Sends an encoded request, and returns the response body. A status other than 2xx is an error.
    pub async fn send_request(&mut self, request: &[u8]) -> Result<&[u8]> {
        self.write_request(request).await?;
        let Response { status, body } = self.read_response().await?;
        ensure!(status / 100 == 2, "the server returned status {status}: {:.300}", String::from_utf8_lossy(body));
        Ok(body)
    }

    pub async fn write_request(&mut self, request: &[u8]) -> Result<()> {
        Ok(self.stream.write_all(request).await?)
    }

    pub async fn read_response(&mut self) -> Result<Response<'_>> {
        self.read_buffer.clear();
        let head = loop {
            self.fill_buffer().await?;
            if let Some(head) = parse_head(&self.read_buffer)? {
                break head;
            }
        };
        let body_end = match head.body_length {
            Some(body_length) => {
                self.fill_buffer_to(head.body_offset + body_length).await?;
                head.body_offset + body_length
            }
            None => self.read_chunked_body(head.body_offset).await?,
        };
        Ok(Response { status: head.status, body: &self.read_buffer[head.body_offset..body_end] })
    }

    /// Decodes a chunked body in place, so that it is contiguous from `body_offset`. Returns its end offset.
    async fn read_chunked_body(&mut self, body_offset: usize) -> Result<usize> {
        let mut body_end = body_offset;
        let mut chunk_offset = body_offset;
        loop {
            let parsed = httparse::parse_chunk_size(&self.read_buffer[chunk_offset..]);
            let parsed = parsed.map_err(|error| anyhow!("malformed chunked response: {error}"))?;
            let httparse::Status::Complete((size_line_length, chunk_size)) = parsed else {
                self.fill_buffer().await?;
                continue;
            };
            let data_start = chunk_offset + size_line_length;
            let data_end = data_start + chunk_size as usize;
            chunk_offset = data_end + "\r\n".len();
            self.fill_buffer_to(chunk_offset).await?;
            if chunk_size == 0 {
                return Ok(body_end);
            }
            self.read_buffer.copy_within(data_start..data_end, body_end);
            body_end += chunk_size as usize;
        }
    }

    async fn fill_buffer_to(&mut self, min_length: usize) -> Result<()> {
        while self.read_buffer.len() < min_length {
            self.read_buffer.reserve(min_length - self.read_buffer.len());
            self.fill_buffer().await?;
        }
        Ok(())
    }

    async fn fill_buffer(&mut self) -> Result<()> {
        let byte_count = self.stream.read_buf(&mut self.read_buffer).await?;
        ensure!(byte_count > 0, "the server closed the connection");
        Ok(())
    }
}

/// Returns `None` if `input` does not yet contain the complete status line and headers.
fn parse_head(input: &[u8]) -> Result<Option<ResponseHead>> {
    let mut headers = [httparse::EMPTY_HEADER; 24];
    let mut response = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(body_offset) = response.parse(input)? else { return Ok(None) };
    let status = response.code.unwrap_or_default();
    let body_length = match response.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length")) {
        Some(header) => Some(std::str::from_utf8(header.value)?.parse()?),
        None if status == 204 => Some(0),
        None => None,
    };
    Ok(Some(ResponseHead { status, body_offset, body_length }))
}
