# Each case patches the snapshot in snapshots.rs, whose worker waits for `address` (default: trainers).
# `contains` is a substring of the message or the remedy. No `cause` means no diagnosis.

# The master can't be scheduled, or is not created.
- {cause: Unschedulable, contains: "master can't be scheduled: 0/3 nodes: Insufficient nvidia.com/gpu",
   patch: 'pods: {master: {spec: {nodeName: ""}, status: {phase: Pending, containerStatuses: [],
     conditions: [{type: PodScheduled, message: "0/3 nodes: Insufficient nvidia.com/gpu."}]}}}'}
- {cause: Unschedulable, contains: not been processed by the scheduler volcano,
   patch: 'pods: {master: {spec: {nodeName: "", schedulerName: volcano}}}'}
- {cause: Starting, contains: is being scheduled,
   patch: 'pods: {master: {spec: {nodeName: "", schedulerName: default-scheduler}}}'}
- {cause: Gated, contains: scheduling gate queue.example/admission,
   patch: 'pods: {master: {spec: {schedulingGates: [{name: queue.example/admission}]}}}'}
- {cause: Queued, contains: scheduling gate q,
   patch: 'pods: {master: {spec: {schedulingGates: [{name: q}]}},
     worker: {spec: {schedulingGates: [{name: q}]}, status: null}}'}
- {cause: Queued, contains: kubectl get rendezvous,
   patch: 'pods: {worker: {spec: {schedulingGates: [{name: wait-for-master.io/rendezvous}]},
     status: null}}'}
- {cause: WorkloadSuspended, contains: the Job boss is suspended,
   patch: 'pods: {master: null}, workloads: {a: {kind: Job, metadata: {name: boss},
     spec: {suspend: true, template: {metadata: {labels: {role: master}}}}}}'}
- {cause: WorkloadSuspended, contains: the StatefulSet boss is scaled to 0, address: boss-0.trainers,
   patch: 'workloads: {a: {kind: StatefulSet, metadata: {name: boss}, spec: {replicas: 0}}}'}
- {cause: NoEndpoints, contains: none has the labels role=master,
   patch: 'pods: {master: null},
     workloads: {a: {kind: Job, metadata: {name: unrelated}, spec: {suspend: true}}}'}
- {cause: PodsRefused, contains: "boss can't create its pods: exceeded quota: gpus. Free or raise",
   address: boss-0.trainers,
   patch: 'workloads: {a: {kind: Job, metadata: {name: boss, uid: b}}}, events: {a:
     {involvedObject: {uid: b}, reason: FailedCreate, message: "exceeded quota: gpus"}}'}
- {cause: PodsRefused, contains: the PyTorchJob p can't create its pods, address: p-master-0,
   patch: 'pods: {worker: {metadata: {ownerReferences:
     [{apiVersion: kubeflow.org/v1, kind: PyTorchJob, name: p, uid: p}]}}},
     events: {a: {involvedObject: {uid: p}, reason: FailedCreatePod, message: denied}}'}

# It can't start.
- {cause: ImagePullFailed, contains: "image of its container app: nope:1 not found",
   patch: 'pods: {master: {status: {phase: Pending, containerStatuses: [{name: app,
     state: {waiting: {reason: ErrImagePull, message: "nope:1 not found"}}}]}}}'}
- {cause: Starting, contains: master is starting,
   patch: 'pods: {master: {status: {phase: Pending, containerStatuses: [{name: app,
     state: {waiting: {reason: ErrImagePull, message: pull QPS exceeded}}}]}}}'}
- {cause: VolumeFailed, contains: configmap data not found,
   patch: 'pods: {master: {status: {phase: Pending, podIP: "", containerStatuses: []}}}, events:
     {a: {involvedObject: {uid: m}, reason: FailedMount, message: configmap data not found}}'}
- {cause: Starting, contains: "master is starting: Pulling image big",
   patch: 'pods: {master: {status: {phase: Pending, podIP: "", containerStatuses: [],
     conditions: []}}}, events: {a: {involvedObject: {uid: m}, reason: Pulling,
     message: Pulling image big}, b: {involvedObject: {uid: m}, reason: FailedMount}}'}
- {cause: VolumeFailed, contains: persistentvolumeclaim data not found,
   patch: 'pods: {master: {spec: {nodeName: ""}, status:
     {conditions: [{type: PodScheduled, message: persistentvolumeclaim data not found}]}}}'}
