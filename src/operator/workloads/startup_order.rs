//! The order in which the *stages* of a job start, which are a JobSet's replicated Jobs or a
//! Volcano Job's tasks.
//!
//! A pod must not wait for a stage that starts only after it, or that has already completed.

use std::collections::{BTreeMap, BTreeSet};

/// The stage `later` starts after the stage `earlier` is ready, or with `until_complete` after it
/// has completed.
pub struct Dependency<'a> {
    pub later: &'a str,
    pub earlier: &'a str,
    pub until_complete: bool,
}

pub struct StartupOrder<'a>(pub Vec<Dependency<'a>>);

impl<'a> StartupOrder<'a> {
    /// Returns a description if `stage` starts after another stage is ready, or another starts
    /// after it is.
    pub fn describe_ready_dependency(&self, stage: &str) -> Option<&'static str> {
        let mut ready_edges = self.0.iter().filter(|edge| !edge.until_complete);
        let is_affected = ready_edges.any(|edge| edge.earlier == stage || edge.later == stage);
        is_affected.then_some("a part of the job starts only once another is Ready")
    }

    /// Returns the stages that are not running when `stage` starts: its dependents, and those that
    /// have completed.
    pub fn find_absent_at_start(&self, stage: &'a str) -> BTreeSet<&'a str> {
        let mut absent = self.find_dependents(vec![stage]);
        absent.extend(self.find_completed_before(stage));
        absent.remove(stage);
        absent
    }

    /// Returns the stages that never run at the same time as `stage`.
    pub fn find_never_concurrent(&self, stage: &'a str) -> BTreeSet<&'a str> {
        let successors = self
            .0
            .iter()
            .filter(|edge| edge.earlier == stage && edge.until_complete);
        let mut stages = self.find_dependents(successors.map(|edge| edge.later).collect());
        stages.extend(self.find_completed_before(stage));
        stages
    }

    /// Returns `stages` and all the stages that depend on them, directly or transitively.
    fn find_dependents(&self, stages: Vec<&'a str>) -> BTreeSet<&'a str> {
        find_reachable(stages, self.0.iter().map(|edge| (edge.earlier, edge.later)))
    }

    /// Returns the stages that must complete before `stage` starts.
    fn find_completed_before(&self, stage: &'a str) -> Vec<&'a str> {
        let started = find_reachable(
            vec![stage],
            self.0.iter().map(|edge| (edge.later, edge.earlier)),
        );
        let completion_edges = self
            .0
            .iter()
            .filter(|edge| edge.until_complete && started.contains(edge.later));
        completion_edges.map(|edge| edge.earlier).collect()
    }
}

/// Returns the nodes that can be reached from those in `pending` along `edges`, including
/// themselves.
fn find_reachable<'a>(
    mut pending: Vec<&'a str>,
    edges: impl Iterator<Item = (&'a str, &'a str)>,
) -> BTreeSet<&'a str> {
    let mut successors: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for (from, to) in edges {
        successors.entry(from).or_default().push(to);
    }
    let mut reached = BTreeSet::new();
    while let Some(stage) = pending.pop() {
        reached.insert(stage);
        pending.extend(successors.remove(stage).unwrap_or_default());
    }
    reached
}
