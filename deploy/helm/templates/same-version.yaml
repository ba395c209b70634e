{{- /* Renders nothing. It refuses a waiter of another version than the operator, as that may not know the flags that it is given. */}}

{{- /* The version that an image's tag starts with, such as 0.4.0 for HOST:5000/NAME:v0.4.0-arm64@DIGEST. Empty if there is none. */}}
{{- define "wait-for-master.imageVersion" -}}
{{- $tag := . | splitList "@" | first | regexFind ":[^:/]+$" -}}
{{- regexFind `^:v?[0-9]+(\.[0-9]+){1,2}` $tag | trimPrefix ":" | trimPrefix "v" -}}
{{- end }}

{{- $operator := include "wait-for-master.imageVersion" .Values.operator.image }}
{{- $waiter := include "wait-for-master.imageVersion" .Values.waiter.image }}
{{- /* A template's image is any that the template needs, such as busybox. */}}
{{- if and $operator $waiter (not (.Values.waiter.template | default "" | trim)) }}
  {{- /* The tag 0.3 may stand for any 0.3.N. */}}
  {{- if not (or (hasPrefix (print $operator ".") (print $waiter ".")) (hasPrefix (print $waiter ".") (print $operator "."))) }}
    {{- $stale := "waiter" }}
    {{- $wanted := $operator }}
    {{- if eq $waiter .Chart.AppVersion }}
      {{- $stale = "operator" }}
      {{- $wanted = $waiter }}
    {{- end }}
    {{- $tagged := (get .Values $stale).image | splitList "@" | first }}
    {{- $image := regexReplaceAll `(:v?)[0-9]+(\.[0-9]+){1,2}([^:/]*)$` $tagged (printf "${1}%s${3}" $wanted) }}
    {{- fail (printf "operator.image is version %s and waiter.image is version %s, but they must be the same; add --set %s.image=%s" $operator $waiter $stale $image) }}
  {{- end }}
{{- end }}
