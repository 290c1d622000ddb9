//! Session cookies and one-time sign-in links.
//!
//! Both contain a token that is signed with the store's key and the user's current secret. So every node accepts it,
//! and changing the secret invalidates it. Signing in stores nothing; signing out stores a revocation until the
//! session expires.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use aws_lc_rs::hmac;
use axum::http::{header, request::Parts};
use base64::{Engine as _, prelude::BASE64_URL_SAFE_NO_PAD};
use cookie::{Cookie, SameSite};
use serde::{Deserialize, Serialize};
use siding::Timestamp;
use siding_core::store::{Document, DocumentKey, Edit, ExpectedVersion};

use super::{Account, Authenticator, build_unauthenticated_error, principal::Principal};
use crate::{
    config::ServerAddresses,
    error::Result,
    net::request::{get_base_url, get_mount_path},
    util::{
        json::to_json,
        secrets::{generate_secret, is_same_secret},
    },
};

const CLEANUP_INTERVAL: Duration = Duration::from_secs(5);
const SESSION_KEYS_CONSTANT: &str = "console-keys";
const LINK_KIND: &str = "sign-in-link";
const REVOCATIONS_KIND: &str = "revoked-sessions";
const MAX_REVOCATIONS_PER_USER: usize = 100;
const SESSION_LIFETIME: Duration = Duration::from_secs(12 * 3600);
const LINK_LIFETIME: Duration = Duration::from_secs(600);

#[derive(Serialize, Deserialize)]
struct SessionKeys {
    /// Browsers share cookies between the ports of a host, so each store has a random cookie name.
    cookie_name: String,
    #[serde(rename = "signing")]
    signing_key: String,
}

#[derive(Serialize, Deserialize)]
struct TokenClaims {
    user: String,
    expires_at: Timestamp,
    /// Names the document that redeeming a sign-in link deletes. It is `None` in a session cookie, so neither kind of
    /// token is accepted as the other.
    #[serde(rename = "link")]
    link_id: Option<String>,
}

/// A token that has a valid signature and has not expired.
struct VerifiedToken {
    principal: Principal,
    claims: TokenClaims,
}

impl SessionKeys {
    async fn get_or_create_keys(authenticator: &Authenticator) -> Result<Arc<Self>> {
        let generate_keys =
            || Self { cookie_name: format!("siding_{:08x}", fastrand::u32(..)), signing_key: generate_secret() };
        Ok(authenticator.engine.get_or_create_constant(SESSION_KEYS_CONSTANT, generate_keys).await?)
    }

    /// Returns `None` until the first sign-in creates the keys.
    fn find_keys(authenticator: &Authenticator) -> Option<Arc<Self>> {
        authenticator.engine.get_document(&DocumentKey::new("constant", "", SESSION_KEYS_CONSTANT))?.parse_value()
    }

    fn compute_signature(&self, encoded_claims: &str, secret: &str) -> String {
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.signing_key.as_bytes());
        BASE64_URL_SAFE_NO_PAD.encode(hmac::sign(&key, format!("{encoded_claims}.{secret}").as_bytes()))
    }

    fn issue_token(
        &self,
        authenticator: &Authenticator,
        principal: &Principal,
        expires_at: Timestamp,
        link_id: Option<String>,
    ) -> Result<String> {
        let build_error = || build_unauthenticated_error("an anonymous client cannot sign in");
        let user = principal.get_user().ok_or_else(build_error)?;
        let secret = authenticator.get_secret(principal).ok_or_else(build_error)?;
        let claims = TokenClaims { user: user.to_owned(), expires_at, link_id };
        let encoded_claims = BASE64_URL_SAFE_NO_PAD.encode(to_json(&claims));
        Ok(format!("{encoded_claims}.{}", self.compute_signature(&encoded_claims, secret)))
    }

    fn verify_token(&self, authenticator: &Authenticator, token: &str) -> Option<VerifiedToken> {
        let (encoded_claims, signature) = token.split_once('.')?;
        let claims: TokenClaims = serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(encoded_claims).ok()?).ok()?;
        let Account::Active(principal) = authenticator.find_account(&claims.user) else { return None };
        let expected_signature = self.compute_signature(encoded_claims, authenticator.get_secret(&principal)?);
        let is_valid = is_same_secret(signature, &expected_signature) && authenticator.engine.now() < claims.expires_at;
        is_valid.then_some(VerifiedToken { principal, claims })
    }
}

/// The revoked sessions of one user. A session is identified by its expiry time, which has microsecond precision.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Revocations {
    expiry_times: BTreeSet<Timestamp>,
    /// Every session that expires at or before this time is revoked too.
    cutoff: Timestamp,
}

impl Revocations {
    fn is_revoked(&self, expires_at: Timestamp) -> bool {
        expires_at <= self.cutoff || self.expiry_times.contains(&expires_at)
    }

