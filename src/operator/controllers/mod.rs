//! The controllers. They read the pod index and the caches in [`cluster`], and write pods, Services,
//! Jobs, statuses and Events. The leader runs all four; the other replicas run only the first, in
//! standby mode.
//!
//! | controller | key | purpose |
//! |---|---|---|
//! | [`namespace`] | namespace | master statuses, gates, Services, lost pods, Rendezvous statuses |
//! | [`job`] | RendezvousJob | the job's children and status |
//! | [`diagnosis`] | namespace | Events and metrics for stuck groups |
//! | [`restarts`] | namespace | Events, metrics and annotations for restarts in place |

mod cluster;
mod conditions;
mod diagnosis;
mod events;
mod job;
pub mod leader;
mod namespace;
mod owned;
mod pod_writes;
mod probe_events;
mod queue;
mod reasons;
mod restarts;
mod services;

use std::sync::Arc;

use tokio::sync::watch;

use crate::operator::admission::ClusterObjects;
use crate::operator::config::Config;
use crate::operator::k8s::client::Scope;
use crate::operator::metrics::Metrics;
use cluster::{Cluster, ReplicaRole, create_queues};
use job::{JobCaches, JobReconciler};
use namespace::NamespaceReconciler;

#[derive(Clone, Copy)]
pub struct Options {
    /// The number of concurrent reconciles in each controller.
    pub threadiness: u32,
    /// Whether the RendezvousJob controller runs.
    pub jobs: bool,
}

/// Runs the leader's controllers, once the index and new caches for this term have synced.
pub async fn run(
    scope: &Scope,
    objects: &Arc<ClusterObjects>,
    config: &watch::Receiver<Arc<Config>>,
    metrics: &Arc<Metrics>,
    options: Options,
) {
    let (senders, receivers) = create_queues();
    let cluster = Cluster::watch(scope, objects, config, senders, ReplicaRole::Leader).await;
    let namespace_controller = queue::run::<NamespaceReconciler>(
        receivers.namespace,
        Arc::clone(&cluster),
        options.threadiness,
        Arc::clone(metrics),
    );
    let job_controller = async {
        let job_keys = receivers.jobs;
        if options.jobs {
            let sender = cluster.queues.jobs.clone();
            let caches = JobCaches::watch(Arc::clone(&cluster), sender, Arc::clone(metrics)).await;
            queue::run::<JobReconciler>(job_keys, caches, options.threadiness, Arc::clone(metrics))
                .await;
        }
    };
    tokio::join!(
        namespace_controller,
        job_controller,
        diagnosis::run(receivers.diagnosis, &cluster, metrics),
        restarts::run(receivers.restarts, &cluster, metrics)
    );
}

/// Runs the namespace controller in standby mode, while another replica is the leader.
pub async fn run_standby(
    scope: &Scope,
    objects: &Arc<ClusterObjects>,
    config: &watch::Receiver<Arc<Config>>,
    options: Options,
) {
    // The other receivers are dropped here, so that their queues do not grow.
    let (senders, namespace_keys) = {
        let (senders, receivers) = create_queues();
        (senders, receivers.namespace)
    };
    let cluster = Cluster::watch(scope, objects, config, senders, ReplicaRole::Standby).await;
    // The exported metrics count only the leader's reconciles.
    let unexported = Arc::new(Metrics::new());
    queue::run::<NamespaceReconciler>(namespace_keys, cluster, options.threadiness, unexported)
        .await;
}
