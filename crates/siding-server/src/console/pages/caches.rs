//! The list of caches.

use maud::{Markup, html};

use crate::{
    console::{
        api_call::ApiCall,
        fields::{Field, FieldKind, render_app_field},
        format::format_integer,
        layout::Page,
        request::{PageRequest, format_resource_path},
        widgets::{self, render_property},
    },
    error::Result,
    service::caches::CacheView,
    util::units::format_bytes,
};

pub async fn list_caches(request: PageRequest) -> Result<Page> {
    request.principal.authorize_secrets(request.principal.get_default_app())?;
    let caches = request.state.caches.list_cache_views(request.principal.get_confined_app()).await;
    let actions = html! {
        @if !caches.is_empty() { (widgets::render_secrets_toggle(&request)) }
        @if request.is_admin() { (render_create_dialog(&request)) }
    };
    let content = html! {
        #caches data-live {
            @for cache in &caches { (render_cache(&request, cache)) }
            @if caches.is_empty() {
                @let hint = html! { p { "The admin can create a Redis-compatible cache for an app." } };
                (widgets::render_empty_state("No caches", hint))
            }
        }
    };
    Ok(Page::with_heading("Caches", "Valkey servers that Siding starts and supervises.", actions, content))
}

fn render_create_dialog(request: &PageRequest) -> Markup {
    let eviction_policies = FieldKind::Select(&[
        ("allkeys-lru", "Evict the least recently used key"),
        ("allkeys-lfu", "Evict the least frequently used key"),
        ("volatile-lru", "Evict only keys with a TTL"),
        ("noeviction", "Refuse writes"),
    ]);
    let fields = html! {
        (render_app_field(request))
        (Field::new(FieldKind::Text, "name", "Name").required())
        (Field::new(FieldKind::Megabytes, "memory_bytes", "Memory, in MB").placeholder("256"))
        (Field::new(eviction_policies, "eviction", "When full"))
        (Field::new(FieldKind::Checkbox, "persist", "Persist to disk"))
        (Field::new(FieldKind::Megabytes, "storage_bytes", "Disk, in MB").placeholder("Four times the memory"))
    };
    let call = ApiCall::new("POST", request.build_api_url("/apps/{app}/caches"), "Cache created");
    call.render_dialog("New cache", "Create", fields)
}

fn render_usage_bar(used_bytes: u64, max_bytes: u64) -> Markup {
    html! {
        (format_bytes(used_bytes)) " of " (format_bytes(max_bytes))
        progress value=(used_bytes) max=(max_bytes) aria-hidden="true" {}
    }
}

fn render_actions(request: &PageRequest, cache: &CacheView) -> Markup {
    let url = request.build_api_url(&format_resource_path(&cache.app, "caches", &cache.name));
    let rotate_call = ApiCall::new("POST", format!("{url}/rotate-password"), "Password rotated")
        .with_confirmation(&cache.name, "New connections will need the new password. Existing connections stay open.");
    let delete_call = ApiCall::new("DELETE", url, "Cache deleted")
        .with_confirmation(&cache.name, "The cache will be stopped, and its keys and files permanently deleted.");
    html! { .actions { (rotate_call.render_button("Rotate password")) (delete_call.render_button("Delete")) } }
}

fn render_cache(request: &PageRequest, cache: &CacheView) -> Markup {
    let spec = request.state.caches.list_cache_specs(Some(&cache.app)).into_iter().find(|spec| spec.name == cache.name);
    let url =
        spec.map(|spec| spec.to_url().replace(&spec.password, widgets::mask_secret(request, Some(&spec.password))));
    let color_class = match cache.state.as_str() {
        "running" => "good",
        "restarting" | "refusing_writes" => "bad",
        _ => "neutral",
    };
    html! {
        section.card {
            .toolbar {
                .titled {
                    h2 { span.muted { (cache.app) " / " } (cache.name) }
                    span.badge.capitalized.(color_class) { (cache.state.replace('_', " ")) }
                    @if cache.redis_url_names == cache.name { span.badge { "REDIS_URL" } }
                }
                @if request.is_admin() { (render_actions(request, cache)) }
            }
            @if let Some(error) = &cache.problem { p.notice.bad.capitalized { (error) } }
            dl.properties.horizontal {
                @if let Some(usage) = cache.usage {
                    (render_property("Memory", render_usage_bar(usage.memory_bytes, cache.memory_bytes)))
                    @if let Some(max_bytes) = cache.storage_bytes {
                        (render_property("Disk", render_usage_bar(usage.disk_bytes, max_bytes)))
                    }
                    (render_property("Keys", format_integer(usage.keys)))
                    @let hit_rate = usage.hit_rate.map(|rate| format!("{:.1}%", rate * 100.0));
                    (render_property("Hit rate", hit_rate.as_deref().unwrap_or("No reads yet")))
                    (render_property("Evictions", format_integer(usage.evictions)))
                }
                (render_property("When full", cache.eviction.to_string()))
                (render_property("Node", &cache.node))
            }
            (widgets::render_copyable_block(url.unwrap_or_default()))
        }
    }
}
