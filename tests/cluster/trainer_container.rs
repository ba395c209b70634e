//! The label adds no process, hook or hosts file to a trainer's container, and blocks no job whose
//! pods start in another order than master first.

use crate::comparison::assert_same_with_and_without_label;
use crate::workloads::read_case;

const SUCCEEDED: &str = "Succeeded";

/// Both pods must succeed, and log each of `lines`, which is sorted.
fn assert_both_pods_log(case_name: &str, lines: &[&str]) {
    let results = [SUCCEEDED].iter().chain(lines);
    let expected = Vec::from_iter(results.flat_map(|line| [*line; 2]));
    assert_same_with_and_without_label(&read_case(case_name), &expected);
}

#[test]
fn launcher_reaps_only_its_own_children() {
    let lines = [
        "local rank 0 exited with 0",
        "local rank 1 exited with 0",
        "processes ['1']",
    ];
    assert_both_pods_log("unknown-child", &lines);
}

#[test]
fn script_reads_its_own_address_from_the_hosts_file() {
    assert_both_pods_log("hosts-read", &["own_ip is POD_IP"]);
}

#[test]
fn trainer_shares_the_hosts_file_with_a_sidecar() {
    assert_both_pods_log("hosts-unshared", &["dataset-cache is in /etc/hosts"]);
}

#[test]
fn script_overrides_the_master_in_the_hosts_file() {
    assert_both_pods_log("hosts-override", &["master=[127.0.0.77]"]);
}

#[test]
fn trainer_that_exits_at_once_causes_no_hook_failure() {
    assert_both_pods_log("immediate-exit", &["finished"]);
}

#[test]
fn master_that_waits_for_its_workers_does_not_block_them() {
    let publishing = read_case("master-waits-first");
    let ready_only = publishing.replace("  publishNotReadyAddresses: true\n", "");
    let explicit_master =
        format!("{ready_only}        env: [{{name: MASTER_ADDR, value: launch-0.launch}}]\n");
    let expected = [SUCCEEDED, SUCCEEDED, "the launcher has reached its worker"];
    std::thread::scope(|scope| {
        for manifests in [&publishing, &ready_only, &explicit_master] {
            scope.spawn(|| assert_same_with_and_without_label(manifests, &expected));
        }
    });
}

#[test]
fn independent_indexes_run_after_index_0_has_failed() {
    let expected = [
        "Failed",
        SUCCEEDED,
        SUCCEEDED,
        "trial 0 has a bad parameter",
        "trial 1 has finished",
        "trial 2 has finished",
    ];
    let logs = assert_same_with_and_without_label(&read_case("independent-indexes"), &expected);
    assert!(logs.contains("WARN  the master has failed"), "{logs}");
}
