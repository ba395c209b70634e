//! Runs the commands of `docs/first-job.md`, and compares their output with the guide's.

use std::path::Path;

use crate::namespace::{Namespace, parse_yaml, read_example, substitute_images};
use crate::node::{try_run_command, wait_until};
use crate::operator;

const GUIDE: &str = include_str!("../../docs/first-job.md");
const EXAMPLE: &str = "indexed-job.yaml";

struct Step {
    command: &'static str,
    output: Vec<&'static str>,
}

impl Step {
    /// A read-only command is retried until its output matches.
    fn is_read_only(&self) -> bool {
        matches!(self.command.split(' ').nth(1), Some("get" | "logs"))
    }

    fn run_and_compare(&self, directory: &Path) -> Result<(), String> {
        let script = format!("cd {} && {{ {}; }} 2>&1", directory.display(), self.command);
        let printed = try_run_command("sh", &["-c", &script], "")?;
        let lines = printed.lines().map(normalize_line);
        if lines.eq(self.output.iter().copied().map(normalize_line)) {
            return Ok(());
        }
        Err(format!("$ {}\n{printed}", self.command))
    }
}

/// The commands in the guide's `console` blocks, each with the lines below it.
fn parse_steps() -> Vec<Step> {
    let mut steps: Vec<Step> = Vec::new();
    for block in GUIDE.split("```console\n").skip(1) {
        for line in block.lines().take_while(|line| *line != "```") {
            match line.strip_prefix("$ ") {
                Some(command) => steps.push(Step {
                    command,
                    output: Vec::new(),
                }),
                None => steps.last_mut().unwrap().output.push(line),
            }
        }
    }
    steps
}

/// A line's words, with a placeholder for each part that differs from run to run.
fn normalize_line(line: &str) -> Vec<&str> {
    let is_separator = |character: char| character.is_whitespace() || "=,\"".contains(character);
    let mut words: Vec<&str> = line
        .split(is_separator)
        .filter(|word| !word.is_empty())
        .flat_map(normalize_word)
        .collect();
    // A duration can be several words, as in `9s 406ms`.
    words.dedup_by(|word, previous| *word == "TIME" && *previous == "TIME");
    words
}

fn normalize_word(word: &str) -> Vec<&str> {
    let starts_with_digit = word.starts_with(|first: char| first.is_ascii_digit());
    if word.parse::<std::net::Ipv4Addr>().is_ok() {
        return vec!["ADDRESS"];
    }
    if starts_with_digit && word.ends_with(['Z', 'm', 's']) {
        return vec!["TIME"];
    }
    if let Some((before, service)) = word.split_once("wfm-") {
        let after = service.split_once('.').map_or("", |(_, after)| after);
        return vec![before, "SERVICE", after];
    }
    match word.rsplit_once('-') {
        Some((pod, suffix)) if pod.starts_with("all-reduce-") && suffix.len() == 5 => {
            vec![pod, "SUFFIX"]
        }
        _ => vec![word],
    }
}

/// Copies the example that the guide applies, with the images that the test cluster has.
fn copy_example(directory: &Path) {
    let examples = directory.join("deploy/examples");
    std::fs::create_dir_all(&examples).unwrap();
    let mut job = parse_yaml(&read_example(EXAMPLE));
    substitute_images(&mut job);
    std::fs::write(examples.join(EXAMPLE), job.to_string()).unwrap();
}

#[test]
fn first_job_guide_quotes_its_example() {
    let (_, excerpt) = GUIDE.split_once("```yaml\n").unwrap();
    let manifest = read_example(EXAMPLE);
    for line in excerpt.lines().take_while(|line| *line != "```") {
        assert!(manifest.lines().any(|other| other == line), "{line}");
    }
    assert!(
        !GUIDE.contains("```sh"),
        "only the commands of console blocks are run"
    );
}

#[test]
fn first_job_guide_shows_the_output_of_its_commands() {
    assert!(
        GUIDE.contains("\nrank 2 of 3: sum 6\n"),
        "the job must train"
    );
    operator::ensure_installed();
    let directory = tempfile::tempdir().unwrap();
    copy_example(directory.path());
    // The guide creates this namespace. Dropping this value prints its pods if the test fails.
    let _namespace = Namespace {
        name: "demo".into(),
    };
    for step in parse_steps() {
        if !step.is_read_only() {
            if let Err(printed) = step.run_and_compare(directory.path()) {
                panic!("the output differs from the guide's:\n{printed}");
            }
            continue;
        }
        let mut last_printed = String::new();
        wait_until(&format!("the guide's output of {}", step.command), || {
            let Err(printed) = step.run_and_compare(directory.path()) else {
                return true;
            };
            if printed != last_printed {
                eprintln!("{printed}");
                last_printed = printed;
            }
            false
        });
    }
}
