//! The page handlers and their routes.

mod activity;
mod caches;
mod connect;
mod dead_letters;
mod logins;
mod message;
mod messages;
mod overview;
mod queue;
mod schedules;
mod settings;
pub mod sign_in;
mod webhooks;

use std::sync::Arc;

use axum::{
    Router,
    routing::{get, post},
};

use super::{ConsoleState, request::build_page_route};

pub fn build_routes() -> Router<Arc<ConsoleState>> {
    Router::new()
        .route("/", build_page_route(overview::show_overview))
        .route("/apps/{app}/queues/{queue}", build_page_route(activity::show_activity))
        .route("/apps/{app}/queues/{queue}/messages", build_page_route(messages::list_messages))
        .route("/apps/{app}/queues/{queue}/messages/{id}", build_page_route(message::show_message))
        .route("/apps/{app}/queues/{queue}/messages/{id}/body", build_page_route(message::download_body))
        .route("/apps/{app}/queues/{queue}/dead", build_page_route(dead_letters::list_dead_letters))
        .route("/apps/{app}/queues/{queue}/dead/{id}", build_page_route(message::show_dead_letter))
        .route("/apps/{app}/queues/{queue}/settings", build_page_route(settings::show_settings))
        .route("/apps/{app}/queues/{queue}/connect", build_page_route(connect::show_snippets))
        .route("/schedules", build_page_route(schedules::list_schedules))
        .route("/webhooks", build_page_route(webhooks::list_webhooks))
        .route("/caches", build_page_route(caches::list_caches))
        .route("/logins", build_page_route(logins::list_logins))
        .route("/logins/{user}", build_page_route(logins::show_login))
        .route("/sign-in", get(sign_in::show_form).post(sign_in::submit_credentials))
        .route("/sign-in/{ticket}", get(sign_in::redeem_link))
        .route("/sign-out", post(sign_in::sign_out))
}
