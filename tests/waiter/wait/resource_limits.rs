//! Memory, file descriptors and message size with many targets or many tries.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::harness::name_server::Response;
use crate::harness::sandbox::{BINARY, POD_RESOLV_CONF, Sandbox, wait_until};

fn build_target_list(count: usize) -> String {
    (0..count).map(|index| format!("t{index} ")).collect()
}

#[test]
fn thousand_targets_fit_the_usual_descriptor_limit() {
    let sandbox = Sandbox::new(POD_RESOLV_CONF, |query| {
        if query.name.starts_with('t') {
            Response::NxDomain
        } else {
            Response::from_address("127.0.0.7")
        }
    });
    let script = format!("ulimit -n 1024; exec $0 {}", build_target_list(1000));
    let mut waiter = sandbox.spawn(sandbox.build_command("sh").args(["-c", &script, BINARY]));
    waiter.wait_for_stderr("target=t999 reason=");
    sandbox
        .dns
        .set_handler(|_| Response::from_address("127.0.0.7"));
    let stderr = waiter.wait_for_exit().assert_ready_at("127.0.0.7").stderr;
    assert!(!stderr.contains("dns-error"), "{stderr}");
}

#[test]
fn timeout_with_many_targets_keeps_the_termination_log_short() {
    let sandbox = Sandbox::with_no_names();
    sandbox
        .run(&format!(
            "{} -q -t 2 --max-interval 1ms",
            build_target_list(1000)
        ))
        .assert_exit_code(124);
    let message = sandbox.read_file("termination-log").unwrap();
    assert!(
        message.contains("waiting for t0: ") && message.ends_with("997 more\n"),
        "{message}"
    );
}

#[test]
fn memory_and_descriptors_do_not_grow_over_100_000_failed_tries() {
    const TARGET_COUNT: usize = 20;
    let try_count = Arc::new(AtomicUsize::new(0));
    let counter = try_count.clone();
    // With no search list and no AAAA, each query is one try.
    let sandbox = Sandbox::new("options no-aaaa", move |_| {
        counter.fetch_add(1, Ordering::Relaxed);
        Response::NxDomain
    });
    let waiter = sandbox.start(&format!(
        "{} --max-interval 1ms",
        build_target_list(TARGET_COUNT)
    ));
    let process = format!("/proc/{}", waiter.child.id());
    let measure_usage_after = |count: usize| {
        for step in (0..=count).step_by(1000) {
            wait_until("more tries", || {
                (try_count.load(Ordering::Relaxed) >= step).then_some(())
            });
        }
        let status = fs::read_to_string(format!("{process}/status")).unwrap();
        let heap = status
            .lines()
            .find_map(|line| line.strip_prefix("RssAnon:"))
            .unwrap();
        let kilobytes: usize = heap.split_whitespace().next().unwrap().parse().unwrap();
        (
            kilobytes,
            fs::read_dir(format!("{process}/fd")).unwrap().count(),
        )
    };
    let (initial_usage, final_usage) = (measure_usage_after(5_000), measure_usage_after(105_000));
    assert!(
        final_usage.0 <= initial_usage.0 + 256
            && final_usage.1 <= initial_usage.1 + 3 * TARGET_COUNT,
        "{initial_usage:?} became {final_usage:?}"
    );
}
