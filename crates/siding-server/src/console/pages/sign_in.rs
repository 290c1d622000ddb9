//! Sign-in and sign-out.

use axum::{
    Form,
    http::{header, request::Parts},
    response::{IntoResponse, Redirect, Response},
};
use maud::html;
use serde::Deserialize;

use crate::{
    auth::{
        principal::{ADMIN_USER, Principal},
        session::{build_session_cookie, redeem_sign_in_link, revoke_session},
    },
    console::{
        layout::Page,
        request::{IntoPageResponse, PageRequest},
    },
    util::{secrets::is_same_secret, url::escape_url_component},
};

/// Browsers read `//host` as another origin. They also read `\` as `/`, and strip tabs and newlines from URLs.
fn is_same_origin_path(path: &str) -> bool {
    path.starts_with('/')
        && !path.starts_with("//")
        && path.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'\\')
}

/// Returns the path to open after sign-in: the requested page or, on a sign-in route, the query parameter `next`.
fn get_redirect_path(request: &PageRequest) -> String {
    if !request.path.starts_with("/sign-") {
        return request.build_path_and_query(&[]);
    }
    request.get_query_parameter("next").filter(|path| is_same_origin_path(path)).unwrap_or("/").to_owned()
}

pub fn build_sign_in_page(request: &PageRequest, error_message: Option<&str>) -> Page {
    let action_url = request.build_url(&format!("/sign-in?next={}", escape_url_component(&get_redirect_path(request))));
    let content = html! {
        form.card.sign-in method="post" action=(action_url) {
            h1 { "Sign in" }
            p.muted { "Use the admin token or a login, or run " code { "siding console" } " for a single-use link." }
            label.field {
                span { "User" }
                input name="user" value=(ADMIN_USER) autocomplete="username" autocapitalize="off" required;
            }
            label.field {
                span { "Token or password" }
                input name="password" type="password" autocomplete="current-password" required autofocus;
            }
            p.form-error role="alert" { (error_message.unwrap_or_default()) }
            button.primary { "Sign in" }
        }
    };
    Page::new("Sign in", content)
}

pub async fn show_form(request: PageRequest) -> Response {
    build_sign_in_page(&request, None).into_page_response(&request)
}

/// Builds a redirect that sets the session cookie for `principal`, or clears it if `principal` is `None`.
async fn redirect_with_session(request: &PageRequest, parts: &Parts, principal: Option<&Principal>) -> Response {
    let http = &request.state.http;
    let redirect = Redirect::to(&request.build_url(&get_redirect_path(request)));
    match build_session_cookie(&http.authenticator, &http.addresses, parts, principal).await {
        Ok(cookie) => ([(header::SET_COOKIE, cookie)], redirect).into_response(),
        Err(error) => request.build_error_response(&error),
    }
}

#[derive(Deserialize)]
pub struct Credentials {
    user: String,
    password: String,
}

pub async fn submit_credentials(request: PageRequest, parts: Parts, Form(credentials): Form<Credentials>) -> Response {
    let authenticator = &request.state.http.authenticator;
    match authenticator.verify_credentials(&credentials.user, |secret| is_same_secret(secret, &credentials.password)) {
        Some(principal) => redirect_with_session(&request, &parts, Some(&principal)).await,
        None => request.build_sign_in_response(Some("The user and the token or password do not match.")),
    }
}

pub async fn redeem_link(request: PageRequest, parts: Parts) -> Response {
    match redeem_sign_in_link(&request.state.http.authenticator, request.get_path_parameter("ticket")).await {
        Ok(Some(principal)) => redirect_with_session(&request, &parts, Some(&principal)).await,
        Ok(None) => request.build_sign_in_response(Some("The sign-in link has been used or has expired.")),
        Err(error) => request.build_error_response(&error),
    }
}

pub async fn sign_out(request: PageRequest, parts: Parts) -> Response {
    // After an error the browser keeps its cookie, so that the user can retry.
    match revoke_session(&request.state.http.authenticator, &parts).await {
        Ok(()) => redirect_with_session(&request, &parts, None).await,
        Err(error) => request.build_error_response(&error),
    }
}
