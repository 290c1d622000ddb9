//! The style sheet, script and icon, which are embedded in the binary.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::{Arc, LazyLock},
};

use axum::{Router, http::header, routing::get};

use super::ConsoleState;

/// The file name, content type and content of each asset.
const ASSETS: [(&str, &str, &str); 3] = [
    ("console.css", "text/css; charset=utf-8", include_str!("assets/console.css")),
    ("console.js", "text/javascript; charset=utf-8", include_str!("assets/console.js")),
    ("icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
];

/// Returns the path of the asset `name`. It includes a content hash, so browsers can cache the asset indefinitely.
pub fn format_asset_path(name: &str) -> String {
    static CONTENT_HASH: LazyLock<u64> = LazyLock::new(|| {
        let mut hasher = DefaultHasher::new();
        ASSETS.hash(&mut hasher);
        hasher.finish()
    });
    format!("/assets/{name}?v={:x}", *CONTENT_HASH)
}

pub fn build_routes() -> Router<Arc<ConsoleState>> {
    let mut router = Router::new();
    for (name, content_type, content) in ASSETS {
        let headers = [(header::CONTENT_TYPE, content_type), (header::CACHE_CONTROL, "max-age=31536000, immutable")];
        router = router.route(&format!("/assets/{name}"), get((headers, content)));
    }
    router
}
