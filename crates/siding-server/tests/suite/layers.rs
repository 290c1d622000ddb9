//! Imports point down: each module imports only from lower layers, and no adapter imports another.

use std::{fs, path::Path};

use crate::import_scanner::{list_referenced_paths, list_source_files};

/// The top-level modules, lowest layer first.
const LAYERS: [&str; 11] =
    ["util", "error", "config", "net", "auth", "service", "http", "protocol", "console", "server", "cli"];
/// The modules of `service`, lowest layer first.
const SERVICES: [&str; 15] = [
    "names",
    "apps",
    "logins",
    "topology",
    "connection_registry",
    "consumer_registry",
    "webhooks",
    "redrive",
    "caches",
    "metrics_history",
    "provisioning",
    "environment",
    "export",
    "import",
    "backup",
];

fn get_rank(order: &[&str], name: &str) -> usize {
    order.iter().position(|known| *known == name).unwrap_or_else(|| panic!("add the module {name:?} to {order:?}"))
}

fn is_import_allowed(module: &[&str], path: &[&str]) -> bool {
    match (module, path) {
        (["service", importer, ..], ["service", imported, ..]) => {
            get_rank(&SERVICES, imported) <= get_rank(&SERVICES, importer)
        }
        (["protocol", importer, ..], ["protocol", imported, ..]) => importer == imported,
        (["console", ..], ["protocol", ..]) => false,
        _ => get_rank(&LAYERS, path[0]) <= get_rank(&LAYERS, module[0]),
    }
}

fn list_violations(module: &[&str], source: &str) -> Vec<String> {
    let mut paths = list_referenced_paths(module, source);
    paths.retain(|path| !is_import_allowed(module, path));
    paths.iter().map(|path| format!("{} imports {}", module.join("::"), path.join("::"))).collect()
}

#[test]
fn imports_point_down() {
    let source_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let files = list_source_files(&source_directory);
    assert!(files.len() > LAYERS.len());
    let mut violations = Vec::new();
    for file in files {
        let relative_path = file.strip_prefix(&source_directory).unwrap().with_extension("");
        let module: Vec<_> = relative_path.to_str().unwrap().split('/').filter(|segment| *segment != "mod").collect();
        if module != ["lib"] && module != ["main"] {
            violations.extend(list_violations(&module, &fs::read_to_string(&file).unwrap()));
        }
    }
    assert_eq!(violations, Vec::<String>::new());
}

#[test]
fn check_detects_each_kind_of_violation() {
    for (module, source, expected_path) in [
        ("auth", "use crate::{error::Result as R, service::{apps::AppService,},};", "service::apps::AppService"),
        ("service::apps", "use super::{names, logins::LoginService};", "service::logins::LoginService"),
        ("protocol::native::admin", "super::super::amqp::serve();", "protocol::amqp::serve"),
        ("console::pages", "use crate::protocol::{self};", "protocol"),
    ] {
        let segments: Vec<_> = module.split("::").collect();
        assert_eq!(list_violations(&segments, source), [format!("{module} imports {expected_path}")]);
    }
}
