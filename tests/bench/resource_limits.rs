//! What one tenant's objects cost the operator, at one size and at ten times that.

use std::time::{Duration, Instant};

use serde_json::Value;

use crate::client::delete_namespace;
use crate::expensive_objects::{
    build_gating_rendezvous, build_long_string_job, build_with_tolerations, create_named,
};
use crate::large_pods::SHAPES;
use crate::namespace::Namespace;
use crate::operator::{self, INJECT};
use crate::sample::{Sample, print_table_header, read_cpu_seconds, read_memory_megabytes};

const SETTLE_DURATION: Duration = Duration::from_secs(5);

pub fn measure_resource_limits() {
    operator::ensure_installed();
    print_table_header("a new leader with | its peak, MB | its CPU, s | open files");
    for count in [100, 1000] {
        measure_leader_cost(
            &format!("{count} Rendezvous that gate on 32 objects each"),
            |tenant| {
                for number in 0..count {
                    create_named(
                        tenant,
                        "rendezvous",
                        &format!("r{number}"),
                        build_gating_rendezvous(number),
                    )
                    .unwrap();
                }
            },
        );
    }
    for count in [14, 140] {
        measure_leader_cost(&format!("{count} RendezvousJobs of 1.2 MB"), |tenant| {
            for number in 0..count {
                create_named(
                    tenant,
                    "rendezvousjobs",
                    &format!("j{number}"),
                    build_long_string_job(),
                )
                .unwrap();
            }
        });
    }
    println!();
    print_table_header("a pod with many | ms in admission with 1,000 | with 10,000");
    let tolerations = [1000, 10_000].map(|count| {
        let (tenant, (rendezvous, pod)) =
            (Namespace::new(&[INJECT]), build_with_tolerations(count));
        create_named(&tenant, "rendezvous", "r", rendezvous).unwrap();
        tenant.wait_for_reason("rendezvous/r", "NoPods");
        let spent = measure_admission_time(&tenant, &pod);
        delete_namespace(tenant);
        spent
    });
    let print = |name: &str, [small, large]: [Sample; 2]| {
        println!("| {name} | {small:.1} | {large:.1} |");
    };
    print("tolerations, in its Rendezvous too", tolerations);
    let tenant = Namespace::new(&[INJECT]);
    for (name, shape) in SHAPES {
        print(
            name,
            [1000, 10_000].map(|count| measure_admission_time(&tenant, &shape(count))),
        );
    }
    delete_namespace(tenant);
}

/// In milliseconds. Whether the API server then finds the pod valid does not matter.
fn measure_admission_time(tenant: &Namespace, pod: &Value) -> Sample {
    let spent = || -> f64 {
        let replicas = operator::list_replicas();
        let seconds = replicas
            .iter()
            .filter_map(|replica| replica.get_metric("admission_duration_seconds_sum", &[]));
        seconds.sum::<f64>() * 1000.0
    };
    let admit = |_| {
        let before = spent();
        let _ = tenant.dry_run(pod);
        spent() - before
    };
    (0..5).map(admit).collect()
}

fn measure_leader_cost(label: &str, create: impl Fn(&Namespace)) {
    let tenant = Namespace::new(&[INJECT]);
    create(&tenant);
    operator::stop();
    operator::start();
    let (leader, start) = (operator::find_leader().get_pid(), Instant::now());
    let mut cpu = 0.0;
    // Until it has nothing more to do.
    while start.elapsed() < SETTLE_DURATION || read_cpu_seconds(leader) - cpu > 0.05 {
        cpu = read_cpu_seconds(leader);
        std::thread::sleep(SETTLE_DURATION);
    }
    let files = std::fs::read_dir(format!("/proc/{leader}/fd"))
        .unwrap()
        .count();
    println!(
        "| {label} | {:.1} | {cpu:.2} | {files} |",
        read_memory_megabytes(leader, "VmHWM")
    );
    delete_namespace(tenant);
}
