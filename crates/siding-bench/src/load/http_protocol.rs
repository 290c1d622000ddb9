//! Encodes push, reserve and delete requests for each HTTP-based protocol, and scans their responses.
//!
//! Values are inserted into JSON without escaping: bodies are alphanumeric, and receipts are already JSON text.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use memchr::{memchr, memmem::Finder};
use url::form_urlencoded::byte_serialize;

use super::sigv4::Signer;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum HttpProtocol {
    Rest,
    Native,
    SqsJson,
    SqsQuery,
}

/// The request encoder and response scanner for one queue, on one server, over one protocol.
pub struct QueueCodec {
    protocol: HttpProtocol,
    host: SocketAddr,
    queue_name: String,
    /// The queue's path, or for SQS its `QueueUrl` parameter.
    queue_location: String,
    signer: Option<Signer>,
    /// Finds the text that precedes each receipt in a response.
    receipt_finder: Finder<'static>,
    /// Finds text that occurs only in a response with a failed item.
    failure_finder: Finder<'static>,
}

/// Joins the results of `format_entry`, which gets a 1-based entry id and a value.
fn join_entries(values: &[&str], separator: &str, format_entry: impl Fn(usize, &str) -> String) -> String {
    values.iter().zip(1..).map(|(value, entry_id)| format_entry(entry_id, value)).collect::<Vec<_>>().join(separator)
}

fn encode_form_value(value: &str) -> String {
    byte_serialize(value.as_bytes()).collect()
}

