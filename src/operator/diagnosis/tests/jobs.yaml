# Each case changes the job in jobs.rs: the Indexed Job j, whose pods j-0 to j-2 have run since second 20.
# It is now second 300. `contains` is a substring of the message or the remedy. No `cause` means no diagnosis.

# Healthy.
- {}
- {each: 'status: {phase: Succeeded}'}
- {env: "RANK=# WORLD_SIZE=24"}
- {env: "RANK=# WORLD_SIZE=24", gpus: 8}
- {env: "RANK=# WORLD_SIZE=3", gpus: 8}
- {env: "RANK=0 WORLD_SIZE=1"}
- {env: "RANK=0 PET_NODE_RANK=#", script: torchrun t.py}
- {env: "", script: "torchrun --nnodes=2:8 --rdzv-backend=c10d t.py"}
- {env: "", script: "torchrun --nnodes=2 --rdzv-backend=c10d t.py"}
- {record: 'warnings: ["no barrier: an elastic job has no fixed size"]'}

# A rank has failed.
- {cause: RankFailed, failed: {j-1: 100},
   contains: "rank 1 failed first: pod j-1 failed: container app exited with code 1 (CUDA error). Read kubectl logs j-1 -c app"}
- {cause: RankFailed, contains: rank 0 failed first, failed: {j-0: 100}}
- {cause: RankFailed, contains: rank 2 failed first, failed: {j-0: 101, j-1: 102, j-2: 100}}
- {cause: RankFailed, contains: rank 2 failed first, env: "", failed: {j-2: 100}}
- {cause: RankFailed, contains: "rank 1 failed first: pod j-1 failed: container app exited with code 3",
   patch: 'pods: {j-1: {status: {containerStatuses: [{name: app, state: {terminated: {exitCode: 3}}}]}}}'}
- {cause: RankFailed, contains: "pod j-1 failed: container app", failed: {j-1: 100},
   injected: false, each: 'metadata: {labels: null}', listed: false}
- {cause: RankFailed, contains: "(BackoffLimitExceeded), and the pod that failed is gone",
   patch: 'pods: null, workloads: {j: {status: {conditions:
     [{type: Failed, status: "True", reason: BackoffLimitExceeded}]}}}'}
# It was retried, or the Job completed without it.
- {failed: {j-1: 100}, env: "",
   patch: 'pods: {j-2: {metadata: {annotations: {batch.kubernetes.io/job-completion-index: "1"}}}}'}
- {failed: {j-1: 100}, patch: 'workloads: {j: {status: {conditions: [{type: Complete, status: "True"}]}}}'}

# The pods disagree.
- {cause: GroupMismatch, contains: the pods j-0 and j-1 both have rank 0, env: RANK=0 WORLD_SIZE=3}
- {cause: GroupMismatch, contains: both have rank 0, script: torchrun --node_rank=0 t.py}
- {cause: GroupMismatch, contains: "have WORLD_SIZE 4, but the job has 3 pods", env: "RANK=# WORLD_SIZE=4"}
- {cause: GroupMismatch, contains: have WORLD_SIZE 2, env: "RANK=# WORLD_SIZE=2"}
- {cause: GroupMismatch, contains: have WORLD_SIZE 48, env: "RANK=# WORLD_SIZE=48", gpus: 8}
- {cause: GroupMismatch, contains: have nnodes 6, env: "", script: torchrun --nnodes 6 t.py}
- {cause: GroupMismatch, contains: have nnodes 4, env: "", script: "torchrun --nnodes=4:8 t.py"}
- {cause: Starting, contains: 3 pods so far, env: PET_NNODES=4,
   each: 'metadata: {creationTimestamp: "1970-01-01T00:04:50Z"}'}
- {env: PET_NNODES=4, patch: 'workloads: {j: {spec: {completions: 4, parallelism: 4}}}'}
- {cause: GroupMismatch, contains: "j-0 has WORLD_SIZE 3, but j-2 has 4",
   patch: 'pods: {j-2: {spec: {containers: [{name: app, env: [{name: WORLD_SIZE, value: "4"}]}]}}}'}
- {cause: GroupMismatch, contains: "j-2 has the revision new, but the master's pod j-0 has old", set: true,
   patch: 'pods: {j-2: {metadata: {labels: {controller-revision-hash: new}}}}'}
- {cause: GroupMismatch, contains: revision new, set: true, rollout: true, patch: 'pods: {j-2: {metadata:
     {creationTimestamp: "1970-01-01T00:04:00Z", labels: {controller-revision-hash: new}}}}'}
