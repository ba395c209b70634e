{{- $selector := include "wait-for-master.selector" . | fromYaml }}
{{- $port := int (.Values.operator.port | default 8443) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "wait-for-master.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.operator.replicas }}
  # Lets a Ready pod reach the Service on every node before `helm --wait` returns or an old pod is deleted.
  minReadySeconds: 2
  strategy:
    {{- if .Values.operator.hostNetwork }}
    # A new replica may need the port of the node that an old one is on.
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
    {{- else }}
    rollingUpdate: {maxUnavailable: 0, maxSurge: 100%}
    {{- end }}
  selector:
    matchLabels:
      {{- include "wait-for-master.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (dict) $selector (.Values.operator.podLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        {{- with .Values.operator.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        # New replicas refuse an invalid config, so `helm upgrade --wait` fails now, while the old ones still serve.
        internal.wait-for-master.io/config: {{ include (print .Template.BasePath "/configmap.yaml") . | sha256sum | quote }}
    spec:
      serviceAccountName: wait-for-master
      {{- include "wait-for-master.podSettings" . | nindent 6 }}
      {{- if .Values.operator.hostNetwork }}
      hostNetwork: true
      # The operator reads the cluster's domain from its resolv.conf.
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- $overNodes := dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway" }}
      topologySpreadConstraints:
      {{- range .Values.operator.topologySpreadConstraints | default (list $overNodes) }}
      - {{ set (deepCopy .) "labelSelector" (.labelSelector | default (dict "matchLabels" $selector)) | toJson }}
      {{- end }}
      containers:
      - name: operator
        {{- include "wait-for-master.containerSettings" . | nindent 8 }}
        args:
        - --config=/etc/wait-for-master
        - --threadiness={{ .Values.operator.threadiness }}
        - --log-format={{ .Values.operator.logFormat }}
        - --jobs={{ .Values.jobs.enabled }}
        {{- with .Values.watchNamespace }}
        - --namespace={{ . }}
        {{- end }}
        {{- if ne $port 8443 }}
        - --listen=[::]:{{ $port }}
        {{- end }}
        ports:
        - {name: https, containerPort: {{ $port }}}
        readinessProbe:
          httpGet: {path: /readyz, port: https, scheme: HTTPS}
          periodSeconds: 2
          timeoutSeconds: 5
        livenessProbe:
          httpGet: {path: /healthz, port: https, scheme: HTTPS}
          timeoutSeconds: 5
        volumeMounts:
        - {name: config, mountPath: /etc/wait-for-master, readOnly: true}
      volumes:
      - name: config
        configMap: {name: wait-for-master}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "wait-for-master.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "wait-for-master.selector" . | nindent 4 }}
  ports:
  - {name: https, port: 443, targetPort: https}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "wait-for-master.metadata" . | nindent 2 }}
spec:
  # Unlike minAvailable, this never blocks the drain of a node that holds the only replica.
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "wait-for-master.selector" . | nindent 6 }}