impl QueueCodec {
    pub fn new(protocol: HttpProtocol, host: SocketAddr, queue_name: &str, signer: Option<Signer>) -> Self {
        let queue_url = format!("http://{host}/000000000000/{queue_name}");
        let queue_location = match protocol {
            HttpProtocol::Rest => format!("/queues/{queue_name}"),
            HttpProtocol::Native => format!("/v1/apps/default/queues/{queue_name}"),
            HttpProtocol::SqsJson => queue_url,
            HttpProtocol::SqsQuery => encode_form_value(&queue_url),
        };
        let (receipt_prefix, failure_marker) = match protocol {
            HttpProtocol::Rest => (r#""receiptHandle":""#, r#""error""#),
            HttpProtocol::Native => (r#""receipt":""#, r#""code""#),
            HttpProtocol::SqsJson => (r#""ReceiptHandle":""#, r#""Code""#),
            HttpProtocol::SqsQuery => ("<ReceiptHandle>", "<Code>"),
        };
        Self {
            protocol,
            host,
            queue_name: queue_name.to_owned(),
            queue_location,
            signer,
            receipt_finder: Finder::new(receipt_prefix),
            failure_finder: Finder::new(failure_marker),
        }
    }

    fn encode_request(&self, method_and_path: &str, content_type: &str, extra_headers: &str, body: &str) -> Vec<u8> {
        let host = self.host;
        let content_length = body.len();
        format!(
            "{method_and_path} HTTP/1.1\r\nhost: {host}\r\ncontent-type: {content_type}\r\n{extra_headers}\
             content-length: {content_length}\r\n\r\n{body}"
        )
        .into_bytes()
    }

    /// `action` is the last path segment or the SQS action. `fields` is a form, or JSON members without the braces.
    fn encode_action(&self, action: &str, fields: &str) -> Vec<u8> {
        let location = &self.queue_location;
        match self.protocol {
            HttpProtocol::Rest | HttpProtocol::Native => self.encode_request(
                &format!("POST {location}/{action}"),
                "application/json",
                "",
                &format!("{{{fields}}}"),
            ),
            HttpProtocol::SqsJson => self.encode_sqs_json(action, &format!(r#"{{"QueueUrl":"{location}",{fields}}}"#)),
            HttpProtocol::SqsQuery => {
                let body = format!("Action={action}&Version=2012-11-05&QueueUrl={location}&{fields}");
                self.encode_request("POST /", "application/x-www-form-urlencoded", "", &body)
            }
        }
    }

    fn encode_sqs_json(&self, action: &str, body: &str) -> Vec<u8> {
        const CONTENT_TYPE: &str = "application/x-amz-json-1.0";
        let target = format!("AmazonSQS.{action}");
        let signature_headers = match &self.signer {
            Some(signer) => signer.sign_request(self.host, CONTENT_TYPE, &target, body),
            None => String::new(),
        };
        self.encode_request("POST /", CONTENT_TYPE, &format!("x-amz-target: {target}\r\n{signature_headers}"), body)
    }

    /// Encodes the SQS `action` for one value, or its batch variant for several.
    fn encode_sqs_values(&self, action: &str, field: &str, values: &[&str]) -> Vec<u8> {
        match (self.protocol, values) {
            (HttpProtocol::SqsQuery, [value]) => {
                self.encode_action(action, &format!("{field}={}", encode_form_value(value)))
            }
            (HttpProtocol::SqsQuery, _) => {
                let entries = join_entries(values, "&", |id, value| {
                    let prefix = format!("{action}BatchRequestEntry.{id}");
                    format!("{prefix}.Id={id}&{prefix}.{field}={}", encode_form_value(value))
                });
                self.encode_action(&format!("{action}Batch"), &entries)
            }
            (_, [value]) => self.encode_action(action, &format!(r#""{field}":"{value}""#)),
            _ => {
                let entries = join_entries(values, ",", |id, value| format!(r#"{{"Id":"{id}","{field}":"{value}"}}"#));
                self.encode_action(&format!("{action}Batch"), &format!(r#""Entries":[{entries}]"#))
            }
        }
    }

    pub fn encode_create_queue(&self) -> Vec<u8> {
        match self.protocol {
            // The simple REST API creates a queue on first use.
            HttpProtocol::Rest => self.encode_reserve(1),
            HttpProtocol::Native => {
                self.encode_request(&format!("PUT {}", self.queue_location), "application/json", "", "{}")
            }
            _ => self.encode_sqs_json("CreateQueue", &format!(r#"{{"QueueName":"{}"}}"#, self.queue_name)),
        }
    }

    /// The simple REST API has no batches, so it uses only the first of `bodies`.
    pub fn encode_push(&self, bodies: &[&str]) -> Vec<u8> {
        match self.protocol {
            HttpProtocol::Rest => self.encode_action("send", &format!(r#""message":"{}""#, bodies[0])),
            HttpProtocol::Native => {
                let messages = join_entries(bodies, ",", |_, body| format!(r#"{{"body":"{body}"}}"#));
                self.encode_action("messages", &format!(r#""messages":[{messages}]"#))
            }
            _ => self.encode_sqs_values("SendMessage", "MessageBody", bodies),
        }
    }

    pub fn encode_reserve(&self, max_messages: usize) -> Vec<u8> {
        match self.protocol {
            HttpProtocol::Rest => self.encode_action("receive", &format!(r#""maxMessages":{max_messages}"#)),
            HttpProtocol::Native => self.encode_action("reserve", &format!(r#""max":{max_messages}"#)),
            HttpProtocol::SqsJson => {
                self.encode_action("ReceiveMessage", &format!(r#""MaxNumberOfMessages":{max_messages}"#))
            }
            HttpProtocol::SqsQuery => {
                self.encode_action("ReceiveMessage", &format!("MaxNumberOfMessages={max_messages}"))
            }
        }
    }

    /// Encodes a long poll of the maximum duration. The protocol must be `SqsJson`.
    pub fn encode_long_poll(&self) -> Vec<u8> {
        self.encode_action("ReceiveMessage", r#""WaitTimeSeconds":20"#)
    }

    pub fn encode_delete(&self, receipts: &[&str]) -> Vec<u8> {
        match self.protocol {
            HttpProtocol::Rest => self.encode_action("delete", &format!(r#""receiptHandle":"{}""#, receipts[0])),
            HttpProtocol::Native => {
                let receipts = receipts.join(r#"",""#);
                let settlements = format!(r#""settlements":[{{"action":"delete","receipts":["{receipts}"]}}]"#);
                self.encode_action("settle", &settlements)
            }
            _ => self.encode_sqs_values("DeleteMessage", "ReceiptHandle", receipts),
        }
    }

    /// Scans a reserve response for its receipts. A full parse would use as much CPU time as the server does.
    pub fn extract_receipts<'a>(&self, response: &'a [u8]) -> Result<Vec<&'a str>> {
        let terminator = if self.protocol == HttpProtocol::SqsQuery { b'<' } else { b'"' };
        let extract_receipt = |prefix_offset| {
            let remainder = &response[prefix_offset + self.receipt_finder.needle().len()..];
            let length = memchr(terminator, remainder).unwrap_or(0);
            Ok(std::str::from_utf8(&remainder[..length])?)
        };
        self.receipt_finder.find_iter(response).map(extract_receipt).collect()
    }

    /// A batch response has status 200 even if some items failed.
    pub fn check_item_results(&self, response: &[u8]) -> Result<()> {
        let has_failure = self.failure_finder.find(response).is_some();
        ensure!(!has_failure, "the response contains a failed item: {:.300}", String::from_utf8_lossy(response));
        Ok(())
    }
}
