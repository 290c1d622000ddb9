//! Authenticating HTTP requests.

use std::net::IpAddr;

use axum::http::{header, request::Parts, uri::Authority};
use headers::{
    Authorization, HeaderMapExt,
    authorization::{Basic, Bearer},
};

use super::{
    AnonymousAccess, Authenticator, build_anonymous_refused_error, build_unauthenticated_error, principal::Principal,
    session,
};
use crate::{
    error::{Result, ServiceError},
    net::request::{get_header_text, get_request_host},
    util::secrets::is_same_secret,
};

const FORWARDING_HEADERS: [&str; 6] =
    ["forwarded", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip", "via"];

/// Prevents cross-site request forgery: fails if a browser sent `request` from a page of another origin.
pub fn check_same_origin(request: &Parts) -> Result<()> {
    let is_cross_origin = match get_header_text(&request.headers, "sec-fetch-site") {
        // Scripts cannot set this header, and it stays correct if a proxy rewrites `Host`.
        Some("same-origin") => false,
        Some("none") | None => get_header_text(&request.headers, header::ORIGIN)
            .is_some_and(|origin| origin.split_once("://").map(|(_, host)| host) != get_request_host(request)),
        Some(_) => true,
    };
    if is_cross_origin {
        return Err(ServiceError::forbidden("cross-origin browser requests are not allowed"));
    }
    Ok(())
}

fn is_loopback_host(host: &str) -> bool {
    let Ok(authority) = host.parse::<Authority>() else { return false };
    let name = authority.host().trim_matches(['[', ']']).to_ascii_lowercase();
    name == "localhost"
        || name.ends_with(".localhost")
        || name.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

impl Authenticator {
    pub fn authorize_anonymous_request(&self, request: &Parts) -> Result<Principal> {
        // The host check prevents DNS rebinding, where an external name resolves to a loopback address.
        let is_direct = || {
            get_request_host(request).is_none_or(is_loopback_host)
                && !FORWARDING_HEADERS.iter().any(|name| request.headers.contains_key(*name))
        };
        if self.anonymous_access == AnonymousAccess::Local && !is_direct() {
            return Err(build_anonymous_refused_error(
                "anonymous requests through a proxy or another host name are refused",
            ));
        }
        self.authorize_anonymous_connection().map_err(|cause| build_anonymous_refused_error(&cause))?;
        Ok(Principal::Anonymous)
    }

    /// Authenticates `request` by its `Authorization` header, else by its session cookie, else as anonymous.
    ///
    /// If the request can change state, the caller must first reject cross-origin requests.
    pub fn authenticate_request(&self, request: &Parts) -> Result<Principal> {
        if !request.headers.contains_key(header::AUTHORIZATION) {
            return match session::find_session_principal(self, request) {
                Some(principal) => Ok(principal),
                None => self.authorize_anonymous_request(request),
            };
        }
        let principal = if let Some(bearer) = get_bearer_credentials(request) {
            is_same_secret(bearer.token(), &self.admin_token).then_some(Principal::Admin)
        } else if let Some(basic) = request.headers.typed_get::<Authorization<Basic>>() {
            self.verify_credentials(basic.username(), |secret| is_same_secret(secret, basic.password()))
        } else {
            None
        };
        principal.ok_or_else(|| build_unauthenticated_error("the credentials are invalid"))
    }
}

pub fn get_bearer_credentials(request: &Parts) -> Option<Authorization<Bearer>> {
    request.headers.typed_get()
}