- {cause: GroupMismatch, contains: j-1 joined an earlier master, set: true,
   patch: 'pods: {j-0: {metadata: {creationTimestamp: "1970-01-01T00:01:00Z"}}},
     workloads: {j: {status: {observedGeneration: 2}}}'}
- {set: true, patch: 'pods: {j-0: {metadata: {creationTimestamp: "1970-01-01T00:01:00Z"}}}'}
- {set: true, patch: 'workloads: {j: {status: {observedGeneration: 2}}}'}
- {cause: GroupMismatch, contains: "podManagementPolicy: Parallel", set: true,
   patch: 'pods: {j-0: {status: {conditions: []}}, j-1: null, j-2: null},
     workloads: {j: {spec: {podManagementPolicy: OrderedReady}, status: {replicas: 1}}}'}
- {set: true, patch: 'pods: {j-2: {status: {conditions: []}}},
     workloads: {j: {spec: {podManagementPolicy: OrderedReady}}}'}

# It has no waiter.
- {cause: NotInjected, contains: "is on the Job j, and not on its pod template", injected: false,
   each: 'metadata: {labels: null}',
   patch: 'workloads: {j: {metadata: {labels: {wait-for-master.io/inject: "true"}}}}'}
- {cause: NotInjected, contains: is an annotation there, injected: false,
   each: 'metadata: {labels: null, annotations: {wait-for-master.io/inject: "true"}}'}
- {cause: NotInjected, contains: 'is "yes", and not "true"', injected: false,
   each: 'metadata: {labels: {wait-for-master.io/inject: "yes"}}'}
- {cause: NotInjected, contains: it has our annotations, injected: false,
   each: 'metadata: {labels: null, annotations: {wait-for-master.io/barrier: "true"}}'}
- {cause: NotInjected, contains: its Job is not Indexed, injected: false,
   patch: 'workloads: {j: {spec: {completionMode: NonIndexed}}}'}
- {cause: NotInjected, contains: parallelism is below, injected: false, patch: 'workloads: {j: {spec: {parallelism: 2}}}'}
- {cause: NotInjected, contains: Check that the operator is installed, injected: false}
- {cause: NotInjected, contains: was created without the webhook, injected: false,
   patch: 'events: {a: {involvedObject: {uid: j-0}, reason: InjectionMissed}}'}
- {cause: NotInjected, contains: "j-0 has no waiter: it is on Windows", injected: false,
   patch: 'events: {a: {involvedObject: {uid: j-0}, reason: InjectionSkipped, message: "not injected: it is on Windows"}}'}
- {cause: NotInjected, contains: "j-0 has no waiter: no room",
   record: 'master: null, isMaster: null, waiter: null, skipped: true, warnings: ["not injected: no room"]'}
- {cause: NotInjected, contains: it lacks the label, injected: false, each: 'metadata: {labels: null}', listed: false}
- {cause: NotInjected, contains: j-2 has no waiter, patch: 'pods: {j-1: {status: {phase: Pending, containerStatuses: [],
     initContainerStatuses: [{name: wait-for-master, state: {running: {startedAt: "1970-01-01T00:00:00Z"}}}]}},
     j-2: {spec: {initContainers: []}, metadata: {labels: {internal.wait-for-master.io/injected: null},
       annotations: {internal.wait-for-master.io/injected: null}}}}'}

# Its pods are refused.
- {cause: PodsRefused, contains: the webhook of wait-for-master is down, patch: 'pods: null,
     workloads: {j: {status: {active: 0}}}, events: {a: {involvedObject: {uid: j}, reason: FailedCreate,
     message: "Internal error occurred: failed calling webhook \"pod.wait-for-master.io\": refused"}}'}
- {cause: PodsRefused, contains: check that webhook, patch: 'pods: null,
     workloads: {j: {status: {active: 0}}}, events: {a: {involvedObject: {uid: j}, reason: FailedCreate,
     message: "failed calling webhook \"mesh.example\": refused"}}'}
- {cause: WorkloadSuspended, listed: false, patch: 'pods: null, workloads: {j: {spec: {suspend: true}}}'}

# An admission warning explains the wait, or does not.
- {cause: InjectionWarning, contains: "admission warned: with hostNetwork, the pod can't resolve cluster names",
   record: "warnings: [\"with hostNetwork, the pod can't resolve cluster names\"], warningCodes: [NoClusterDns]",
   patch: &waits 'pods: {j-1: {status: {phase: Pending, containerStatuses: [],
     initContainerStatuses: [{name: wait-for-master, state: {running: {startedAt: "1970-01-01T00:00:00Z"}}}]}}}'}
- {cause: Unexplained, record: 'warnings: ["not wrapped: it is a sidecar"], warningCodes: [NotWrapped]', patch: *waits}
# The code decides, whatever the message says.
- {cause: InjectionWarning, contains: "admission warned: second",
   record: 'warnings: [first, second], warningCodes: [NotWrapped, MasterUnidentified]', patch: *waits}
- {cause: InjectionWarning, record: 'warnings: [reworded], warningCodes: [EnvFromShadowed]', patch: *waits}
- {cause: Unexplained, record: 'warnings: ["which waits too"], warningCodes: [NotGated]', patch: *waits}

# Volcano.
- {cause: Unschedulable, contains: "j-2 can't be scheduled: 0/1 nodes are unavailable",
   each: &gang 'metadata: {annotations: {scheduling.k8s.io/group-name: g}}, spec: {nodeName: ""},
     status: {phase: Pending, containerStatuses: [], initContainerStatuses: [],
       conditions: [{type: PodScheduled, message: "pod group is not ready, 3 Pending, 3 minAvailable"}]}',
   patch: 'pods: {j-0: {status: {conditions: [{type: PodScheduled, message: Pod j-0 can possibly be assigned to n}]}},
     j-2: {status: {conditions: [{type: PodScheduled, message: 0/1 nodes are unavailable}]}}}'}
- {cause: Unschedulable, contains: waits for the rest of its gang, each: *gang}
- {cause: Queued, contains: the PodGroup g is Pending in the Volcano queue research, each: *gang,
   patch: 'podGroups: {g: {metadata: {name: g}, spec: {queue: research}, status: {phase: Pending}}}'}
- {cause: Queued, contains: the Volcano queue default, patch: 'pods: null, podGroups: {g: {status: {phase: Pending},
     metadata: {name: g, ownerReferences: [{apiVersion: batch/v1, kind: Job, name: j, uid: j}]}}}'}

