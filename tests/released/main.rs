//! Backward compatibility: both binaries still accept each release's inputs, and still produce its
//! outputs. The fixtures never change.
//! The part that needs a cluster is in `tests/cluster/faults/released.rs`.
//!
//! `PROGRAMS=$PWD/target/released/target/images` runs the same tests against the latest release itself.

mod compatibility;
#[cfg(feature = "operator")]
mod operator;
mod sandbox;
mod waiter;

use std::path::{Path, PathBuf};

use serde_json::json;

const LATEST: &str = compatibility::RELEASES[compatibility::RELEASES.len() - 1];

fn get_fixture_path(release: &str, name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/released/fixtures")
        .join(release)
        .join(name)
}

fn read_fixture(release: &str, name: &str) -> String {
    std::fs::read_to_string(get_fixture_path(release, name)).unwrap()
}

/// Returns `built_path`, or the file of the same name in `$PROGRAMS` if that is set.
fn get_program_path(built_path: &str) -> PathBuf {
    match std::env::var_os("PROGRAMS") {
        Some(directory) => Path::new(&directory).join(Path::new(built_path).file_name().unwrap()),
        None => built_path.into(),
    }
}

#[test]
fn json_subset_allows_additions_and_rejects_removals_and_changes() {
    let released = json!({"a": 1, "list": ["x", {"name": "n", "value": 1}]});
    let extended = json!({"a": 1, "b": 2, "list": [{"name": "n", "value": 1, "c": 3}, "y", "x"]});
    compatibility::assert_json_subset(&released, &extended);
    for changed in [
        json!({"list": ["x", {"name": "n", "value": 1}]}),
        json!({"a": 2, "list": ["x", {"name": "n", "value": 1}]}),
        json!({"a": 1, "list": [{"name": "n", "value": 1}]}),
        json!({"a": 1, "list": ["x", {"name": "n", "value": 2}]}),
        json!({"a": 1, "list": ["x"]}),
    ] {
        let result =
            std::panic::catch_unwind(|| compatibility::assert_json_subset(&released, &changed));
        assert!(result.is_err(), "{changed}");
    }
}
