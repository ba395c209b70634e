//! Renders a report as text or JSON. Every string passes through `sanitize_line`, because any user
//! who can create a pod controls its names, messages and logs.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::{Value, json};

use super::report::{MAX_GROUPS_SHOWN, Report, WaitReport};
use crate::operator::diagnosis::cause::sanitize_line;
use crate::operator::diagnosis::timeline::{Stage, StageTime, Timeline};

const MAX_NAMES_SHOWN: usize = 3;
const MAX_CONDITIONS_SHOWN: usize = 4;
const MAX_WARNINGS_SHOWN: usize = 4;
const MAX_ROW_CHARS: usize = 800;

pub fn render_json(report: &Report) -> String {
    let mut value = json!(report);
    sanitize_strings(&mut value);
    format!("{value:#}\n")
}

/// JSON escapes only some control characters, and `jq -r` would restore those.
fn sanitize_strings(value: &mut Value) {
    match value {
        Value::String(text) => *text = sanitize_line(text),
        Value::Array(items) => items.iter_mut().for_each(sanitize_strings),
        Value::Object(fields) => fields.values_mut().for_each(sanitize_strings),
        _ => {}
    }
}

/// The text for one object: its first groups, a timeline, warnings and conditions.
pub fn render_object_report(report: &Report) -> String {
    let mut text = format!("{} {} in {}", report.kind, report.name, report.namespace);
    text = sanitize_line(&text) + "\n";
    for (index, wait) in report.waits.iter().take(MAX_GROUPS_SHOWN).enumerate() {
        text += "\n";
        text.extend(format_group_rows(wait));
        // To fit 24 lines, only the first group has a timeline, with bars if there are few groups.
        if let Some(timeline) = wait.timeline.as_ref().filter(|_| index == 0) {
            text += &format_row("Start", &format_timeline_summary(timeline));
            if report.waits.len() < MAX_GROUPS_SHOWN {
                text.extend(
                    format_timeline_bars(timeline)
                        .iter()
                        .map(|bar| format!("{:9}{bar}\n", "")),
                );
            }
        }
    }
    match report.waits.len() {
        0 => text += "\nIt has no pod that has a waiter, or should have one.\n",
        count if count > MAX_GROUPS_SHOWN => {
            text += &format!(
                "\n{} more groups are in -o json.\n",
                count - MAX_GROUPS_SHOWN
            );
        }
        _ => {}
    }
    text.extend(format_warning_rows(report));
    // Unless a live pod has a cause, the object's conditions may be the best explanation.
    if !report.waits.iter().any(|wait| wait.stuck && wait.pods > 0) {
        let conditions = report.conditions.iter().rev();
        let conditions = conditions.filter(|condition| !condition.message.is_empty());
        for condition in conditions.take(MAX_CONDITIONS_SHOWN) {
            let summary = format!(
                "{}={}, {}: {}",
                condition.kind, condition.status, condition.reason, condition.message
            );
            text += &format_row("Status", &summary);
        }
    }
    text + &format_forbidden_resources(report)
}

pub fn format_forbidden_resources(report: &Report) -> String {
    if report.forbidden.is_empty() {
        return String::new();
    }
    let kinds = sanitize_line(&report.forbidden.join(", "));
    format!("\nYou may not read {kinds}, so this may miss the cause.\n")
}

/// One row for each distinct admission warning that no diagnosis quotes.
fn format_warning_rows(report: &Report) -> Vec<String> {
    let diagnoses = report
        .waits
        .iter()
        .filter_map(|wait| wait.diagnosis.as_ref());
    let mut warnings = BTreeSet::from_iter(report.waits.iter().flat_map(|wait| &wait.warnings));
    for quoted in diagnoses.filter_map(|diagnosis| diagnosis.quoted_warning.as_ref()) {
        warnings.remove(&quoted.message);
    }
    let shown = warnings.iter().take(MAX_WARNINGS_SHOWN);
    let mut rows = Vec::from_iter(shown.map(|warning| format_row("Warning", warning)));
    if warnings.len() > rows.len() {
        rows.push(format_row(
            "Warning",
            &format!("{} more are in -o json.", warnings.len() - rows.len()),
        ));
    }
    rows
}

