//! The list of logins, and the page of one login.

use maud::{Markup, html};

use crate::{
    auth::login::{LOGIN_KIND, Login},
    console::{
        api_call::ApiCall,
        fields::{Field, FieldKind, render_app_field},
        format::format_integer,
        layout::Page,
        request::{PageRequest, format_resource_path},
        snippets::render_snippet_card,
        widgets::{self, render_property},
    },
    error::{Result, ServiceError},
    service::apps::{get_account_id, get_vhost_name},
    util::{units::format_bytes, url::escape_url_component},
};

pub async fn list_logins(request: PageRequest) -> Result<Page> {
    request.principal.authorize_secrets(request.principal.get_default_app())?;
    let documents = request.state.engine.list_documents(LOGIN_KIND, None);
    let logins: Vec<_> = documents
        .iter()
        .filter_map(|document| document.parse_value::<Login>())
        .filter(|login| login.password.is_some() && request.principal.authorize_app(&login.app).is_ok())
        .collect();
    let hint = html! { p { "Create a login for each program, instead of sharing the admin token." } };
    let table = widgets::render_paginated_table(
        &request,
        &logins,
        &["User", "App", "Queue", "#Created", ""],
        |login| render_cells(&request, login),
        widgets::render_empty_state("No logins", hint),
    );
    let description = "A login is a user and password for one app. It is valid for HTTP, SQS and AMQP.";
    let actions = html! { @if request.is_admin() { (render_create_dialog(&request)) } };
    Ok(Page::with_heading("Logins", description, actions, table))
}

pub async fn show_login(request: PageRequest) -> Result<Page> {
    request.principal.authorize_secrets(request.principal.get_default_app())?;
    let user = request.get_path_parameter("user");
    let login = request.state.logins.find_login(user);
    // Both cases get the same error, so that it does not reveal the logins of other apps.
    let Some(login) = login.filter(|login| login.password.is_some() && is_password_readable(&request, login)) else {
        return Err(ServiceError::not_found(format!("login {user:?} does not exist, or you may not view it")));
    };
    let queues = request.state.logins.list_login_queues(&login);
    let stored_bytes: u64 = request.state.engine.count_messages(&queues).await?.iter().map(|counts| counts.bytes).sum();
    let password = widgets::mask_secret(&request, login.password.as_deref());
    let content = html! {
        section.card {
            dl.properties.horizontal {
                (render_property("App", &login.app))
                (render_property("AMQP virtual host", get_vhost_name(&login.app)))
                (render_property("SQS account", get_account_id(&login.app)))
                (render_property("Queues", format_integer(queues.len() as u64)))
                (render_property("Stored", format_bytes(stored_bytes)))
                @if let Some(max_bytes) = login.storage_bytes {
                    (render_property("Storage quota", format_bytes(max_bytes)))
                }
                (render_property("Password", html! { code { (password) } }))
            }
        }
        (render_snippet_card(&request, "Connect", &login.app, login.queue.as_deref().unwrap_or("orders"), Some(&login)))
    };
    Ok(Page::with_heading(&login.user, "Login", render_actions(&request, &login), content))
}

/// A login can list the other logins of its app, but can read only its own password.
fn is_password_readable(request: &PageRequest, login: &Login) -> bool {
    request.is_admin() || request.principal.get_user() == Some(&login.user)
}

fn render_create_dialog(request: &PageRequest) -> Markup {
    let fields = html! {
        (render_app_field(request))
        (Field::new(FieldKind::PathParameter, "user", "User").required().hint("A random password is generated."))
    };
    ApiCall::new("PUT", request.build_api_url("/apps/{app}/logins/{user}"), "Login created")
        .with_redirect(request.build_url("/logins/{user}"))
        .render_dialog("New login", "Create", fields)
}

fn render_actions(request: &PageRequest, login: &Login) -> Markup {
    if !request.is_admin() {
        return html! {};
    }
    let url = request.build_api_url(&format_resource_path(&login.app, "logins", &login.user));
    let rotate_call = ApiCall::new("POST", format!("{url}/rotate-password"), "Password rotated")
        .with_confirmation(&login.user, "The current password will become invalid. Existing connections stay open.");
    let delete_call = ApiCall::new("DELETE", url, "Login deleted")
        .with_confirmation(&login.user, "The login's connections will be closed. Its queues are not deleted.")
        .with_redirect(request.build_url("/logins"));
    html! { (rotate_call.render_button("Rotate password")) (delete_call.render_button("Delete")) }
}

fn render_cells(request: &PageRequest, login: &Login) -> Markup {
    html! {
        td.primary-cell {
            @if is_password_readable(request, login) {
                a.name href={ (request.build_url("/logins/")) (escape_url_component(&login.user)) } { (login.user) }
            } @else { span.name { (login.user) } }
        }
        td data-label="App" { (login.app) }
        td data-label="Queue" {
            @if let Some(queue_name) = &login.queue { (widgets::render_queue_link(request, &login.app, queue_name)) }
        }
        td.numeric data-label="Created" { (widgets::render_relative_time(request, login.created_at)) }
        td.buttons { (render_actions(request, login)) }
    }
}
