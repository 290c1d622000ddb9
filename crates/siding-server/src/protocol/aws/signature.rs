//! Request authentication with Signature Version 4.

use std::{borrow::Cow, cell::RefCell, collections::HashSet};

use aws_lc_rs::{
    constant_time::verify_slices_are_equal,
    digest::{self, SHA256},
    hmac,
};
use axum::http::{HeaderMap, HeaderName, header, request::Parts};

use super::{
    ServiceMetadata, TARGET_HEADER,
    error::{AwsError, Result},
    query::decode_form_component,
};
use crate::{
    auth::{Account, Authenticator, principal::Principal},
    net::request::{get_header_text, get_mount_path},
    util::{
        secrets::is_same_secret,
        url::{URL_ESCAPE_SET, escape_url_component},
    },
};

const ALGORITHM: &str = "AWS4-HMAC-SHA256";
const DEFAULT_REGION: &str = "us-east-1";
const MAX_SKEW_SECONDS: i64 = 15 * 60;
const MAX_EXPIRY_SECONDS: i64 = 7 * 24 * 3600;

/// The signature parameters of a request, from its `Authorization` header or its query string.
struct SignatureParameters<'a> {
    /// `ACCESS_KEY/SCOPE`.
    credential: Cow<'a, str>,
    signed_headers: Cow<'a, str>,
    signature: Cow<'a, str>,
    date: Cow<'a, str>,
    /// The validity period of a presigned URL. `None` for an `Authorization` header.
    expiry_seconds: Option<i64>,
}

/// The result of authenticating a request.
pub struct Identity<'a> {
    pub principal: Principal,
    /// The region in the credential scope.
    pub region: Cow<'a, str>,
    /// The headers from which a message may take its trace context. SDKs leave trace headers unsigned, so a request
    /// with an `Authorization` header may use any. The holder of a presigned URL may use only the signed ones.
    pub trace_headers: Cow<'a, HeaderMap>,
}

/// Authenticates `request`, at a cost that is linear in its size. An unsigned request uses HTTP authentication.
pub(super) fn authenticate_request<'a>(
    service: &ServiceMetadata,
    authenticator: &Authenticator,
    request: &'a Parts,
    body: &[u8],
) -> Result<Identity<'a>> {
    let mut trace_headers = Cow::Borrowed(&request.headers);
    let Some(parameters) = SignatureParameters::from_request(request)? else {
        let principal = authenticator.authenticate_request(request).map_err(AwsError::from_error_kind)?;
        return Ok(Identity { principal, region: DEFAULT_REGION.into(), trace_headers });
    };
    if parameters.expiry_seconds.is_some() {
        let copy_header = |name| Some((HeaderName::try_from(name).ok()?, request.headers.get(name)?.clone()));
        let signed_names = parameters.parse_header_names(request)?;
        trace_headers = Cow::Owned(signed_names.into_iter().filter_map(copy_header).collect());
    }
    // An access key can contain slashes, so the four components of the scope are counted from the end.
    let Some((separator_index, _)) = parameters.credential.rmatch_indices('/').nth(3) else {
        return Err(AwsError::incomplete_signature(format_args!(
            "Credential must have the form ACCESS_KEY/DATE/REGION/{}/aws4_request.",
            service.signing_name
        )));
    };
    let access_key = &parameters.credential[..separator_index];
    let scope = &parameters.credential[separator_index + 1..];
    // The region is copied into ARNs, whose separator is a colon.
    let region = scope.split('/').nth(1).filter(|region| !region.is_empty() && !region.contains(':'));
    let region = Cow::Owned(region.unwrap_or(DEFAULT_REGION).to_owned());

    // SDKs always sign, so an unknown access key is treated as no credentials.
    let mut anonymous_access_error = String::new();
    if matches!(authenticator.find_account(access_key), Account::Unknown) {
        match authenticator.authorize_anonymous_request(request) {
            Ok(principal) => return Ok(Identity { principal, region, trace_headers }),
            Err(error) => anonymous_access_error = error.to_string(),
        }
    }

    let string_to_sign = parameters.build_string_to_sign(request, scope, body)?;
    let mut provided_signature = [0; 32];
    let is_well_formed = hex::decode_to_slice(&*parameters.signature, &mut provided_signature).is_ok();
    let is_signed_with = |secret: &str| {
        is_well_formed
            && verify_slices_are_equal(compute_signature(secret, scope, &string_to_sign).as_ref(), &provided_signature)
                .is_ok()
    };
    if let Some(principal) = authenticator.verify_credentials(access_key, is_signed_with) {
        parameters.validate_date_and_scope(service, scope)?;
        return Ok(Identity { principal, region, trace_headers });
    }
    match authenticator.find_account(access_key) {
        Account::Active(_) => Err(AwsError::invalid_signature(
            "The request signature we calculated does not match the signature you provided. Check your secret key, and \
             that no proxy changes the Host header or the path.",
        )),
        _ => Err(AwsError::unrecognized_client(format_args!(
            "The security token included in the request is invalid. Sign with a login's user and password, or with `admin` \
             and the admin token. {anonymous_access_error}"
        ))),
    }
}

