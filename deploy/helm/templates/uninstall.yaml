{{/* Removes the scheduling gates after the webhook is deleted and can add no more. It has its own service account, because the operator's is deleted by then. */}}
{{- $role := print (include "wait-for-master.clusterName" .) ":ungate" }}
{{- $hook := dict "helm.sh/hook" "post-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: wait-for-master-ungate
  namespace: {{ .Release.Namespace | quote }}
  annotations: {{ toJson $hook }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
  annotations: {{ toJson $hook }}
rules:
- {apiGroups: [""], resources: [pods], verbs: [list, patch]}
---
{{ include "wait-for-master.binding" (dict "root" . "role" $role "account" "wait-for-master-ungate" "annotations" $hook) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: wait-for-master-ungate
  namespace: {{ .Release.Namespace | quote }}
  annotations: {{ merge (dict "helm.sh/hook-weight" "1") $hook | toJson }}
spec:
  # Ends before Helm's own 5 minutes, so that a hook that can't run fails the uninstall by name.
  activeDeadlineSeconds: 240
  template:
    metadata:
      labels: {{ .Values.operator.podLabels | default dict | toJson }}
      annotations: {{ .Values.operator.podAnnotations | default dict | toJson }}
    spec:
      serviceAccountName: wait-for-master-ungate
      restartPolicy: OnFailure
      {{- include "wait-for-master.podSettings" . | nindent 6 }}
      containers:
      - name: ungate
        {{- include "wait-for-master.containerSettings" . | nindent 8 }}
        args: [ungate, "--namespace={{ .Values.watchNamespace }}"]
