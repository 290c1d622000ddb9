//! Building URLs.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, PercentEncode, utf8_percent_encode};

/// Percent-encodes everything except the unreserved characters of RFC 3986.
pub const URL_ESCAPE_SET: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// Percent-encodes `text` for use as a path segment, query value or userinfo field.
pub fn escape_url_component(text: &str) -> PercentEncode<'_> {
    utf8_percent_encode(text, URL_ESCAPE_SET)
}

/// Encloses `host` in brackets if it is an IPv6 address.
pub fn format_url_host(host: &str) -> String {
    if host.contains(':') { format!("[{host}]") } else { host.to_owned() }
}
