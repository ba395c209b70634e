//! The names, label keys and annotation keys that the operator writes to and reads from Kubernetes
//! objects, and the names that it derives for Services.

/// The name of the waiter's init container and volume, and of the operator's Lease and webhook
/// configuration.
pub const NAME: &str = "wait-for-master";
/// The init container that copies the waiter's binary into the volume.
pub const INSTALLER: &str = "wait-for-master-install";
/// The image volume that provides the binary instead, with the setting `imageVolume`.
pub const IMAGE_VOLUME: &str = "wait-for-master-image";
pub const MOUNT_PATH: &str = "/run/rendezvous";

pub const PREFIX: &str = "wait-for-master.io/";
pub const INJECT_LABEL: &str = "wait-for-master.io/inject";
pub const MASTER_ANNOTATION: &str = "wait-for-master.io/master";
pub const GATE: &str = "wait-for-master.io/rendezvous";
pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";

// Keys under `internal.` hold the operator's own state, and are not a public interface.
/// As a label, selects the pods to watch. As an annotation, holds their `InjectionRecord`.
pub const RECORD: &str = "internal.wait-for-master.io/injected";
/// The `MasterStatus` of the pod's attempt, which its waiter reads through the downward API.
pub const MASTER_STATUS: &str = "internal.wait-for-master.io/master";
/// The content of the env file, on a master that has no waiter to write it.
pub const ENV_FILE: &str = "internal.wait-for-master.io/env";
/// Since when a pod's node has been NotReady, for users who can't read Nodes.
pub const NODE_LOST: &str = "internal.wait-for-master.io/node-lost";
/// On a few pods of a group with `max-restarts`: its latest `GroupRestart`, as JSON.
pub const LAST_RESTART: &str = "internal.wait-for-master.io/last-restart";
/// Since when a pod without our readiness probe has been waiting for its group, in RFC 3339.
pub const GROUP_WAIT_START: &str = "internal.wait-for-master.io/group-wait-start";
/// The ranks of the roles in a RendezvousJob's `succeedsWith`, as in `0,4-7`.
pub const SUCCESS_RANKS: &str = "internal.wait-for-master.io/success-ranks";
/// The label by which Kubernetes selects a Job's pods, unless the Job has `manualSelector`.
pub const JOB_UID: &str = "batch.kubernetes.io/controller-uid";
/// As a label, the Job's uid on a pod that lacks [`JOB_UID`], so that our Service can select it.
pub const MANUAL_JOB_UID: &str = "internal.wait-for-master.io/job-uid";
/// On the webhook's Secret: when to renew the certificate.
pub const RENEW_AT: &str = "internal.wait-for-master.io/renew-at";
/// The `status.attempt` of the RendezvousJob for which a Job or pod was created.
pub const ATTEMPT: &str = "internal.wait-for-master.io/attempt";
/// The rank of index 0 in the pod's role of a RendezvousJob.
pub const FIRST_RANK: &str = "internal.wait-for-master.io/first-rank";
/// The number of ranks in the pod's RendezvousJob.
pub const WORLD_SIZE: &str = "internal.wait-for-master.io/world-size";

pub const JOB_LABEL: &str = "wait-for-master.io/job";
pub const ROLE_LABEL: &str = "wait-for-master.io/role";

/// Returns the first 10 hexadecimal digits of the SHA-256 of `text`.
pub fn compute_short_hash(text: &str) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, text.as_bytes());
    digest.as_ref()[..5]
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

/// Returns the name of the headless Service that the operator creates for `owner`, such as an
/// Indexed Job's uid.
pub fn build_service_name(owner: &str) -> String {
    format!("wfm-{}", compute_short_hash(owner))
}

/// Returns the name of the Service for a Rendezvous' master. It depends on the Rendezvous' name and
/// not its uid, so that running pods can still use it after the Rendezvous is recreated.
pub fn build_master_service_name(rendezvous: &str) -> String {
    build_service_name(&format!("Rendezvous/{rendezvous}"))
}

/// Whether `name` has the form that [`build_service_name`] returns.
pub fn is_our_service(name: &str) -> bool {
    let hash = name.strip_prefix("wfm-").unwrap_or_default();
    hash.len() == 10 && hash.chars().all(|c| c.is_ascii_hexdigit())
}