/// A signing key, with the values that it was derived from.
struct SigningKey {
    secret: String,
    scope: String,
    key: hmac::Key,
}

impl SigningKey {
    fn new(secret: &str, scope: &str) -> Self {
        let mut key = hmac::Key::new(hmac::HMAC_SHA256, format!("AWS4{secret}").as_bytes());
        for component in scope.split('/') {
            key = hmac::Key::new(hmac::HMAC_SHA256, hmac::sign(&key, component.as_bytes()).as_ref());
        }
        Self { secret: secret.to_owned(), scope: scope.to_owned(), key }
    }
}

fn compute_signature(secret: &str, scope: &str, string_to_sign: &str) -> hmac::Tag {
    thread_local! {
        /// A client's signing key changes once a day, and deriving it costs more than signing with it.
        static CACHED_KEY: RefCell<Option<SigningKey>> = const { RefCell::new(None) };
    }
    CACHED_KEY.with_borrow_mut(|cached_key| {
        cached_key.take_if(|cached| cached.scope != scope || !is_same_secret(&cached.secret, secret));
        let signing_key = cached_key.get_or_insert_with(|| SigningKey::new(secret, scope));
        hmac::sign(&signing_key.key, string_to_sign.as_bytes())
    })
}

fn iter_query_parameters(request: &Parts) -> impl Iterator<Item = (Vec<u8>, Vec<u8>)> {
    let pairs = request.uri.query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty());
    pairs
        .map(|pair| pair.split_once('=').unwrap_or((pair, "")))
        .map(|(name, value)| (decode_form_component(name.as_bytes()), decode_form_component(value.as_bytes())))
}

fn parse_expiry(seconds: &str) -> Result<i64> {
    seconds.parse().ok().filter(|seconds| (0..=MAX_EXPIRY_SECONDS).contains(seconds)).ok_or_else(|| {
        AwsError::incomplete_signature(format_args!(
            "X-Amz-Expires must be 0 to {MAX_EXPIRY_SECONDS} seconds, and is {seconds:.80}."
        ))
    })
}

fn build_missing_field_error(name: &str) -> AwsError {
    AwsError::incomplete_signature(format_args!("The request's signature has no {name}."))
}

impl<'a> SignatureParameters<'a> {
    /// Returns `None` if `request` is not signed.
    fn from_request(request: &'a Parts) -> Result<Option<Self>> {
        let authorization = get_header_text(&request.headers, header::AUTHORIZATION);
        if let Some(fields) = authorization.and_then(|value| value.strip_prefix(ALGORITHM)) {
            return Self::from_authorization_header(request, fields).map(Some);
        }
        if request.uri.query().is_some_and(|query| query.contains("X-Amz-Signature=")) {
            return Self::from_query_string(request).map(Some);
        }
        Ok(None)
    }

    fn from_authorization_header(request: &'a Parts, fields: &'a str) -> Result<Self> {
        let get_field = |name| {
            let value = fields.split(',').find_map(|field| field.trim().strip_prefix(name)?.strip_prefix('='));
            value.map(Cow::from).ok_or_else(|| build_missing_field_error(name))
        };
        let date = get_header_text(&request.headers, "x-amz-date").or(get_header_text(&request.headers, header::DATE));
        Ok(Self {
            credential: get_field("Credential")?,
            signed_headers: get_field("SignedHeaders")?,
            signature: get_field("Signature")?,
            date: date.unwrap_or_default().into(),
            expiry_seconds: None,
        })
    }

    fn from_query_string(request: &Parts) -> Result<Self> {
        let find_field = |name: &str| {
            let (_, value) =
                iter_query_parameters(request).find(|(parameter_name, _)| parameter_name == name.as_bytes())?;
            Some(Cow::from(String::from_utf8_lossy(&value).into_owned()))
        };
        let get_field = |name: &str| find_field(name).ok_or_else(|| build_missing_field_error(name));
        let expiry_seconds = match find_field("X-Amz-Expires") {
            Some(seconds) => parse_expiry(&seconds)?,
            None => MAX_SKEW_SECONDS,
        };
        Ok(Self {
            credential: get_field("X-Amz-Credential")?,
            signed_headers: get_field("X-Amz-SignedHeaders")?,
            signature: get_field("X-Amz-Signature")?,
            date: get_field("X-Amz-Date")?,
            expiry_seconds: Some(expiry_seconds),
        })
    }

