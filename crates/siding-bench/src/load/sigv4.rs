//! AWS Signature Version 4 for a POST to `/`, with the timestamp and the signing key computed once.

use std::net::SocketAddr;

use aws_lc_rs::{
    digest::{SHA256, digest},
    hmac::{self, HMAC_SHA256},
};

const SIGNED_HEADERS: &str = "content-type;host;x-amz-date;x-amz-target";

/// Its signatures are valid for 15 minutes after its creation.
#[derive(Clone)]
pub struct Signer {
    access_key_id: String,
    timestamp: String,
    credential_scope: String,
    signing_key: hmac::Key,
}

impl Signer {
    pub fn new(access_key_id: &str, secret_access_key: &str) -> Self {
        let timestamp = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ").to_string();
        let credential_scope = format!("{}/us-east-1/sqs/aws4_request", &timestamp[..8]);
        let mut signing_key = hmac::Key::new(HMAC_SHA256, format!("AWS4{secret_access_key}").as_bytes());
        for component in credential_scope.split('/') {
            signing_key = hmac::Key::new(HMAC_SHA256, hmac::sign(&signing_key, component.as_bytes()).as_ref());
        }
        Self { access_key_id: access_key_id.to_owned(), timestamp, credential_scope, signing_key }
    }

    /// Returns the `x-amz-date` and `authorization` header lines.
    pub fn sign_request(&self, host: SocketAddr, content_type: &str, target: &str, body: &str) -> String {
        let Self { access_key_id, timestamp, credential_scope, signing_key } = self;
        let canonical_headers =
            format!("content-type:{content_type}\nhost:{host}\nx-amz-date:{timestamp}\nx-amz-target:{target}\n");
        let canonical_request = format!("POST\n/\n\n{canonical_headers}\n{SIGNED_HEADERS}\n{}", hash_text(body));
        let string_to_sign =
            format!("AWS4-HMAC-SHA256\n{timestamp}\n{credential_scope}\n{}", hash_text(&canonical_request));
        let signature = hex::encode(hmac::sign(signing_key, string_to_sign.as_bytes()));
        format!(
            "x-amz-date: {timestamp}\r\nauthorization: AWS4-HMAC-SHA256 Credential={access_key_id}/{credential_scope}, \
             SignedHeaders={SIGNED_HEADERS}, Signature={signature}\r\n"
        )
    }
}

fn hash_text(text: &str) -> String {
    hex::encode(digest(&SHA256, text.as_bytes()))
}
