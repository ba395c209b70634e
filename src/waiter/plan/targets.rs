//! Parses the targets, selects the master among them, and chooses each one's readiness check.
//!
//! Reads the `targets` option, or else the variables that name a master. With `--lenient`, an
//! invalid target is a warning, and the valid ones are still waited for.

use crate::common::args::{Args, MAX_TARGETS, ParsedTarget, RawValue};
use crate::common::host_range::HostRange;
use crate::common::scalar::format_value_error;
use crate::common::target::Target;
use crate::common::topology::{Environment, MASTER_VARIABLES, SLURM_JOB_NODES, TF_CONFIG};
use crate::waiter::wait::spec::{ReadinessCheck, TargetSpec};

pub struct TargetList {
    /// `None` only with `--lenient`, or if every target is a URL.
    pub master: Option<TargetSpec>,
    /// The master is one of the `targets`, and does not come from a variable such as `MASTER_ADDR`.
    pub is_master_explicit: bool,
    pub others: Vec<TargetSpec>,
}

impl TargetList {
    pub fn from_args(args: &Args) -> Result<Self, String> {
        let parsed_targets = match args.get_raw_value("targets") {
            Some(raw_value) => parse_targets(args, raw_value)?,
            None => Vec::new(),
        };
        // A URL is a service that every rank needs, so it is never the master. The target after a
        // URL or after an invalid target is not the master either, unless a variable names it.
        let master = match (
            parsed_targets.first(),
            find_master_in_variables(&args.environment),
        ) {
            (Some(Some(ParsedTarget::Target(first))), _) => Some(first.clone()),
            (_, Err(error)) if !args.is_explicit("targets") => {
                args.warn_if_lenient(error)?;
                None
            }
            (_, master) => master.ok(),
        };
        let is_first_invalid =
            args.is_explicit("targets") && !matches!(parsed_targets[..], [Some(_), ..]);
        let mut others = Vec::from_iter(parsed_targets.into_iter().flatten());
        let master_index = others.iter().position(|other| match (other, &master) {
            (ParsedTarget::Target(other), Some(master)) => other.host == master.host,
            _ => false,
        });
        let master = match master_index {
            Some(index) => Some(others.remove(index)),
            None if is_first_invalid => None,
            None => master.map(ParsedTarget::Target),
        };

        let is_master_explicit = master_index.is_some();
        // A barrier already proves that the master is up.
        let probes_master = is_master_explicit && args.get_barrier_option().is_none();
        let master =
            master.map(|master| build_spec(args, master, is_master_explicit, probes_master));
        let others = others
            .into_iter()
            .map(|other| build_spec(args, other, true, true));
        Ok(Self {
            master: master.transpose()?,
            is_master_explicit,
            others: others.collect::<Result<_, _>>()?,
        })
    }
}

fn find_master_in_variables(environment: &Environment) -> Result<Target, String> {
    match (environment.find_master(), environment.find_slurm_master()) {
        (Ok(Some(master)), _) | (Ok(None), Ok(Some(master))) => Ok(master),
        (Err(error), _) | (_, Err(error)) => Err(error),
        (Ok(None), Ok(None)) => {
            let variables = MASTER_VARIABLES.map(|(name, _)| name).join(", ");
            Err(format!(
                "no target: give HOST[:PORT], or set one of WFM_TARGETS, {variables}, {TF_CONFIG} \
                 and {SLURM_JOB_NODES}"
            ))
        }
    }
}

/// Expands and parses each target. With `--lenient`, an invalid one becomes `None`.
fn parse_targets(args: &Args, raw_value: &RawValue) -> Result<Vec<Option<ParsedTarget>>, String> {
    let origin = &raw_value.origin;
    let mut targets = Vec::new();
    if let Err(error) = raw_value.validate_list() {
        args.warn_if_lenient(error)?;
        targets.extend(raw_value.is_first_item_empty().then_some(None));
    }
    let mut target_count = 0u64;
    for item in &args.targets {
        let range = item.parse::<HostRange>();
        let range = range.map_err(|problem| format_value_error(origin, item, &problem));
        let range = range.and_then(|range| match target_count.saturating_add(range.count()) {
            total if total <= MAX_TARGETS as u64 => Ok(range),
            total => Err(format!(
                "{origin}: {total} given, and the limit is {MAX_TARGETS}"
            )),
        });
        match range {
            Ok(range) => {
                target_count += range.count();
                for text in range.expand() {
                    targets.push(parse_target(args, origin, &text)?);
                }
            }
            Err(error) => {
                args.warn_if_lenient(error)?;
                targets.push(None);
            }
        }
    }
    Ok(targets)
}

/// With `--lenient`, returns the host alone if only the port is invalid, and otherwise `None`.
fn parse_target(args: &Args, origin: &str, text: &str) -> Result<Option<ParsedTarget>, String> {
    match text.parse() {
        Ok(target) => return Ok(Some(target)),
        Err(problem) => args.warn_if_lenient(format_value_error(origin, text, &problem))?,
    }
    let parts = text.split_once(':');
    let parts = parts.filter(|(_, port)| !port.starts_with("//"));
    Ok(parts.and_then(|(host, _)| host.parse().ok().map(ParsedTarget::Target)))
}

/// Pairs a target with its readiness check. `--probe` overrides `probes_by_default`.
fn build_spec(
    args: &Args,
    parsed_target: ParsedTarget,
    is_explicit: bool,
    probes_by_default: bool,
) -> Result<TargetSpec, String> {
    let target = match parsed_target {
        ParsedTarget::Target(target) => target,
        ParsedTarget::Url(url) => {
            let (host, port) = (url.host.clone(), None);
            return Ok(TargetSpec {
                target: Target { host, port },
                check: ReadinessCheck::Http(Box::new(url)),
            });
        }
    };
    let check = match target.port {
        Some(port) if args.probe.unwrap_or(probes_by_default) => ReadinessCheck::PortOpen(port),
        None if args.probe == Some(true) => {
            let mut problem = format!("{target} has no port to probe; write it as HOST:PORT");
            if !is_explicit {
                problem += ", or set its port's variable, such as MASTER_PORT";
            }
            args.warn_if_lenient(args.format_error("probe", &problem))?;
            ReadinessCheck::Resolved
        }
        _ => ReadinessCheck::Resolved,
    };
    Ok(TargetSpec { target, check })
}
