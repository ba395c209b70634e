operator:
  # No image is published yet: build the Dockerfile's `operator` target, push it, and name it here.
  image: registry.example/wait-for-master-operator:0.4.0
  imagePullPolicy: IfNotPresent
  # Names of Secrets in the operator's namespace.
  imagePullSecrets: []
  replicas: 2
  threadiness: 16
  logFormat: text
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {memory: 512Mi}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  affinity: {}
  # If empty, replicas are spread over nodes where possible. A constraint with no labelSelector selects the operator's pods.
  topologySpreadConstraints: []
  # For a control plane that can't reach pods' addresses. Each replica then needs a node with this port free.
  hostNetwork: false
  port: 8443
  # For an operator that runs outside the cluster, with replicas: 0. For example https://192.0.2.1:8443.
  url: ""

# The operator's ConfigMap. A change applies to new pods.
waiter:
  # The Dockerfile's `waiter` target.
  image: registry.example/wait-for-master:0.4.0
  imagePullPolicy: IfNotPresent
  # Names of Secrets in each workload's namespace.
  imagePullSecrets: []
  # Mounts the image as a volume, which saves one init container. The cluster must support image volumes.
  imageVolume: false
  # Empty means requests and limits of 100m and 32Mi.
  resources: {}
  # Further flags for the waiter, each as --flag=value.
  extraArgs: []
  timeout: 1h
  # What a worker waits for: started or resolves.
  until: started
  # The maximum number of restarts in place. null disables them.
  maxRestarts: null
  probe: false
  prepull: true
  sidecar: false
  barrier: false
  wrap: false
  # Empty means pytorch for a plain Indexed Job or StatefulSet, else none.
  framework: ""
  # A list of containers to inject in place of the waiter, as a Kubeflow template.
  # One that runs a shell needs an `image` that has one.
  template: ""

# Empty means the domain in the operator's own resolv.conf.
clusterDomain: ""
# Serve only this namespace, with rights on pods and workloads only there. Empty means all.
watchNamespace: ""

admissionPolicy:
  # A ValidatingAdmissionPolicy that restricts the writes of the operator's service account.
  enabled: true

monitoring:
  # These two need the Prometheus Operator's CRDs.
  serviceMonitor: false
  rules: false
  # The labels by which your Prometheus selects them.
  labels: {}
  # A ConfigMap with the label grafana_dashboard, for Grafana's dashboard sidecar.
  dashboard: false

crds:
  install: true

jobs:
  # The RendezvousJob resource, its controller, and the right to create Jobs.
  enabled: true
