apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "wait-for-master.metadata" . | nindent 2 }}
data:
  {{- with .Values.waiter }}
  image: {{ .image | quote }}
  imagePullPolicy: {{ .imagePullPolicy | quote }}
  imagePullSecrets: {{ .imagePullSecrets | default list | toJson | quote }}
  {{- if .imageVolume }}
  imageVolume: "true"
  {{- end }}
  resources: {{ .resources | default dict | toJson | quote }}
  extraArgs: {{ .extraArgs | default list | toJson | quote }}
  timeout: {{ ternary .timeout (int64 .timeout) (kindIs "string" .timeout) | quote }}
  {{- if eq (.until | default "") "resolves" }}
  until: resolves
  {{- end }}
  {{- if not (kindIs "invalid" .maxRestarts) }}
  max-restarts: {{ int64 .maxRestarts | quote }}
  {{- end }}
  probe: {{ .probe | quote }}
  prepull: {{ .prepull | quote }}
  sidecar: {{ .sidecar | quote }}
  {{- if .barrier }}
  barrier: "true"
  {{- end }}
  {{- if .wrap }}
  wrap: "true"
  {{- end }}
  framework: {{ .framework | quote }}
  initContainer.yaml: {{ .template | quote }}
  {{- end }}
  clusterDomain: {{ .Values.clusterDomain | quote }}
