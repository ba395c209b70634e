//! Detects a master whose trainer starts only after its workers' trainers, as before `mpirun`.
//!
//! Reads the commands and variables of the pod's init containers, and its `postStart` hooks. The
//! result goes into the pod's record, so that the controller does not make the workers wait for
//! this master's trainer. A false positive has the effect of `until: resolves`.

use crate::common::target::Host;
use crate::operator::k8s::pod::Pod;
use crate::operator::workloads::system::Workload;

/// Volcano's `svc` plugin lists each task's host names in this directory.
const VOLCANO_HOSTS_DIRECTORY: &str = "/etc/volcano/";

/// Whether a step that precedes the trainer names a pod of the job other than the master.
pub fn names_workers_before_start(pod: &Pod, workload: &Workload) -> bool {
    let init_containers = pod.spec.init_containers.iter();
    let init_texts = init_containers
        .filter(|container| !container.is_sidecar())
        .flat_map(|container| {
            let values = container.env.iter().map(|variable| variable.value.as_str());
            container.iter_argv().chain(values)
        });
    let hook_texts = pod
        .containers()
        .filter_map(|container| container.lifecycle.post_start.as_ref())
        .flat_map(|hook| hook.exec.command.iter().flatten().map(String::as_str));
    let is_separator = |c: char| !c.is_ascii_alphanumeric() && !"-_.${}()%".contains(c);
    init_texts.chain(hook_texts).any(|text| {
        let mut tokens = text.split(is_separator);
        text.contains(VOLCANO_HOSTS_DIRECTORY)
            || tokens.any(|token| is_worker_name(token, pod, workload))
    })
}

/// `token` may contain unexpanded variables, as in `job-$i.job`.
fn is_worker_name(token: &str, pod: &Pod, workload: &Workload) -> bool {
    let mut labels = token.trim_end_matches(')').split('.');
    let (host, subdomain) = (labels.next().unwrap_or_default(), labels.next());
    let is_variable = host.contains(['$', '%', '{']);
    let is_master = if is_variable {
        host.ends_with("-0") || host.contains("HOSTNAME") || host.contains("MASTER")
    } else {
        host == pod.hostname() || get_master_hostname(workload) == Some(host)
    };
    if is_master {
        return false;
    }
    let has_job_prefix = pod
        .hostname()
        .rsplit_once('-')
        .is_some_and(|(prefix, _)| host.starts_with(&format!("{prefix}-")));
    let has_index = is_variable || host.ends_with(|c: char| c.is_ascii_digit());
    let is_in_subdomain = subdomain.is_some_and(|label| {
        (!label.is_empty() && label == pod.spec.subdomain)
            || (label.starts_with('$') && has_job_prefix)
    });
    let role = workload.hostname_pattern.parse_role(host);
    let has_own_service = role.is_some_and(|role| workload.roles_with_services.contains(&role));
    (has_index && is_in_subdomain) || has_own_service
}

fn get_master_hostname(workload: &Workload) -> Option<&str> {
    match workload.master.as_ref()? {
        Host::Name(name) => Some(name.first_label()),
        Host::Ip(_) => None,
    }
}
