{{- $monitoring := .Values.monitoring | default dict }}
{{- define "wait-for-master.monitoringMetadata" -}}
name: wait-for-master
namespace: {{ .Release.Namespace | quote }}
labels: {{ merge (include "wait-for-master.labels" . | fromYaml).labels (.Values.monitoring.labels | default dict) | toJson }}
{{- end }}
{{- if $monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "wait-for-master.monitoringMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: wait-for-master}
  endpoints:
  - port: https
    scheme: https
    # The label `namespace` of waiting_pods is the pods', and must not become the operator's.
    honorLabels: true
    tlsConfig:
      serverName: wait-for-master.{{ .Release.Namespace }}.svc
      ca:
        secret: {name: wait-for-master-tls, key: ca.crt}
{{- end }}
{{- if $monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "wait-for-master.monitoringMetadata" . | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: wait-for-master-dashboard
  namespace: {{ .Release.Namespace | quote }}
  {{- include "wait-for-master.labels" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  wait-for-master.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