    /// Returns the names in `SignedHeaders`. They must include `X-Amz-Target` if `request` has that header, because
    /// it selects the action. They must be distinct, because the canonical request copies a value for each name.
    fn parse_header_names(&self, request: &Parts) -> Result<Vec<&str>> {
        let names: Vec<_> = self.signed_headers.split(';').collect();
        let mut distinct_names = HashSet::new();
        for name in &names {
            // Header lookup ignores case, so `host;Host` would also copy one value twice.
            if name.bytes().any(|byte| byte.is_ascii_uppercase()) || !distinct_names.insert(*name) {
                return Err(AwsError::incomplete_signature(format_args!(
                    "SignedHeaders must list each name once, in lowercase; {name:.80} is repeated or not lowercase."
                )));
            }
        }
        if request.headers.contains_key(TARGET_HEADER) && !distinct_names.contains(TARGET_HEADER) {
            return Err(AwsError::invalid_signature(
                "The X-Amz-Target header selects the action, so SignedHeaders must include x-amz-target.",
            ));
        }
        Ok(names)
    }

    fn validate_date_and_scope(&self, service: &ServiceMetadata, scope: &str) -> Result<()> {
        let signed_at = self.date.parse::<siding::Timestamp>().map_err(|_| {
            AwsError::incomplete_signature(format_args!(
                "X-Amz-Date must be in ISO-8601 basic format, and is `{:.80}`.",
                self.date
            ))
        })?;
        let has_request_date = self.date.get(..8).is_some_and(|day| scope.starts_with(day));
        let has_service_name = scope.rsplit('/').take(2).eq(["aws4_request", service.signing_name]);
        if !has_request_date || !has_service_name {
            return Err(AwsError::invalid_signature(format_args!(
                "The credential should be scoped to the request's date and the service `{}`, but its scope is {scope:.80}.",
                service.signing_name
            )));
        }
        let age_seconds = siding::Clock::default().now().as_secs() - signed_at.as_secs();
        let max_age_seconds = self.expiry_seconds.unwrap_or(MAX_SKEW_SECONDS);
        if !(-MAX_SKEW_SECONDS..=max_age_seconds).contains(&age_seconds) {
            return Err(AwsError::invalid_signature(format_args!(
                "Signature expired: {} is too far from the server's time.",
                self.date
            )));
        }
        Ok(())
    }

    fn build_string_to_sign(&self, request: &Parts, scope: &str, body: &[u8]) -> Result<String> {
        let body_digest = hex::encode(digest::digest(&SHA256, body));
        if get_header_text(&request.headers, "x-amz-content-sha256").is_some_and(|declared| declared != body_digest) {
            return Err(AwsError::invalid_signature(
                "The x-amz-content-sha256 header must be the SHA-256 of the body; unsigned payloads are not accepted.",
            ));
        }
        let mut canonical_request = String::with_capacity(512);
        canonical_request.extend([request.method.as_str(), "\n"]);
        append_canonical_path(request, &mut canonical_request);
        append_canonical_query(request, &mut canonical_request);
        for name in self.parse_header_names(request)? {
            append_canonical_header(request, name, &mut canonical_request)?;
        }
        canonical_request.extend(["\n", &self.signed_headers, "\n", &body_digest]);
        let request_digest = hex::encode(digest::digest(&SHA256, canonical_request.as_bytes()));
        Ok([ALGORITHM, &self.date, scope, &request_digest].join("\n"))
    }
}

/// Appends the path line. It includes the mount path, because the client signs the path that it requests.
fn append_canonical_path(request: &Parts, output: &mut String) {
    let path = [get_mount_path(request), request.uri.path()].concat();
    for segment in path.split('/').filter(|segment| !["", "."].contains(segment)) {
        output.push('/');
        output.extend(escape_url_component(segment));
    }
    if path.ends_with('/') {
        output.push('/');
    }
    output.push('\n');
}

/// Appends the query line: every parameter except the signature, percent-encoded and sorted.
fn append_canonical_query(request: &Parts, output: &mut String) {
    let encode = |text: &[u8]| percent_encoding::percent_encode(text, URL_ESCAPE_SET).to_string();
    let pairs = iter_query_parameters(request).filter(|(name, _)| name != b"X-Amz-Signature");
    let mut pairs: Vec<_> = pairs.map(|(name, value)| (encode(&name), encode(&value))).collect();
    pairs.sort();
    for (index, (name, value)) in pairs.iter().enumerate() {
        if index > 0 {
            output.push('&');
        }
        output.extend([name.as_str(), "=", value]);
    }
    output.push('\n');
}

/// Appends the line of the header `name`: its values, separated by commas, with whitespace collapsed.
fn append_canonical_header(request: &Parts, name: &str, output: &mut String) -> Result<()> {
    output.extend([name, ":"]);
    for (value_index, value) in request.headers.get_all(name).iter().enumerate() {
        if value_index > 0 {
            output.push(',');
        }
        let value = std::str::from_utf8(value.as_bytes()).map_err(|_| {
            AwsError::invalid_signature(format_args!("The value of the signed header {name:.80} is not UTF-8."))
        })?;
        for (word_index, word) in value.split_ascii_whitespace().enumerate() {
            if word_index > 0 {
                output.push(' ');
            }
            output.push_str(word);
        }
    }
    output.push('\n');
    Ok(())
}
