//! Finds the paths that source files import. The layer tests of the library and of the server share it.

use std::{
    fs,
    path::{Path, PathBuf},
};

use regex_lite::Regex;

pub fn list_source_files(directory: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(list_source_files(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    files
}

/// Appends each path of the use tree that starts at `tokens[*index]` to `paths`, and advances `index` past the tree.
fn expand_use_tree<'a>(tokens: &[&'a str], index: &mut usize, mut prefix: Vec<&'a str>, paths: &mut Vec<Vec<&'a str>>) {
    while tokens[*index] != "{" {
        match tokens[*index] {
            "crate" => prefix.clear(),
            "super" => {
                prefix.pop();
            }
            "self" => {}
            segment => prefix.push(segment),
        }
        *index += 1;
        if tokens.get(*index) != Some(&"::") {
            return paths.push(prefix);
        }
        *index += 1;
    }
    while tokens[*index] != "}" {
        *index += 1;
        if tokens[*index] != "}" {
            expand_use_tree(tokens, index, prefix.clone(), paths);
        }
        // Skips an `as` clause.
        while ![",", "}"].contains(&tokens[*index]) {
            *index += 1;
        }
    }
    *index += 1;
}

/// Returns the absolute form of each `crate::` and `super::` path in `source`, which is the text of `module`.
pub fn list_referenced_paths<'a>(module: &[&'a str], source: &'a str) -> Vec<Vec<&'a str>> {
    let token_pattern = Regex::new(r"(?m)^\s*//.*$|::|\w+|\S").unwrap();
    let tokens: Vec<_> = token_pattern.find_iter(source).map(|token| token.as_str()).collect();
    let mut current_module = module.to_vec();
    let mut paths = Vec::new();
    let mut index = 0;
    while index < tokens.len() {
        match tokens[index..] {
            ["crate" | "super", "::", ..] => expand_use_tree(&tokens, &mut index, current_module.clone(), &mut paths),
            // An inline test module is the last item of its file.
            ["mod", "tests", "{", ..] => {
                current_module.push("tests");
                index += 1;
            }
            _ => index += 1,
        }
    }
    paths
}