- {cause: SandboxFailed, contains: "on the node node: no IP left",
   patch: 'pods: {master: {status: {phase: Pending, podIP: "", containerStatuses: []}}}, events:
     {a: {involvedObject: {uid: m}, reason: FailedCreatePodSandBox, message: no IP left}}'}
- {cause: ContainerMisconfigured, contains: secret token not found,
   patch: 'pods: {master: {status: {phase: Pending, containerStatuses: [{name: app, state:
     {waiting: {reason: CreateContainerConfigError, message: secret token not found}}}]}}}'}
- {cause: InitContainerFailed, contains: "fetch, with exit code 3. Read kubectl logs master -c fetch",
   patch: 'pods: {master: {status: {phase: Pending, containerStatuses: [],
     initContainerStatuses: [{name: fetch, state: {terminated: {exitCode: 3}}}]}}}'}
- {cause: Starting, contains: runs its init container fetch,
   patch: 'pods: {master: {status: {phase: Pending, containerStatuses: [], conditions: [],
     initContainerStatuses: [{name: fetch, state: {running: {}}}]}}}'}
- {cause: Starting, contains: "wait-for-master.io/until: resolves",
  patch: 'pods: {master: {status: {phase: Pending, containerStatuses: [], conditions: [],
    initContainerStatuses: [{name: fetch, state: {running: {startedAt: "1970-01-01T00:00:00Z"}}}]}},
    worker: {metadata: {annotations: {internal.wait-for-master.io/injected:
      "{\"master\": \"trainers\", \"waiter\": \"wait-for-master\", \"awaitsStart\": true}"}}}}'}
- {cause: CrashLoop, contains: kubectl logs master -c app --previous,
   patch: 'pods: {master: {status: {containerStatuses: [{name: app, restartCount: 2,
     state: {waiting: {reason: CrashLoopBackOff}}, lastState: {terminated: {exitCode: 1}}}]}}}'}
- {cause: CrashLoop, contains: exits with code 1,
   patch: 'pods: {master: {status: {containerStatuses: [{name: app, restartCount: 2, state:
     {running: {startedAt: "1970-01-01T00:04:55Z"}}, lastState: {terminated: {exitCode: 1}}}]}}}'}
- {patch: 'pods: {worker: {status: {phase: Running}}, master: {status: {containerStatuses:
     [{name: app, restartCount: 2, state: {running: {startedAt: "1970-01-01T00:01:00Z"}},
     lastState: {terminated: {exitCode: 1}}}]}}}'}
- {cause: OutOfMemory, contains: Raise that container's memory limit,
   patch: 'pods: {master: {status: {phase: Failed, containerStatuses:
     [{name: app, state: {terminated: {exitCode: 137, reason: OOMKilled}}}]}}}'}
- {cause: StuckTerminating, contains: master is still Terminating,
   patch: 'pods: {master: {metadata: {deletionTimestamp: "1970-01-01T00:01:00Z"}}}'}
- {cause: Starting, contains: master is being deleted,
   patch: 'pods: {master: {metadata: {deletionTimestamp: "1970-01-01T00:05:00Z"}}}'}
- {cause: MasterFinished, contains: "master has Failed, with exit code 2",
   patch: 'pods: {master: {status: {phase: Failed,
     containerStatuses: [{name: app, state: {terminated: {exitCode: 2}}}]}}}'}
- {patch: 'pods: {worker: {status: {phase: Running}}, master: {status: {phase: Succeeded}}}'}

# A rank is missing, though the master is healthy.
- {cause: Unschedulable, contains: the pod worker can't be scheduled,
   patch: 'pods: {worker: {spec: {nodeName: ""}, status: {initContainerStatuses: [],
     conditions: [{type: PodScheduled, message: full}]}}}'}
- {cause: PodsRefused, contains: the Job workers can't create its pods,
   patch: 'pods: {worker: {status: {phase: Running}}}, workloads: {a: {kind: Job,
     metadata: {name: workers, uid: workers}, spec: {parallelism: 2}, status: {active: 1}}},
     events: {a: {involvedObject: {uid: workers}, reason: FailedCreate}}'}
- {patch: 'pods: {worker: {status: {phase: Running}}}, workloads: {a: {kind: Job,
     metadata: {name: workers, uid: workers}, spec: {parallelism: 2}, status: {active: 2}}},
     events: {a: {involvedObject: {uid: workers}, reason: FailedCreate}}'}

# The address is wrong.
- {cause: NoSuchService, contains: no Service trainer in team; the nearest is trainers,
   address: trainer}
- {cause: NoSuchService, contains: the nearest is trainers, address: Trainer.team.svc.cluster.local.}
- {cause: NoSuchService, contains: no Service trainers in team. Create, address: master.trainers,
   patch: 'services: {trainers: null}'}