# With max-restarts, every waiter exits with the code of the rank that failed first.
- {cause: RankFailed, contains: "rank 1 failed first: pod j-1 failed: container app exited with code 42 (the group has failed). Read kubectl logs j-1 -c app",
   record: &supervised 'waiter: app, wrapped: true, restartsInPlace: true',
   each: &wrapped 'status: {initContainerStatuses: []}, spec: {initContainers: [],
     containers: [{name: app, command: [wait-for-master, --mode=wrapped]}]}',
   patch: 'pods: {j-2: null,
     j-0: {status: {phase: Failed, containerStatuses: [{name: app, state: {terminated: {exitCode: 42, finishedAt: "1970-01-01T00:00:50Z",
       message: "the group has failed\nwait-for-master group: state=failed rank=0 restarts=0/0 waited=0s failures=attempt0:rank1:exit42@50"}}}]}},
     j-1: {status: {phase: Failed, containerStatuses: [{name: app, state: {terminated: {exitCode: 42, finishedAt: "1970-01-01T00:00:52Z",
       message: "the group has failed\nwait-for-master group: state=failed rank=1 restarts=0/0 waited=0s failures=attempt0:rank1:exit42@50"}}}]}}}'}
- {cause: RankFailed, contains: "the group failed, as rank 1 exited with code 42. Its pod is gone", record: *supervised, each: *wrapped,
   patch: 'pods: {j-1: null, j-2: null,
     j-0: {status: {phase: Failed, containerStatuses: [{name: app, state: {terminated: {exitCode: 42,
       message: "wait-for-master group: state=failed rank=0 restarts=0/0 waited=0s failures=attempt0:rank1:exit42@50"}}}]}}}'}
- {cause: RankFailed, contains: "the group failed, as rank 1 was lost", record: *supervised, each: *wrapped,
   patch: 'pods: {j-1: null, j-2: null,
     j-0: {status: {phase: Failed, containerStatuses: [{name: app, state: {terminated: {exitCode: 124,
       message: "wait-for-master: timed out\nwait-for-master group: state=failed rank=0 restarts=1/5 waited=0s failures=attempt0:rank1:lost@50"}}}]}}}'}
# The group had restarted after that loss, so it is not the cause.
- {cause: RankFailed, contains: "rank 0 failed first", record: *supervised, each: *wrapped,
   patch: 'pods: {j-1: null, j-2: null,
     j-0: {status: {phase: Failed, containerStatuses: [{name: app, state: {terminated: {exitCode: 143,
       message: "stopped by signal 15\nwait-for-master group: state=failed rank=0 restarts=1/5 waited=0s failures=attempt0:rank1:lost@50"}}}]}}}'}
- {cause: CrashLoop, contains: "Read kubectl logs j-1 -c app --previous", set: true, record: *supervised, each: *wrapped,
   patch: 'pods: {
     j-0: {status: {containerStatuses: [{name: app, restartCount: 3, state: {waiting: {}}, lastState: {terminated: {exitCode: 42,
       message: "wait-for-master group: state=failed rank=0 restarts=0/0 waited=0s failures=attempt0:rank1:exit42@50"}}}]}},
     j-1: {status: {containerStatuses: [{name: app, restartCount: 3, state: {waiting: {}}, lastState: {terminated: {exitCode: 42,
       message: "wait-for-master group: state=failed rank=1 restarts=0/0 waited=0s failures=attempt0:rank1:exit42@50"}}}]}}}'}
