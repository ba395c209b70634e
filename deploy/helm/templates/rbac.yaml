{{- /* admission-policy.yaml restricts these writes. A new write verb needs a rule there, and a row in docs/security.md. */}}
{{- $name := include "wait-for-master.clusterName" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "wait-for-master.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "wait-for-master.metadata" . | nindent 2 }}
rules:
- {apiGroups: [""], resources: [secrets], resourceNames: [wait-for-master-tls], verbs: [list, watch, create, patch, update]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [wait-for-master], verbs: [get, patch]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "wait-for-master.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: wait-for-master}
subjects:
- {kind: ServiceAccount, name: wait-for-master, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}:cluster
  {{- include "wait-for-master.labels" . | nindent 2 }}
rules:
- {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
# To see which nodes are NotReady.
- {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations]
  resourceNames: [{{ $name }}]
  verbs: [list, watch, patch]
{{- if .Values.jobs.enabled }}
# For a RendezvousJob that is queued in Kueue.
- {apiGroups: [kueue.x-k8s.io], resources: [resourceflavors, workloadpriorityclasses], verbs: [get]}
- {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [get, list]}
{{- end }}
---
{{ include "wait-for-master.binding" (dict "root" . "role" (print $name ":cluster") "account" "wait-for-master" "clusterWide" true) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}:workloads
  {{- include "wait-for-master.labels" . | nindent 2 }}
rules:
# Pods are patched only to remove our scheduling gate, and to write our own annotations.
- {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch]}
# To fail and delete a pod on a NotReady node, so that its controller replaces it.
- {apiGroups: [""], resources: [pods/status], verbs: [patch]}
- {apiGroups: [""], resources: [pods], verbs: [delete]}
- {apiGroups: [""], resources: [services], verbs: [get, list, watch, create, patch]}
# Events are watched for the probe output of waiters with max-restarts.
- {apiGroups: [""], resources: [events], verbs: [create, list, watch]}
# To diagnose why pods are stuck.
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
- {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list]}
- {apiGroups: [wait-for-master.io], resources: [rendezvous], verbs: [list, watch]}
- {apiGroups: [wait-for-master.io], resources: [rendezvous/status], verbs: [patch]}
# For a Rendezvous' gate.resources, and for the variable names in a ConfigMap of envFrom.
- {apiGroups: [""], resources: [configmaps, persistentvolumeclaims], verbs: [list, watch]}
# To fit our containers' resources to them.
- {apiGroups: [""], resources: [limitranges], verbs: [list]}
# To count a pod's GPUs.
- {apiGroups: [resource.k8s.io], resources: [resourceclaims, resourceclaimtemplates], verbs: [list]}
# Owners, for a pod's world size and a Rendezvous' targetRef.
- {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch]}
- {apiGroups: [apps], resources: [statefulsets, replicasets, deployments], verbs: [get, list, watch]}
- {apiGroups: [kubeflow.org], resources: [pytorchjobs, tfjobs, xgboostjobs, paddlejobs, jaxjobs], verbs: [get, list, watch]}
- {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get, list, watch]}
- {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [get, list, watch]}
- {apiGroups: [ray.io], resources: [rayclusters], verbs: [get, list, watch]}
- {apiGroups: [batch.volcano.sh], resources: [jobs], verbs: [get, list, watch]}
{{- if .Values.jobs.enabled }}
- {apiGroups: [wait-for-master.io], resources: [rendezvousjobs], verbs: [list, watch, delete]}
- {apiGroups: [wait-for-master.io], resources: [rendezvousjobs/status], verbs: [patch]}
- {apiGroups: [batch], resources: [jobs], verbs: [create, patch, delete]}
- {apiGroups: [scheduling.volcano.sh, scheduling.x-k8s.io], resources: [podgroups], verbs: [get, list, watch, create, patch]}
- {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [kueue.x-k8s.io], resources: [workloads/status], verbs: [patch]}
{{- end }}
---
{{ include "wait-for-master.binding" (dict "root" . "role" (print $name ":workloads") "account" "wait-for-master") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}:further-kinds
  {{- include "wait-for-master.labels" . | nindent 2 }}
aggregationRule:
  clusterRoleSelectors:
  - matchLabels: {wait-for-master.io/aggregate-to-operator: "true"}
---
{{ include "wait-for-master.binding" (dict "root" . "role" (print $name ":further-kinds") "account" "wait-for-master") }}
{{- $resources := concat (list "rendezvous") (ternary (list "rendezvousjobs") (list) .Values.jobs.enabled) }}
{{- range $role, $verbs := dict "view" (list "get" "list" "watch") "edit" (list "create" "update" "patch" "delete" "deletecollection") }}
---
# For users: whoever may {{ $role }} a namespace's workloads may {{ $role }} these custom resources.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}:{{ $role }}
  {{- include "wait-for-master.labels" $ | nindent 2 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
- {apiGroups: [wait-for-master.io], resources: {{ toJson $resources }}, verbs: {{ toJson $verbs }}}
{{- end }}