    /// At the limit, the oldest entry becomes the cutoff. That can end older sessions, but never restores one.
    fn add_session(&mut self, expires_at: Timestamp) {
        self.expiry_times.insert(expires_at);
        if self.expiry_times.len() > MAX_REVOCATIONS_PER_USER
            && let Some(oldest) = self.expiry_times.pop_first()
        {
            self.cutoff = self.cutoff.max(oldest);
        }
    }
}

fn build_revocations_key(user: &str) -> DocumentKey {
    DocumentKey::new(REVOCATIONS_KIND, "", user)
}

/// Finds the first valid session in the request's cookies.
fn find_session(authenticator: &Authenticator, request: &Parts) -> Option<VerifiedToken> {
    // Another app on the same host can set a cookie that is not ASCII, which must not hide the others.
    request.headers.get_all(header::COOKIE).into_iter().find_map(|header_value| {
        let keys = SessionKeys::find_keys(authenticator)?;
        let cookies = Cookie::split_parse(String::from_utf8_lossy(header_value.as_bytes())).flatten();
        let session_cookies = cookies.filter(|cookie| cookie.name() == keys.cookie_name);
        let mut sessions = session_cookies.filter_map(|cookie| keys.verify_token(authenticator, cookie.value()));
        sessions.find(|token| token.claims.link_id.is_none() && !is_session_revoked(authenticator, &token.claims))
    })
}

fn is_session_revoked(authenticator: &Authenticator, claims: &TokenClaims) -> bool {
    let Some(document) = authenticator.engine.get_document(&build_revocations_key(&claims.user)) else { return false };
    document.parse_value::<Revocations>().is_none_or(|revocations| revocations.is_revoked(claims.expires_at))
}

/// Returns the principal of the request's session cookie, if it has a valid one.
pub fn find_session_principal(authenticator: &Authenticator, request: &Parts) -> Option<Principal> {
    find_session(authenticator, request).map(|token| token.principal)
}

/// Revokes the request's session. When this returns, no node accepts it.
pub async fn revoke_session(authenticator: &Authenticator, request: &Parts) -> Result<()> {
    let plan = || -> Result<_> {
        let Some(VerifiedToken { claims, .. }) = find_session(authenticator, request) else {
            return Ok((Vec::new(), ()));
        };
        let key = build_revocations_key(&claims.user);
        let document = authenticator.engine.get_document(&key);
        let stored = document.as_ref().and_then(|document| document.parse_value::<Revocations>());
        let mut revocations = stored.map(Arc::unwrap_or_clone).unwrap_or_default();
        revocations.add_session(claims.expires_at);
        Ok((vec![Edit::upsert(key, document.as_deref(), &revocations)], ()))
    };
    authenticator.engine.edit_catalog(plan).await
}

/// Returns the `Set-Cookie` value that starts a session for `principal`, or clears the cookie if that is `None`.
pub async fn build_session_cookie(
    authenticator: &Authenticator,
    addresses: &ServerAddresses,
    request: &Parts,
    principal: Option<&Principal>,
) -> Result<String> {
    let keys = SessionKeys::get_or_create_keys(authenticator).await?;
    let token = match principal {
        Some(principal) => {
            keys.issue_token(authenticator, principal, authenticator.engine.now() + SESSION_LIFETIME, None)?
        }
        None => String::new(),
    };
    let max_age = if principal.is_some() { SESSION_LIFETIME } else { Duration::ZERO };
    let mount_path = get_mount_path(request);
    let cookie = Cookie::build((keys.cookie_name.as_str(), token))
        .path(if mount_path.is_empty() { "/" } else { mount_path })
        .max_age(cookie::time::Duration::seconds(max_age.as_secs().cast_signed()))
        .http_only(true)
        .same_site(SameSite::Lax)
        .secure(get_base_url(addresses, request).starts_with("https:"));
    Ok(cookie.to_string())
}

fn build_link_key(link_id: &str) -> DocumentKey {
    DocumentKey::new(LINK_KIND, "", link_id)
}

/// Returns an edit that removes `document`, and conflicts if it has changed since it was read.
fn plan_document_removal(document: &Document) -> Edit {
    Edit::remove(document.key.clone()).with_expected_version(ExpectedVersion::Version(document.version))
}

/// Creates a one-time sign-in link for `principal`, and returns its path.
pub async fn create_sign_in_link(authenticator: &Authenticator, principal: &Principal) -> Result<String> {
    let link_id = generate_secret();
    let expires_at = authenticator.engine.now() + LINK_LIFETIME;
    let keys = SessionKeys::get_or_create_keys(authenticator).await?;
    let token = keys.issue_token(authenticator, principal, expires_at, Some(link_id.clone()))?;
    let plan = || Ok((vec![Edit::create(build_link_key(&link_id), &expires_at)], format!("/sign-in/{token}")));
    authenticator.engine.edit_catalog(plan).await
}

