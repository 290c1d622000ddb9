//! Generating and comparing secrets.

use aws_lc_rs::constant_time::verify_slices_are_equal;
use base64::{Engine as _, prelude::BASE64_URL_SAFE_NO_PAD};

/// Encodes 192 random bits as 32 alphanumeric characters, which need no escaping in a URL or a shell.
pub fn generate_secret() -> String {
    let mut bytes = [0; 24];
    getrandom::fill(&mut bytes).expect("the operating system's random number generator is available");
    BASE64_URL_SAFE_NO_PAD.encode(bytes).replace('-', "x").replace('_', "y")
}

/// Whether `secret` has the format that [`generate_secret`] returns.
pub fn is_generated_secret(secret: &str) -> bool {
    secret.len() == 32 && secret.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

/// Compares two secrets in time that depends only on their lengths.
pub fn is_same_secret(left: &str, right: &str) -> bool {
    verify_slices_are_equal(left.as_bytes(), right.as_bytes()).is_ok()
}
