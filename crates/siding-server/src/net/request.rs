//! Reading the headers and the base URL of an HTTP request.

use axum::http::{HeaderMap, header, request::Parts, uri::Authority};

use crate::config::ServerAddresses;

/// Returns `"?"` for a value that is not visible ASCII, so that an invalid header is not treated as absent.
pub fn get_header_text(headers: &HeaderMap, name: impl header::AsHeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or("?"))
}

/// Returns the host and port in the `Host` header, or else in the request URI.
pub fn get_request_host(request: &Parts) -> Option<&str> {
    get_header_text(&request.headers, header::HOST).or(request.uri.authority().map(Authority::as_str))
}

/// Returns the server's base URL as the client of `request` sees it, without a trailing slash.
pub fn get_base_url(addresses: &ServerAddresses, request: &Parts) -> String {
    if let Some(url) = &addresses.public_url {
        return url.clone();
    }
    let is_secure = addresses.tls || get_header_text(&request.headers, "x-forwarded-proto") == Some("https");
    let host = get_request_host(request).unwrap_or("localhost");
    let scheme = if is_secure { "https" } else { "http" };
    format!("{scheme}://{host}{}", get_mount_path(request))
}

/// Returns the path at which an embedding program has nested the router, which is empty at the root.
pub fn get_mount_path(request: &Parts) -> &str {
    let original_path = request.extensions.get::<axum::extract::OriginalUri>().map_or("", |uri| uri.path());
    original_path.strip_suffix(request.uri.path()).unwrap_or(original_path).trim_end_matches('/')
}