/// Deletes the link of `token` and returns its principal. Of concurrent calls on any nodes, only one returns `Some`.
pub async fn redeem_sign_in_link(authenticator: &Authenticator, token: &str) -> Result<Option<Principal>> {
    let plan = || {
        let verified = SessionKeys::find_keys(authenticator)?.verify_token(authenticator, token)?;
        let document = authenticator.engine.get_document(&build_link_key(&verified.claims.link_id?))?;
        Some((vec![plan_document_removal(&document)], Some(verified.principal)))
    };
    authenticator.engine.edit_catalog(|| Ok(plan().unwrap_or_default())).await
}

/// Runs [`remove_expired_documents`] periodically.
pub async fn run_session_cleanup(authenticator: Arc<Authenticator>) {
    loop {
        if let Err(error) = remove_expired_documents(&authenticator).await {
            tracing::debug!(%error, "cannot remove expired sign-in links and session revocations; retrying later");
        }
        tokio::time::sleep(CLEANUP_INTERVAL).await;
    }
}

/// Removes expired sign-in links, and the revocations of users whose revoked sessions have all expired.
pub async fn remove_expired_documents(authenticator: &Authenticator) -> Result<()> {
    let plan_removals = || {
        let now = authenticator.engine.now();
        let mut links = authenticator.engine.list_documents(LINK_KIND, None);
        links.retain(|link| link.parse_value::<Timestamp>().is_none_or(|expires_at| *expires_at <= now));
        let mut revocations = authenticator.engine.list_documents(REVOCATIONS_KIND, None);
        revocations.retain(|document| {
            document.parse_value::<Revocations>().is_some_and(|stored| stored.expiry_times.last() <= Some(&now))
        });
        // The expected version protects a revocation that another node adds concurrently.
        links.iter().chain(&revocations).map(|document| plan_document_removal(document)).collect::<Vec<_>>()
    };
    // `edit_catalog` queries the store first, which an idle server should not do.
    if plan_removals().is_empty() {
        return Ok(());
    }
    authenticator.engine.edit_catalog(|| Ok((plan_removals(), ()))).await
}

#[cfg(test)]
mod tests {
    use siding::Siding;
    use siding::internal::EngineAccess;

    use super::*;
    use crate::auth::AnonymousAccess;

    #[test]
    fn revocations_stay_bounded_and_never_restore_a_session() {
        let get_expiry_time = |index: usize| Timestamp::default() + Duration::from_secs(index as u64);
        let session_count = MAX_REVOCATIONS_PER_USER * 10;
        let mut revocations = Revocations::default();
        (1..=session_count).for_each(|index| revocations.add_session(get_expiry_time(index)));

        assert_eq!(revocations.expiry_times.len(), MAX_REVOCATIONS_PER_USER);
        assert!((1..=session_count).all(|index| revocations.is_revoked(get_expiry_time(index))));
        assert!(!revocations.is_revoked(get_expiry_time(session_count + 1)));
    }

    fn create_authenticator(siding: &Siding) -> Authenticator {
        let engine = siding.get_engine().unwrap().clone();
        Authenticator::new(engine, "token".into(), None, AnonymousAccess::Disabled).unwrap()
    }

    async fn apply_edit(authenticator: &Authenticator, edit: Edit) {
        authenticator.engine.edit_catalog(|| Result::<_>::Ok((vec![edit.clone()], ()))).await.unwrap();
    }

    #[tokio::test]
    async fn revocations_are_removed_only_after_their_sessions_expire() {
        let siding = Siding::open("memory").await.unwrap();
        let authenticator = create_authenticator(&siding);
        let now = authenticator.engine.now();
        for (user, expires_at) in [("expired", now), ("current", now + SESSION_LIFETIME)] {
            let mut revocations = Revocations::default();
            revocations.add_session(expires_at);
            apply_edit(&authenticator, Edit::create(build_revocations_key(user), &revocations)).await;
        }

        remove_expired_documents(&authenticator).await.unwrap();
        let documents = authenticator.engine.list_documents(REVOCATIONS_KIND, None);
        let users: Vec<_> = documents.iter().map(|document| document.key.name.as_str()).collect();
        assert_eq!(users, ["current"]);
    }

    #[tokio::test]
    async fn expired_link_is_rejected_and_removed() {
        let siding = Siding::open("memory").await.unwrap();
        let authenticator = create_authenticator(&siding);
        let keys = SessionKeys::get_or_create_keys(&authenticator).await.unwrap();
        let now = authenticator.engine.now();
        let expired_token = keys.issue_token(&authenticator, &Principal::Admin, now, Some("expired".into())).unwrap();
        apply_edit(&authenticator, Edit::create(build_link_key("expired"), &now)).await;
        let valid_path = create_sign_in_link(&authenticator, &Principal::Admin).await.unwrap();
        let valid_token = valid_path.trim_start_matches("/sign-in/");

        assert!(redeem_sign_in_link(&authenticator, &expired_token).await.unwrap().is_none());
        remove_expired_documents(&authenticator).await.unwrap();
        assert!(authenticator.engine.get_document(&build_link_key("expired")).is_none());
        assert!(redeem_sign_in_link(&authenticator, valid_token).await.unwrap().is_some());
    }
}
