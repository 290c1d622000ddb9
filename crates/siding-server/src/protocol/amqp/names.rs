//! Generating and normalizing the names of queues, exchanges and consumers.

use base64::{Engine as _, prelude::BASE64_URL_SAFE_NO_PAD};

pub fn generate_name(prefix: &str) -> String {
    let mut random_bytes = [0; 16];
    getrandom::fill(&mut random_bytes).expect("the operating system provides random bytes");
    format!("{prefix}{}", BASE64_URL_SAFE_NO_PAD.encode(random_bytes))
}

/// Removes CR and LF, as RabbitMQ does in queue and exchange names.
pub fn strip_line_breaks(name: &str) -> String {
    name.replace(['\r', '\n'], "")
}