fn format_group_rows(wait: &WaitReport) -> Vec<String> {
    let mut rows = Vec::new();
    let age = format_seconds(wait.seconds);
    let (count, names) = (
        format_pod_count(wait.waiting.len()),
        format_names(&wait.waiting),
    );
    if wait.gave_up {
        rows.push(format_row("Gave up", &format!("{count}: {names}")));
    } else if !wait.waiting.is_empty() {
        rows.push(format_row(
            "Waiting",
            &format!("{count}, for {age}: {names}"),
        ));
    }
    if wait.passed > 0 {
        rows.push(format_row("Passed", &format_pod_count(wait.passed)));
    }
    if wait.wrapped > 0 {
        let text = format!(
            "{}, whose logs show if they still wait",
            format_pod_count(wait.wrapped)
        );
        rows.push(format_row("Running", &text));
    }
    match (&wait.master, &wait.master_pod) {
        (Some(address), Some(pod)) => {
            rows.push(format_row("Master", &format!("{address}, pod {pod}")))
        }
        (Some(name), None) | (None, Some(name)) => rows.push(format_row("Master", name)),
        (None, None) => {}
    }
    if let Some(restart) = &wait.last_restart {
        let (count, max_restarts) = (restart.count, restart.max_restarts);
        let text = format!("{count} of {max_restarts}; last cause: {}", restart.cause);
        rows.push(format_row("Restart", &text));
    }
    if let Some(diagnosis) = &wait.diagnosis {
        let cause = diagnosis.cause.as_str();
        rows.push(format_row(
            "Cause",
            &format!("{cause}: {}", diagnosis.message),
        ));
        rows.push(format_row("To do", &diagnosis.remedy));
    } else {
        rows.push(format_row("Cause", "none found"));
    }
    rows.extend(wait.log.iter().map(|line| format_row("Log", line)));
    rows
}

fn format_row(heading: &str, text: &str) -> String {
    let text: String = sanitize_line(text).chars().take(MAX_ROW_CHARS).collect();
    format!("{:9}{text}\n", format!("{heading}:"))
}

fn format_pod_count(count: usize) -> String {
    match count {
        1 => "1 pod".to_owned(),
        _ => format!("{count} pods"),
    }
}

fn format_names(names: &[String]) -> String {
    match names.split_at_checked(MAX_NAMES_SHOWN) {
        Some((shown, rest)) if !rest.is_empty() => {
            format!("{} and {} more", shown.join(", "), rest.len())
        }
        _ => names.join(", "),
    }
}

const MAX_TABLE_ROWS: usize = 18;
const MAX_TABLE_MESSAGE_CHARS: usize = 80;
const TABLE_HEADINGS: [&str; 6] = ["JOB", "PODS", "WAITING", "GPUS", "CAUSE", "MESSAGE"];

/// A table with a row for each of the first `MAX_TABLE_ROWS` groups. A job without pods has a row
/// only if it is a labelled Job or StatefulSet that has failed or whose pods are rejected, or if
/// its PodGroup is Pending.
pub fn render_namespace_table(report: &Report) -> String {
    if report.waits.is_empty() {
        let namespace = sanitize_line(&report.namespace);
        return format!(
            "No job in {namespace} waits or has a fault.\n{}",
            format_forbidden_resources(report)
        );
    }
    let mut rows = vec![TABLE_HEADINGS.map(str::to_owned)];
    rows.extend(
        report
            .waits
            .iter()
            .take(MAX_TABLE_ROWS)
            .map(format_table_cells),
    );
    let get_column_width = |column: usize| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    };
    let mut text = String::new();
    for row in &rows {
        let padded = row
            .iter()
            .enumerate()
            .map(|(column, cell)| format!("{cell:0$}  ", get_column_width(column)));
        text += String::from_iter(padded).trim_end();
        text += "\n";
    }
    text += "\n";
    if report.waits.len() > MAX_TABLE_ROWS {
        text += &format!(
            "{} more are in -o json. ",
            report.waits.len() - MAX_TABLE_ROWS
        );
    }
    text + "For what to do, run: kubectl wait-for-master why JOB\n"
        + &format_forbidden_resources(report)
}

fn format_table_cells(wait: &WaitReport) -> [String; TABLE_HEADINGS.len()] {
    let diagnosis = wait.diagnosis.as_ref();
    let mut message = sanitize_line(diagnosis.map_or("", |diagnosis| &diagnosis.message));
    if let Some((end, _)) = message.char_indices().nth(MAX_TABLE_MESSAGE_CHARS) {
        message.replace_range(end.., "…");
    }
    [
        sanitize_line(&wait.job),
        wait.pods.to_string(),
        wait.waiting.len().to_string(),
        wait.gpus.to_string(),
        diagnosis
            .map_or("", |diagnosis| diagnosis.cause.as_str())
            .to_owned(),
        message,
    ]
}

const BAR_WIDTH: usize = 30;

pub fn format_seconds(seconds: u64) -> humantime::FormattedDuration {
    humantime::format_duration(Duration::from_secs(seconds))
}

fn get_stage_label(stage: Stage) -> &'static str {
    match stage {
        Stage::Scheduling => "scheduling",
        Stage::Pulling => "pulls and setup",
        Stage::InitContainers => "init containers",
        Stage::Waiting => "the waiter",
    }
}

pub fn format_timeline_summary(
    Timeline {
        seconds, slowest, ..
    }: &Timeline,
) -> String {
    format!(
        "{}; the slowest pod is {}, with {} in {}",
        format_seconds(*seconds),
        slowest.pod,
        format_seconds(slowest.seconds),
        get_stage_label(slowest.stage)
    )
}

