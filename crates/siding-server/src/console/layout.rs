//! The HTML document around every page: head, navigation and confirmation dialog.

use axum::response::Html;
use maud::{DOCTYPE, Markup, html};

use super::{assets::format_asset_path, request::PageRequest, widgets::render_empty_state};
use crate::{error::ServiceError, http::error::get_http_status};

pub struct Page {
    pub title: String,
    pub content: Markup,
}

impl Page {
    pub fn new(title: impl Into<String>, content: Markup) -> Self {
        Self { title: title.into(), content }
    }

    /// Returns a page with `title`, `description` and `actions` in a heading above `content`.
    pub fn with_heading(title: &str, description: &str, actions: Markup, content: Markup) -> Self {
        let content = html! {
            header.heading { div { h1 { (title) } p.muted { (description) } } .actions { (actions) } }
            (content)
        };
        Self::new(title, content)
    }

    pub fn from_error(request: &PageRequest, error: &ServiceError) -> Self {
        let title = get_http_status(error.kind).canonical_reason().unwrap_or("Error");
        let content =
            html! { p.capitalized { (error) } a.button href=(request.build_url("/")) { "Back to the queues" } };
        Self::new(title, render_empty_state(title, content))
    }
}

struct Section {
    label: &'static str,
    path: &'static str,
    requires_user: bool,
}

const SECTIONS: [Section; 5] = [
    Section { label: "Queues", path: "/", requires_user: false },
    Section { label: "Schedules", path: "/schedules", requires_user: false },
    Section { label: "Webhooks", path: "/webhooks", requires_user: true },
    Section { label: "Caches", path: "/caches", requires_user: true },
    Section { label: "Logins", path: "/logins", requires_user: true },
];

fn render_navigation(request: &PageRequest) -> Markup {
    // The search is in reverse because `/` is a prefix of every path.
    let current_path = SECTIONS.iter().map(|section| section.path).rfind(|path| request.path.starts_with(path));
    let user = request.principal.get_user();
    html! {
        nav aria-label="Sections" {
            @for section in SECTIONS.iter().filter(|section| user.is_some() || !section.requires_user) {
                @let is_current = current_path == Some(section.path);
                a href=(request.build_url(section.path)) aria-current=[is_current.then_some("page")] { (section.label) }
            }
        }
        .account {
            label.switch { input #live type="checkbox" role="switch" checked; "Live" }
            @if let Some(user) = user {
                span.user title=(user) { (user) }
                form method="post" action=(request.build_url("/sign-out")) { button { "Sign out" } }
            } @else {
                a.button href=(request.build_url("/sign-in")) { "Sign in" }
            }
        }
    }
}

/// Renders the empty dialog that `console.js` fills in for each call that requires confirmation.
fn render_confirmation_dialog() -> Markup {
    html! {
        dialog #confirmation aria-labelledby="confirmation-title" {
            form autocomplete="off" {
                h2 #confirmation-title {}
                p #confirmation-warning {}
                label.field {
                    span { "Type " code #confirmation-name {} " to confirm" }
                    input name="name" required autocapitalize="off" spellcheck="false";
                }
                p.form-error role="alert" {}
                footer { button type="button" data-close { "Cancel" } button.danger.primary type="submit" {} }
            }
        }
    }
}

pub fn render_document(request: &PageRequest, page: Page) -> Html<String> {
    let build_asset_url = |name| request.build_url(&format_asset_path(name));
    let document = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (page.title) " · Siding" }
                link rel="icon" href=(build_asset_url("icon.svg"));
                link rel="stylesheet" href=(build_asset_url("console.css"));
                script type="module" src=(build_asset_url("console.js")) {}
            }
            body {
                a.skip href="#content" { "Skip to the content" }
                header.top {
                    a.brand href=(request.build_url("/")) {
                        img src=(build_asset_url("icon.svg")) alt="" width="26" height="26"; "Siding"
                    }
                    @if request.is_authenticated { (render_navigation(request)) }
                }
                p #stale role="status" {}
                main #content { (page.content) }
                (render_confirmation_dialog())
                p #toast role="status" {}
            }
        }
    };
    Html(document.into_string())
}