- {cause: NoSuchService, contains: the name of the pod master is not in DNS, address: master}
- {cause: Unexplained, contains: Read kubectl logs, address: trainer, patch: 'services: null'}
- {cause: Starting, contains: worker is starting, address: outside,
   patch: 'pods: {worker: {status: {initContainerStatuses: []}}}'}
- {address: outside, patch: 'pods: {worker: {status: {phase: Running}}}'}
- {cause: WrongNamespace, contains: names the namespace default, address: trainers.default}
- {cause: WrongNamespace, contains: is here in team, address: master.trainers.default.svc}
- {cause: WrongSubdomain, contains: "subdomain train, but its pod master has the subdomain trainers",
   address: master.train}
- {cause: WrongSubdomain, contains: has no subdomain, address: master.trainers,
   patch: 'pods: {master: {spec: {subdomain: ""}}}'}
- {cause: WrongHostname, contains: the nearest is master, address: mastre.trainers.team}
- {cause: WrongHostname, contains: that is not its spec.hostname, address: master.trainers,
   patch: 'pods: {master: {spec: {hostname: ""}}}'}
- {cause: MasterMissing, contains: no pod has the host name ring-0, address: ring-0.trainers,
   patch: 'pods: {master: {spec: {hostname: ring-1}}}'}
- {cause: NoEndpoints, contains: lacks the labels role=master, address: master.trainers,
   patch: 'pods: {master: {metadata: {labels: {role: boss}}}}'}
- {cause: NoEndpoints, contains: no selector and no endpoints,
   patch: 'services: {trainers: {spec: {selector: null}}}'}
- {cause: MasterElsewhere, contains: resolves to no pod of the namespace team,
   patch: 'services: {trainers: {spec: {selector: null}}}, slices: {a:
     {metadata: {labels: {kubernetes.io/service-name: trainers}}, endpoints: [{}]}}'}
- {cause: MasterElsewhere, contains: waits for store.other, address: store.other}
- {cause: MasterElsewhere, contains: waits for gpu1.example.com, address: gpu1.example.com}

# The master runs.
- {cause: MasterNotPublished, contains: "Set publishNotReadyAddresses: true on the Service trainers",
   patch: 'pods: {master: {status: {conditions: []}}}'}
- {cause: Starting, contains: is not Ready yet,
   patch: 'pods: {master: {status: {conditions: [], containerStatuses:
     [{name: app, state: {running: {startedAt: "1970-01-01T00:04:50Z"}}}]}}}'}
- {cause: Unexplained, contains: kubectl logs worker -c wait-for-master,
   patch: 'pods: {master: {status: {conditions: []}}},
     services: {trainers: {spec: {publishNotReadyAddresses: true}}}'}
- {cause: PortClosed, contains: can't connect to its port 1234, address: "trainers:1234"}
- {cause: PortClosed, contains: can't connect to its port 1234, address: "10.0.0.1:1234"}
- {cause: PortClosed, contains: "port 1234: timed out: refused", address: "trainers:1234",
   patch: 'pods: {worker: {status: {phase: Failed, initContainerStatuses: [{name: wait-for-master,
     state: {terminated: {exitCode: 124, message: "timed out: refused"}}}]}}}'}
- {cause: Starting, contains: has just started, address: "trainers:1234",
   patch: 'pods: {master: {status: {containerStatuses:
     [{name: app, state: {running: {startedAt: "1970-01-01T00:04:50Z"}}}]}}}'}