/// A line for each stage: `#` up to the median pod's time, and `-` on to the longest.
pub fn format_timeline_bars(timeline: &Timeline) -> Vec<String> {
    let to_width =
        |seconds: u64| (seconds * BAR_WIDTH as u64).div_ceil(timeline.seconds.max(1)) as usize;
    let line = |time: &StageTime| {
        let (median, max) = (time.median_seconds, time.max_seconds);
        let bar = "#".repeat(to_width(median)) + &"-".repeat(to_width(max) - to_width(median));
        let mut line = format!(
            "{:16}{bar:BAR_WIDTH$} {}",
            get_stage_label(time.stage),
            format_seconds(median)
        );
        if max > median {
            line += &format!(", up to {}", format_seconds(max));
        }
        line
    };
    timeline.stages.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::operator::api::warning::Warning;
    use crate::operator::diagnosis::cause::{Cause, Diagnosis};
    use crate::operator::diagnosis::timeline::SlowestPod;

    fn build_report(groups: usize, text: &str) -> Report {
        let wait = |_| WaitReport {
            master: Some("trainer:29500".into()),
            waiting: (0..1000).map(|rank| format!("w-{rank}")).collect(),
            seconds: 125,
            stuck: true,
            diagnosis: Some(Diagnosis::new(Cause::NoSuchService, text, "Create it.")),
            log: Some(text.into()),
            ..WaitReport::default()
        };
        Report {
            kind: "Job".into(),
            name: "w".into(),
            namespace: "team".into(),
            waits: (0..groups).map(wait).collect(),
            forbidden: vec!["events".into()],
            ..Report::default()
        }
    }

    #[test]
    fn a_thousand_pods_take_one_line() {
        let expected = "\
Job w in team

Waiting: 1000 pods, for 2m 5s: w-0, w-1, w-2 and 997 more
Master:  trainer:29500
Cause:   NoSuchService: gone
To do:   Create it.
Log:     gone

You may not read events, so this may miss the cause.
";
        assert_eq!(render_object_report(&build_report(1, "gone")), expected);
    }

    #[test]
    fn warning_of_admission_is_shown_once_even_with_no_cause() {
        let mut report = build_report(2, "");
        for wait in &mut report.waits {
            (wait.diagnosis, wait.warnings) = (None, vec!["no barrier: it is elastic".into()]);
        }
        assert_eq!(
            render_object_report(&report)
                .matches("Warning: no barrier")
                .count(),
            1
        );
    }

    #[test]
    fn warning_that_the_cause_quotes_is_not_repeated() {
        let (mut report, warning) = (build_report(1, ""), Warning::not_injected("no room"));
        let diagnosis = Diagnosis::new(Cause::NotInjected, "no waiter", "").with_warning(&warning);
        report.waits[0].diagnosis = Some(diagnosis);
        report.waits[0].warnings = vec![warning.message];
        assert_eq!(render_object_report(&report).matches("no room").count(), 1);
    }

    #[test]
    fn report_of_many_groups_fits_in_24_lines() {
        let text = render_object_report(&build_report(50, "gone"));
        assert!(text.lines().count() <= 24, "{text}");
        assert!(text.contains("47 more groups"), "{text}");
    }

    #[test]
    fn control_characters_are_removed_from_text_and_json() {
        let report = build_report(1, "a\x1b[2Jb\u{9b}2Jc\rd\ne\x7ff\u{202e}g");
        for printed in [render_object_report(&report), render_json(&report)] {
            assert!(printed.contains("ab 2Jc d e f g"), "{printed:?}");
            assert!(!printed.contains(|c: char| c.is_control() && c != '\n'));
        }
    }

    #[test]
    fn table_of_a_thousand_jobs_fits_in_24_lines() {
        let wait = |number| WaitReport {
            job: format!("Job/j{number}"),
            pods: 2,
            diagnosis: Some(Diagnosis::new(Cause::RankFailed, "a\x1b[2J\nb", "")),
            ..WaitReport::default()
        };
        let text = render_namespace_table(&Report {
            waits: (0..1000).map(wait).collect(),
            forbidden: vec!["events".into()],
            ..Report::default()
        });
        let start = "\
JOB      PODS  WAITING  GPUS  CAUSE       MESSAGE
Job/j0   2     0        0     RankFailed  a b
";
        assert!(
            text.starts_with(start) && text.contains("982 more"),
            "{text}"
        );
        assert!(text.lines().count() <= 24, "{text}");
    }

    #[test]
    fn bar_shows_the_median_pod_and_the_slowest() {
        let (stage, pod) = (Stage::Pulling, "j-0".to_owned());
        let timeline = Timeline {
            seconds: 90,
            stages: vec![StageTime {
                stage,
                median_seconds: 9,
                max_seconds: 75,
            }],
            slowest: SlowestPod {
                pod,
                stage,
                seconds: 75,
            },
        };
        let expected = "1m 30s; the slowest pod is j-0, with 1m 15s in pulls and setup";
        assert_eq!(format_timeline_summary(&timeline), expected);
        let expected = "pulls and setup ###----------------------      9s, up to 1m 15s";
        assert_eq!(format_timeline_bars(&timeline), [expected]);
    }
}
