//! Checks that each module of `siding-core` and `siding` imports only from the layers below it.

use std::{collections::HashMap, fs, path::Path};

use crate::import_scanner::{list_referenced_paths, list_source_files};

/// The top-level modules of each crate, lowest layer first.
const CORE_LAYERS: &[&str] = &[
    "limits",
    "random",
    "retry",
    "tls",
    "serde_error",
    "error",
    "time",
    "model",
    "schedule",
    "store",
    "routing",
    "engine",
];
const SIDING_LAYERS: &[&str] =
    &["tls", "trace", "wire", "remote", "job", "middleware", "worker", "webhook", "api", "testing", "internal"];

/// Removes comments, whose doc links may point anywhere, and the unit tests at the end of the file.
fn strip_non_code(source: &str) -> String {
    let lines = source.lines().take_while(|line| *line != "mod tests {");
    lines.filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

/// Maps the name of each module, and of each item that `root_source` re-exports from one, to its layer index.
fn index_root_names(root_source: &str, layers: &[&str]) -> HashMap<String, usize> {
    // The scanner finds only paths that start with `crate` or `super`.
    let absolute_source = root_source.replace("pub use ", "pub use crate::");
    let reexported_paths = list_referenced_paths(&[], &absolute_source);
    let mut layer_indexes = HashMap::new();
    for (layer_index, layer) in layers.iter().enumerate() {
        layer_indexes.insert((*layer).to_owned(), layer_index);
        for path in &reexported_paths {
            if let [module, name, ..] = path[..]
                && module == *layer
            {
                layer_indexes.insert(name.to_owned(), layer_index);
            }
        }
    }
    layer_indexes
}

/// Returns the names of higher layers that `source`, the file at `relative_path`, imports from the crate root.
fn find_upward_imports(relative_path: &Path, source: &str, layer_indexes: &HashMap<String, usize>) -> Vec<String> {
    let module_path = relative_path.with_extension("");
    let segments: Vec<_> = module_path.iter().map(|segment| segment.to_str().unwrap()).collect();
    let own_index = layer_indexes.get(segments[0]).unwrap_or_else(|| panic!("module {} has no layer", segments[0]));
    let module: Vec<_> = segments.iter().copied().filter(|segment| *segment != "mod").collect();
    let code = strip_non_code(source);
    let root_names = list_referenced_paths(&module, &code).into_iter().filter_map(|path| path.first().copied());
    let is_upward = |name: &&str| layer_indexes.get(*name).is_some_and(|index| index > own_index);
    root_names.filter(is_upward).map(str::to_owned).collect()
}

fn assert_imports_point_down(crate_name: &str, layers: &[&str]) {
    let source_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(crate_name).join("src");
    let root_source = strip_non_code(&fs::read_to_string(source_directory.join("lib.rs")).unwrap());
    let layer_indexes = index_root_names(&root_source, layers);
    let mut violations = Vec::new();
    for path in list_source_files(&source_directory) {
        let relative_path = path.strip_prefix(&source_directory).unwrap();
        if relative_path == Path::new("lib.rs") || relative_path.to_str().unwrap().ends_with("tests.rs") {
            continue;
        }
        for name in find_upward_imports(relative_path, &fs::read_to_string(&path).unwrap(), &layer_indexes) {
            violations.push(format!("{} imports {name}", relative_path.display()));
        }
    }
    assert!(violations.is_empty(), "imports in {crate_name} point to a higher layer: {violations:#?}");
}

#[test]
fn core_imports_point_down() {
    assert_imports_point_down("siding-core", CORE_LAYERS);
}

#[test]
fn siding_imports_point_down() {
    assert_imports_point_down("siding", SIDING_LAYERS);
}

#[test]
fn check_detects_direct_reexported_and_relative_imports() {
    let layer_indexes = index_root_names("pub use low::Low; pub use high::{High, Other};", &["low", "middle", "high"]);
    let source =
        "use crate::{Low, low::{High}, Other};\n/// [`crate::High`]\nuse crate::high::A;\nuse super::super::High;";
    assert_eq!(find_upward_imports(Path::new("middle/file.rs"), source, &layer_indexes), ["Other", "high", "High"]);
}