- {cause: PortClosed, contains: the Service trainers has no port 1234, address: "trainers:1234",
   patch: 'pods: {worker: {status: {phase: Running}}},
     services: {trainers: {spec: {clusterIP: 10.96.0.9, ports: [{port: 80}]}}}'}
- {cause: PortBlocked, contains: deny would drop connections from worker to the master's pod master,
   address: "trainers:29500", patch: 'pods: {worker: {status: {phase: Running}}},
     policies: {a: {metadata: {name: deny}, spec: {policyTypes: [Ingress]}}}'}
- {cause: PortBlocked, contains: on TCP port 29500, address: "trainers:80",
   patch: 'policies: {a: {spec: {policyTypes: [Ingress], ingress: [{ports: [{port: 80}]}]}}},
     services: {trainers: {spec: {clusterIP: 10.96.0.9, ports: [{port: 80, targetPort: store}]}}}'}
- {cause: PortBlocked, contains: on TCP port 29500,
   patch: 'policies: {a: {spec: {policyTypes: [Ingress], ingress: [{ports: [{port: 22}]}]}}},
     pods: {worker: {status: {phase: Running}, spec: {initContainers:
       [{name: wait-for-master, args: ["trainers:29500", --probe=false, --framework=pytorch]}]}}}'}
- {patch: 'policies: {a: {spec: {policyTypes: [Ingress], ingress: [{ports: [{port: 22}]}]}}},
     pods: {worker: {status: {phase: Running}, spec: {initContainers:
       [{name: wait-for-master, args: ["trainers:29500", --probe=false, --framework=none]}]}}}'}
- {cause: DnsBlocked, contains: deny would drop the DNS queries of worker,
   patch: 'policies: {a: {metadata: {name: deny},
     spec: {policyTypes: [Egress], egress: [{to: [{podSelector: {}}]}]}}}'}
- {patch: 'pods: {worker: {status: {phase: Running}}}'}

# The barrier, and a waiter in front of the trainer's command.
- {cause: PortBlocked, contains: on TCP port 29499,
   patch: 'policies: {a: {spec: {policyTypes: [Ingress], ingress: [{ports: [{port: 29500}]}]}}},
     pods: {worker: {spec: {initContainers: [{name: wait-for-master, args: [trainers, --barrier]}]}}}'}
- {cause: Unexplained, contains: which names the missing ranks, patch: 'pods: {worker: {spec:
     {initContainers: [{name: wait-for-master, args: ["trainers:1", --barrier]}]}}}'}
- {cause: NoSuchService, contains: the nearest is trainers,
   patch: 'pods: {worker: {status: {phase: Running, initContainerStatuses: []}, spec: {initContainers:
     [], containers: [{name: app, command: [/wait-for-master, trainer, --, python]}]}}}'}
- {cause: PortClosed, contains: kubectl logs worker -c app,
   patch: 'pods: {worker: {metadata: {annotations:
     {internal.wait-for-master.io/injected: "{\"waiter\": \"app\", \"wrapped\": true}"}}, spec: {initContainers: [],
     containers: [{name: app, startupProbe: {}, command: [/w, "trainers:1", --, python]}]},
     status: {phase: Running, initContainerStatuses: [], containerStatuses: [{name: app,
     started: false, state: {running: {startedAt: "1970-01-01T00:00:00Z"}}}]}}}'}
- {patch: 'pods: {worker: {metadata: {annotations:
     {internal.wait-for-master.io/injected: "{\"waiter\": \"app\", \"wrapped\": true}"}}, spec: {initContainers: [],
     containers: [{name: app, startupProbe: {}, command: [/w, "trainers:1", --, python]}]},
     status: {phase: Running, initContainerStatuses: [], containerStatuses: [{name: app,
     started: true, state: {running: {startedAt: "1970-01-01T00:00:00Z"}}}]}}}'}

# A pod that was created after a FailedCreate Event supersedes it. One in the same second does not.
- {patch: 'pods: {worker: {metadata: {creationTimestamp: "1970-01-01T00:00:11Z"}, status: {phase: Running}}},
     workloads: {a: {kind: Job, metadata: {name: workers, uid: workers}, spec: {parallelism: 2}, status: {active: 1}}},
     events: {a: {involvedObject: {uid: workers}, reason: FailedCreate, lastTimestamp: "1970-01-01T00:00:10Z"}}'}
- {cause: PodsRefused,
   patch: 'pods: {worker: {metadata: {creationTimestamp: "1970-01-01T00:00:10Z"}, status: {phase: Running}}},
     workloads: {a: {kind: Job, metadata: {name: workers, uid: workers}, spec: {parallelism: 2}, status: {active: 1}}},
     events: {a: {involvedObject: {uid: workers}, reason: FailedCreate, lastTimestamp: "1970-01-01T00:00:10Z"}}'}
- {cause: NoEndpoints, patch: 'pods: {master: null, worker: {metadata: {creationTimestamp: "1970-01-01T00:00:11Z",
     ownerReferences: [{apiVersion: kubeflow.org/v1, kind: PyTorchJob, name: p, uid: p}]}}},
     events: {a: {involvedObject: {uid: p}, reason: FailedCreatePod, lastTimestamp: "1970-01-01T00:00:10Z"}}'}

# RestartAllContainers records the exit code 137 for every container of a worker, which then waits again.
- {cause: MasterNotPublished, patch: 'pods: {master: {status: {conditions: []}}, worker: {status: {phase: Running,
     initContainerStatuses: [{name: wait-for-master, restartCount: 2, state: {running: {startedAt: "1970-01-01T00:04:20Z"}},
       lastState: {terminated: {exitCode: 137, reason: RestartingAllContainers}}}],
     containerStatuses: [{name: app, restartCount: 2, state: {waiting: {reason: RestartingAllContainers}},
       lastState: {terminated: {exitCode: 137, reason: RestartingAllContainers}}}]}}}'}
