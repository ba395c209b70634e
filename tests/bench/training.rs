//! The time until the first all-reduce of three PyTorch pods whose master is created late.

use std::path::Path;
use std::time::{Duration, Instant};

use crate::coredns::{CoreDns, build_kubernetes_plugin};
use crate::node::get_repository_path;
use crate::operator;
use crate::registry::Registry;
use crate::sample::{Sample, print_table_header, sleep_until};
use crate::three_pod_job::{ThreePodJob, Timeline, Trainer, WaitMode, get_unix_time};
use crate::waiter::{CACHES, format_cache_ttl};

const PULL_DURATION: Duration = Duration::from_secs(10);

/// From the creation of the master's pod, which is `late` seconds after the workers'.
fn run_with_late_master(job: ThreePodJob<'_>, late: f64, image: Option<&str>) -> Timeline {
    let start = Instant::now();
    job.start_workers(image);
    sleep_until(start, late);
    let created = get_unix_time();
    job.start_master();
    job.collect_timeline(created)
}

struct Series<'a> {
    trainer: Trainer,
    cache: u32,
    modes: &'a [WaitMode],
    runs: u32,
}

impl Series<'_> {
    /// Alternates between the wait modes. `measure` also gets a fraction that steps evenly from 0
    /// towards 1.
    fn run<T: Copy>(&self, measure: impl Fn(ThreePodJob<'_>, f64) -> T) -> Vec<Vec<T>> {
        let dns = CoreDns::start(&build_kubernetes_plugin(self.cache));
        let namespace = operator::create_namespace(&[]);
        // The first import of PyTorch reads it from disk.
        run_with_late_master(
            ThreePodJob::new(&namespace, &dns, self.trainer, WaitMode::Operator),
            0.0,
            None,
        );
        let round = |run: u32| {
            let share = f64::from(run) / f64::from(self.runs);
            let jobs = self
                .modes
                .iter()
                .map(|mode| ThreePodJob::new(&namespace, &dns, self.trainer, *mode));
            jobs.map(|job| measure(job, share)).collect()
        };
        let rounds: Vec<Vec<T>> = (0..self.runs).map(round).collect();
        (0..self.modes.len())
            .map(|mode| rounds.iter().map(|round| round[mode]).collect())
            .collect()
    }
}

fn collect_total_times(modes: &[Vec<Timeline>]) -> Vec<Sample> {
    let times = |runs: &Vec<Timeline>| runs.iter().map(|run| run.connected).collect();
    modes.iter().map(times).collect()
}

fn format_cells(samples: &[Sample], digits: usize) -> String {
    let cells = samples.iter().map(|sample| format!("{sample:.digits$}"));
    cells.collect::<Vec<String>>().join(" | ")
}

/// Returns a table row for each wait mode, with the duration of each stage.
fn format_profile(case: &str, modes: &[WaitMode], timelines: &[Vec<Timeline>]) -> Vec<String> {
    let row = |(mode, runs): (&WaitMode, &Vec<Timeline>)| {
        let stages: [fn(&Timeline) -> f64; 3] = [
            |run| run.started,
            |run| run.imported - run.started,
            |run| run.connected - run.imported,
        ];
        let stages = stages.map(|stage| runs.iter().map(stage).collect());
        format!("| {case} | {mode:?} | {} |", format_cells(&stages, 2))
    };
    modes.iter().zip(timelines).map(row).collect()
}

fn print_profiles(rows: &[String]) {
    println!();
    print_table_header("case | way | until the last trainer starts | its imports | meeting");
    println!("{}", rows.join("\n"));
}

const RATIOS: &str = "loop over operator | loop over `wrap`";

/// The last three samples are those of the loop, the operator and `wrap`.
fn format_ratios(times: &[Sample]) -> String {
    let [.., peer, plain, wrapped] = times else {
        panic!("too few ways");
    };
    let ratios = [plain, wrapped].map(|ours| format!("{:.2}x", peer.median() / ours.median()));
    ratios.join(" | ")
}

pub fn measure_late_master() {
    print_table_header(&format!(
        "misses cached | no waiter | busybox loop | operator | `wrap` | {RATIOS}"
    ));
    let modes = &[
        WaitMode::Nothing,
        WaitMode::Loop,
        WaitMode::Operator,
        WaitMode::Wrapped,
    ];
    let mut profiles = Vec::new();
    for cache in CACHES {
        let series = Series {
            trainer: Trainer::PyTorch,
            cache,
            modes,
            runs: 3,
        };
        let timelines = series.run(|job, share| run_with_late_master(job, 8.0 + 2.0 * share, None));
        let (case, times) = (format_cache_ttl(cache), collect_total_times(&timelines));
        println!(
            "| {case} | {} | {} |",
            format_cells(&times, 1),
            format_ratios(&times)
        );
        profiles.extend(format_profile(&case, modes, &timelines));
    }
    print_profiles(&profiles);
}

/// The operator's column in the first row of [`measure_late_master`].
pub fn sample_late_master() -> Sample {
    let series = Series {
        trainer: Trainer::PyTorch,
        cache: 30,
        modes: &[WaitMode::Operator],
        runs: 3,
    };
    collect_total_times(
        &series.run(|job, share| run_with_late_master(job, 8.0 + 2.0 * share, None)),
    )
    .remove(0)
}

pub fn measure_slow_pull() {
    print_table_header("busybox loop | operator | operator, `prepull: false`");
    let modes = &[WaitMode::Loop, WaitMode::Operator, WaitMode::WithoutPrepull];
    let series = Series {
        trainer: Trainer::PyTorch,
        cache: 0,
        modes,
        runs: 3,
    };
    let timelines = series.run(|job, share| {
        let registry = Registry::start(
            Path::new(&get_repository_path("target/images/python")),
            PULL_DURATION,
        );
        run_with_late_master(
            job,
            PULL_DURATION.as_secs_f64() + 2.0 + 2.0 * share,
            Some(&registry.image),
        )
    });
    println!("| {} |", format_cells(&collect_total_times(&timelines), 1));
}
