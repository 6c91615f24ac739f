{{- define "draftgate.name" -}}
{{ .Values.nameOverride | default .Chart.Name | include "draftgate.label" }}
{{- end }}

{{/* Takes a text, and cuts it to what a label's value may be. */}}
{{- define "draftgate.label" -}}
{{ regexReplaceAll "[-_.]+$" (replace "+" "_" . | trunc 63) "" }}
{{- end }}

{{/* Takes a name and the most characters. A digest keeps names that begin alike apart. */}}
{{- define "draftgate.shortened" -}}
{{- $name := first . }}
{{- if gt (len $name) (last .) }}
{{- trunc (sub (last .) 7 | int) $name | trimSuffix "-" }}-{{ sha256sum $name | trunc 6 }}
{{- else }}{{ $name }}{{ end }}
{{- end }}

{{- define "draftgate.fullname" -}}
{{- $name := include "draftgate.name" . }}
{{- $joined := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) }}
{{- .Values.fullnameOverride | default $joined | include "draftgate.label" }}
{{- end }}

{{- define "draftgate.releaseLabels" -}}
app.kubernetes.io/name: {{ include "draftgate.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The component keeps the test pod out of the Service. */}}
{{- define "draftgate.selectorLabels" -}}
{{ include "draftgate.releaseLabels" . }}
app.kubernetes.io/component: server
{{- end }}

{{- define "draftgate.labels" -}}
{{ include "draftgate.selectorLabels" . }}
app.kubernetes.io/version: {{ include "draftgate.label" .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | include "draftgate.label" }}
{{- end }}

{{/* Takes the root and a dict with any of `name`, `suffix`, `labels` and `annotations`. */}}
{{- define "draftgate.metadata" -}}
{{- $root := first . }}
{{- $extra := last . -}}
metadata:
  name: {{ $extra.name | default (print (include "draftgate.fullname" $root) ($extra.suffix | default "")) | quote }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels:
    {{- mergeOverwrite dict ($root.Values.commonLabels | default dict) (include "draftgate.labels" $root | fromYaml) ($extra.labels | default dict) | toYaml | nindent 4 }}
  {{- with $extra.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{- define "draftgate.image" -}}
{{- with .Values.image }}
{{- if .digest }}{{ .repository }}@{{ .digest }}
{{- else }}{{ .repository }}:{{ toJson (.tag | default $.Chart.AppVersion) | trimAll "\"" }}
{{- end }}
{{- end }}
{{- end }}

{{/* A mapping as JSON, its keys spelled as the gateway reads them. */}}
{{- define "draftgate.snakeKeys" -}}
{{- $tidy := dict }}
{{- if kindIs "map" . }}
{{- range $key, $value := . }}
{{- $_ := set $tidy (regexReplaceAll "^-+" (trim $key) "" | lower | replace "-" "_") $value }}
{{- end }}
{{- end }}
{{- toJson $tidy }}
{{- end }}

{{/* Takes a value where a path may stand. Empty if that is off. */}}
{{- define "draftgate.path" -}}
{{ if and . (not (has (toString . | trim | lower) (list "none" "off" "no" "false" "null"))) }}{{ . }}{{ end }}
{{- end }}

{{/* As JSON: the server settings that the manifests depend on, with the gateway's defaults. */}}
{{- define "draftgate.server" -}}
{{- $server := dict "host" "0.0.0.0" "port" 8000 "shutdown_timeout" 30 "failover_timeout" 300 "max_body_bytes" 67108864 }}
{{- range $key, $value := include "draftgate.snakeKeys" .Values.server | fromJson }}
{{- if not (kindIs "invalid" $value) }}{{ $_ := set $server $key $value }}{{ end }}
{{- end }}
{{- range $key := list "uds" "ssl_certfile" }}{{ $_ := include "draftgate.path" (get $server $key) | set $server $key }}{{ end }}
{{- set $server "scheme" (empty $server.ssl_certfile | ternary "http" "https") | toJson }}
{{- end }}

{{/* The user's, or else the Service, whose name a certificate of theirs may lack. Empty for none. */}}
{{- define "draftgate.failoverUrl" -}}
{{- $server := include "draftgate.server" . | fromJson }}
{{- if hasKey $server "failover_url" }}{{ include "draftgate.path" $server.failover_url }}
{{- else if and (gt (include "draftgate.mostReplicas" . | int) 1) (eq $server.scheme "http") -}}
http://{{ include "draftgate.fullname" . }}.{{ .Release.Namespace }}.svc:{{ .Values.service.port }}
{{- end }}
{{- end }}

{{- define "draftgate.config" -}}
{{- $config := dict "server" (.Values.server | default dict) "models" .Values.models }}
{{- with .Values.tenants }}{{ $_ := set $config "tenants" . }}{{ end }}
{{- toYaml $config }}
{{- end }}

{{/* Takes the root, and `server` or `follower`. */}}
{{- define "draftgate.startupSeconds" -}}
{{- $root := first . }}
{{- $seconds := 0 }}
{{- range $root.Values.models }}
{{- $model := include "draftgate.snakeKeys" . | fromJson }}
{{- $seconds = addf $seconds ($model.start_timeout | default 3600) }}
{{- end }}
{{- /* Each wait has a start_timeout: a follower's for its leader, the leader's for the others, the load. */}}
{{- $waits := min (include "draftgate.nodeCount" $root) (eq (last .) "follower" | ternary 3 2) }}
{{- $given := $root.Values.startupSeconds }}
{{- eq (toString $given) "auto" | ternary (mulf $seconds $waits) $given | ceil | int }}
{{- end }}

{{/* Takes a variable's name and an entry of `secrets`. */}}
{{- define "draftgate.secretVariable" -}}
{{- if (last .).name -}}
- name: {{ first . }}
  valueFrom:
    secretKeyRef: {name: {{ (last .).name | quote }}, key: {{ (last .).key | quote }}}
{{- end }}
{{- end }}

{{/* What all the pods share. Takes the root, and the `resources` whose GPUs' taint it tolerates. */}}
{{- define "draftgate.podSettings" -}}
{{- $root := first . -}}
# Service links would inject variables that vLLM and draftgate read, such as VLLM_PORT.
enableServiceLinks: false
automountServiceAccountToken: false
{{- range $key := list "serviceAccountName" "imagePullSecrets" "nodeSelector" }}
{{- with get $root.Values $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- $tolerations := $root.Values.tolerations | default list }}
{{- with include "draftgate.gpuResource" . | default (include "draftgate.wholeGpu" $root) }}
{{- $tolerations = append $tolerations (dict "key" . "operator" "Exists" "effect" "NoSchedule") }}
{{- end }}
{{- with $tolerations }}
{{ dict "tolerations" . | toYaml }}
{{- end }}
{{- end }}

{{/* Matches this release's series, as the ServiceMonitor labels them. */}}
{{- define "draftgate.seriesSelector" -}}
namespace="{{ .Release.Namespace }}", job="{{ include "draftgate.fullname" . }}"
{{- end }}