- {cause: Starting, contains: is restarting all its containers, patch: 'pods: {master: {status: {
     conditions: [{type: Ready, status: "True"}, {type: AllContainersRestarting, status: "True"}],
     containerStatuses: [{name: app, restartCount: 2, state: {terminated: {exitCode: 137}}}]}}}'}

# Native gang scheduling in kube-scheduler.
- {cause: Unschedulable, contains: waits for the rest of its gang to be created, patch: 'pods: {master: {
     spec: {nodeName: "", schedulerName: default-scheduler, schedulingGroup: {podGroupName: g}},
     status: {phase: Pending, conditions: [], containerStatuses: []}}}'}
- {cause: Unschedulable, contains: "the pod worker can't be scheduled: Insufficient", patch: 'pods: {
     master: {spec: {nodeName: "", schedulingGroup: {podGroupName: g}}, status: {phase: Pending,
       containerStatuses: [], conditions: [{type: PodScheduled, message: pod group is unschedulable}]}},
     worker: {spec: {nodeName: "", schedulingGroup: {podGroupName: g}}, status: {
       initContainerStatuses: [], conditions: [{type: PodScheduled, message: Insufficient nvidia.com/gpu}]}}}'}

# A pod on a NotReady node, by its conditions or by the operator's annotation.
- {cause: NodeLost, contains: "the master's pod master is on the node node, which is NotReady",
   patch: 'pods: {master: {status: {conditions: [
     {type: Ready, status: "False", lastTransitionTime: "1970-01-01T00:04:00Z"},
     {type: ContainersReady, status: "True", lastTransitionTime: "1970-01-01T00:00:00Z"}]}}}'}
- {cause: NodeLost, contains: "NotReady for 5m. It has no controller, so nothing replaces it",
   patch: 'pods: {master: {metadata: {annotations: {internal.wait-for-master.io/node-lost: "1970-01-01T00:04:00Z"}}, status: null, spec: {tolerations: [
     {key: node.kubernetes.io/not-ready, effect: NoExecute, tolerationSeconds: 1},
     {key: node.kubernetes.io/unreachable, effect: NoExecute, tolerationSeconds: 300}]}}}'}
- {cause: NodeLost, contains: "never evicts it, and the Job workers does not replace it",
   patch: 'pods: {worker: {metadata: {annotations: {internal.wait-for-master.io/node-lost: "1970-01-01T00:04:00Z"}}, spec: {tolerations: [{operator: Exists}]}}}'}
- {cause: NodeLost, contains: The Job workers replaces an evicted pod,
   patch: 'pods: {worker: {metadata: {annotations: {internal.wait-for-master.io/node-lost: "1970-01-01T00:04:00Z"}}}}'}
- {cause: NodeLost, contains: The pod is Terminating. The Job workers does not replace a Terminating pod,
   patch: 'pods: {worker: {metadata: {annotations: {internal.wait-for-master.io/node-lost: "1970-01-01T00:04:00Z"}, deletionTimestamp: "1970-01-01T00:04:00Z"}}},
     workloads: {a: {kind: Job, metadata: {name: workers, uid: workers}, spec: {podReplacementPolicy: Failed}}}'}
- {cause: NodeLost, contains: "The Job workers has failed, so nothing replaces it",
   patch: 'pods: {worker: {metadata: {annotations: {internal.wait-for-master.io/node-lost: "1970-01-01T00:04:00Z"}, deletionTimestamp: "1970-01-01T00:04:00Z"}}},
     workloads: {a: {kind: Job, metadata: {name: workers, uid: workers},
       status: {conditions: [{type: FailureTarget, status: "True"}]}}}'}
- {cause: NodeLost, contains: the operator deletes it when the node has been NotReady for 30s,
   patch: 'pods: {worker: {metadata: {annotations: {internal.wait-for-master.io/node-lost: "1970-01-01T00:04:00Z", internal.wait-for-master.io/injected:
     "{\"waiter\": \"wait-for-master\", \"restartsInPlace\": true, \"stopTimeoutSeconds\": 10}"}}}}'}
- {cause: NodeLost, contains: "the earlier master's pod old is on the node node2",
   patch: 'services: {trainers: {spec: {publishNotReadyAddresses: true}}},
     pods: {old: {spec: {nodeName: node2}, status: {phase: Running, podIP: 10.0.0.9},
       metadata: {name: old, uid: o, labels: {role: master}, deletionTimestamp: "1970-01-01T00:04:30Z",
         annotations: {internal.wait-for-master.io/node-lost: "1970-01-01T00:04:00Z"}}}}'}
