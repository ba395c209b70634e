//! Imports follow the order of the layer table in `docs/contributing.md`, and form no cycle.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// Each module's path, such as `operator::k8s::pod`, and its source.
type Sources = BTreeMap<String, String>;

/// Returns the layers, highest first. The manual holds the only list.
fn read_layers() -> Vec<String> {
    let manual = include_str!("../docs/contributing.md");
    let table = manual.split("| path under `src/` |").nth(1).unwrap();
    let rows = table.lines().skip(2).take_while(|row| row.starts_with('|'));
    rows.map(|row| to_module_path(row.split('`').nth(1).unwrap()))
        .collect()
}

fn to_module_path(path: &str) -> String {
    let path = path.trim_end_matches(".rs").trim_end_matches("/mod");
    path.trim_end_matches('/').replace('/', "::")
}

fn read_sources(root: &Path, directory: &Path, sources: &mut Sources) {
    for entry in std::fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            read_sources(root, &path, sources);
        } else {
            let module = to_module_path(path.strip_prefix(root).unwrap().to_str().unwrap());
            sources.insert(module, std::fs::read_to_string(path).unwrap());
        }
    }
}

fn is_within(module: &str, outer: &str) -> bool {
    format!("{module}::").starts_with(&format!("{outer}::"))
}

/// Every `a::b` path in some code, with each `a::{b, c::{d}}` spelled out.
fn extract_paths(code: &str) -> Vec<String> {
    let mut prefixes: Vec<String> = Vec::new();
    let (mut paths, mut word) = (Vec::new(), String::new());
    for character in code.chars() {
        if character.is_alphanumeric() || "_:".contains(character) {
            word.push(character);
            continue;
        }
        let path = prefixes.concat() + &word;
        if character == '{' && word.ends_with("::") {
            prefixes.push(word.clone());
        } else if !word.is_empty() && path.contains("::") {
            paths.push(path);
        }
        if character == '}' {
            prefixes.pop();
        }
        word.clear();
    }
    paths
}

/// The other files that a module's code names, its unit tests aside.
fn find_imports(module: &str, sources: &Sources) -> BTreeSet<String> {
    let code = sources[module]
        .split("#[cfg(test)]\nmod tests {")
        .next()
        .unwrap();
    let lines = code.lines().map(|line| line.split("//").next().unwrap());
    let mut imported = BTreeSet::new();
    for path in extract_paths(&lines.collect::<Vec<_>>().join("\n")) {
        let mut absolute: Vec<&str> = module.split("::").collect();
        for part in path.split("::") {
            match part {
                "crate" => absolute.clear(),
                "super" => drop(absolute.pop()),
                "self" => {}
                name => absolute.push(name),
            }
        }
        while !absolute.is_empty() && !sources.contains_key(&absolute.join("::")) {
            absolute.pop();
        }
        imported.insert(absolute.join("::"));
    }
    imported.retain(|other| other != module && !other.is_empty());
    imported
}

fn find_violations(sources: &Sources) -> Vec<String> {
    let layers = read_layers();
    let depth = |module: &str| layers.iter().position(|layer| is_within(module, layer));
    let modules = sources.keys().filter(|module| !module.ends_with("::tests"));
    let mut graph: BTreeMap<_, _> = modules
        .map(|module| (module.clone(), find_imports(module, sources)))
        .collect();

    let mut violations = Vec::new();
    for (module, imported) in &graph {
        if depth(module).is_none() && !["lib", "operator"].contains(&module.as_str()) {
            violations.push(format!("{module} is in no layer"));
        }
        for other in imported {
            let crosses = is_within(module, "waiter") && is_within(other, "operator");
            if crosses || depth(other) < depth(module) {
                violations.push(format!("{module} may not import {other}"));
            }
        }
    }
    // A module that imports nothing, or that nothing imports, is in no cycle.
    loop {
        let before = graph.clone();
        graph.retain(|module, imported| {
            imported.iter().any(|other| before.contains_key(other))
                && before.values().any(|others| others.contains(module))
        });
        if graph.len() == before.len() {
            break;
        }
    }
    if !graph.is_empty() {
        violations.push(format!("an import cycle among {:?}", graph.keys()));
    }
    violations
}

#[test]
fn imports_point_one_way() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut sources = Sources::new();
    read_sources(&root, &root, &mut sources);
    assert!(find_imports("waiter", &sources).contains("common::logging"));
    assert_eq!(find_violations(&sources), [""; 0]);
}

#[test]
fn each_kind_of_violation_is_detected() {
    for (module, code, expected) in [
        (
            "common::a",
            "use crate::waiter::b::Thing;",
            "common::a may not import waiter::b",
        ),
        (
            "common::a",
            "use crate::{common::b, waiter::{b}};",
            "common::a may not import waiter::b",
        ),
        (
            "waiter::a",
            "fn f() { crate::operator::k8s::g() }",
            "may not import operator::k8s",
        ),
        (
            "operator::k8s::a",
            "use super::super::admission::admit;",
            "may not import operator::admission",
        ),
        (
            "common::c",
            "use super::b::Thing;",
            r#"an import cycle among ["common::b", "common::c"]"#,
        ),
        ("utils", "", "utils is in no layer"),
    ] {
        let others = [
            ("waiter::b", ""),
            ("operator::k8s", ""),
            ("operator::admission", ""),
            ("common::b", "use super::c;"),
            ("common::c", ""),
        ];
        let sources = others.into_iter().chain([(module, code)]);
        let found = find_violations(
            &sources
                .map(|(name, code)| (name.into(), code.into()))
                .collect(),
        );
        assert!(found.len() == 1 && found[0].contains(expected), "{found:?}");
    }
}
