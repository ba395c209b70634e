{{- define "wait-for-master.webhook" -}}
# The operator writes caBundle, so that the rendered manifests contain no certificate.
clientConfig:
  {{- if .Values.operator.url }}
  url: {{ printf "%s/mutate" .Values.operator.url | quote }}
  {{- else }}
  service: {name: wait-for-master, namespace: {{ .Release.Namespace | quote }}, path: /mutate}
  {{- end }}
rules:
- {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods], scope: Namespaced}
admissionReviewVersions: [v1]
# Admission writes nothing, so dry runs are served too.
sideEffects: None
# Another webhook may add the master's address after this webhook's first invocation.
reinvocationPolicy: IfNeeded
timeoutSeconds: 10
namespaceSelector:
  matchExpressions:
  # Neither the cluster nor the operator may depend on the operator to start.
  - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, {{ .Release.Namespace | quote }}]}
  {{- with .Values.watchNamespace }}
  - {key: kubernetes.io/metadata.name, operator: In, values: [{{ . | quote }}]}
  {{- end }}
{{- end -}}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ include "wait-for-master.clusterName" . }}
  {{- include "wait-for-master.labels" . | nindent 2 }}
  annotations:
    # Otherwise AKS rewrites each namespaceSelector, which conflicts with Helm 4's next upgrade. The selectors already exclude kube-system.
    admissions.enforcer/disabled: "true"
webhooks:
- name: pod.wait-for-master.io
  # The pod has opted in, and may need the injected rank.
  failurePolicy: Fail
  objectSelector:
    matchLabels: {wait-for-master.io/inject: "true"}
  {{- include "wait-for-master.webhook" . | nindent 2 }}
- name: namespace.wait-for-master.io
  # Most pods of a namespace need no injection. A pod that misses it gets the Event InjectionMissed.
  failurePolicy: Ignore
  objectSelector:
    matchExpressions:
    - {key: wait-for-master.io/inject, operator: NotIn, values: ["true", "false"]}
  {{- include "wait-for-master.webhook" . | nindent 2 }}
    - {key: wait-for-master.io/inject, operator: In, values: ["true"]}
