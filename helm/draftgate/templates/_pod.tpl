{{/* The pods that run the image: a server, a follower of one, or the Job's. */}}

{{/* Time for a pod to leave the Service before it hears SIGTERM. */}}
{{- define "draftgate.pauseSeconds" -}}5{{- end }}

{{/* The gateway gives its engines 10 s after the drain; the rest is margin. */}}
{{- define "draftgate.graceSeconds" -}}
{{- $server := include "draftgate.server" . | fromJson }}
{{- $needed := add (include "draftgate.pauseSeconds" .) (ceil $server.shutdown_timeout) 15 }}
{{- if include "draftgate.failoverUrl" . }}{{ $needed = add $needed (ceil $server.failover_timeout) }}{{ end }}
{{- $given := .Values.terminationGracePeriodSeconds }}
{{- or (kindIs "invalid" $given) (eq (toString $given) "auto") | ternary $needed (int $given) }}
{{- end }}

{{/* Takes the root and the component. */}}
{{- define "draftgate.podLabels" -}}
{{- $root := first . }}
{{- $own := set (include "draftgate.releaseLabels" $root | fromYaml) "app.kubernetes.io/component" (last .) }}
{{- merge $own ($root.Values.podLabels | default dict) ($root.Values.commonLabels | default dict) | toYaml }}
{{- end }}

{{/* Takes the root, and `server` or `follower`. */}}
{{- define "draftgate.podTemplate" -}}
{{- $follows := eq (last .) "follower" }}
{{- $labels := include "draftgate.podLabels" . }}
{{- $startup := include "draftgate.startupSeconds" . }}
{{- with first . }}
{{- $server := include "draftgate.server" . | fromJson }}
{{- $spans := include "draftgate.spansNodes" . -}}
metadata:
  labels:
    {{- $labels | nindent 4 }}
  annotations:
    checksum/config: {{ include "draftgate.config" . | sha256sum | quote }}
    {{- with .Values.podAnnotations }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- include "draftgate.enginePodSettings" (list . .Values.resources) | nindent 2 }}
  {{- with .Values.topologySpreadConstraints }}
  {{- dict "topologySpreadConstraints" . | toYaml | nindent 2 }}
  {{- end }}
  terminationGracePeriodSeconds: {{ include "draftgate.graceSeconds" . }}
  containers:
    - name: draftgate
      {{- include "draftgate.containerSettings" . | nindent 6 }}
        {{- if include "draftgate.keyVolume" . }}
        - {name: draftgate-keys, mountPath: /etc/draftgate-keys, readOnly: true}
        {{- end }}
      args:
        {{- $args := list "--config" "/etc/draftgate/config.yaml" "--host" $server.host "--port" (int $server.port | toString) }}
        {{- if $spans }}
        {{- $args = concat $args (list "--node-rank" "$(LWS_WORKER_INDEX)" "--master-addr" "$(LWS_LEADER_ADDRESS)") }}
        {{- end }}
        {{- with include "draftgate.failoverUrl" . }}
        {{- $args = concat $args (list "--failover-url" .) }}
        {{- end }}
        {{- toYaml $args | nindent 8 }}
      env:
        {{- include "draftgate.secretVariable" (list "HF_TOKEN" .Values.secrets.hubToken) | nindent 8 }}
        {{- include "draftgate.keyVariables" . | nindent 8 }}
        {{- if and $spans (not (contains `"name":"VLLM_HOST_IP"` (toJson .Values.env))) }}
        - name: VLLM_HOST_IP
          valueFrom:
            fieldRef: {fieldPath: status.podIP}
        {{- end }}
        {{- with .Values.env }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      ports:
        - {name: http, containerPort: {{ int $server.port }}}
        {{- with .Values.extraPorts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        {{- if and .Values.hostNetwork $spans (not $follows) }}
        {{- include "draftgate.meetingPorts" . | nindent 8 }}
        {{- end }}
      startupProbe:
        {{- $period := dig "periodSeconds" 5 (.Values.startupProbe | default dict) }}
        {{- $tries := divf $startup $period | ceil | int }}
        {{- include "draftgate.probe" (list . "/health" 5 $tries .Values.startupProbe) | nindent 8 }}
      readinessProbe:
        {{- include "draftgate.probe" (list . ($follows | ternary "/health" "/ready") 5 2 .Values.readinessProbe) | nindent 8 }}
      # The gateway restarts its own engines, so only a dead gateway restarts the pod.
      livenessProbe:
        {{- include "draftgate.probe" (list . "/live" 10 6 .Values.livenessProbe) | nindent 8 }}
      lifecycle:
        {{- $hooks := dict "preStop" (dict "exec" (dict "command" (list "sleep" (include "draftgate.pauseSeconds" .)))) }}
        {{- range $name, $hook := .Values.lifecycle }}{{ $_ := set $hooks $name $hook }}{{ end }}
        {{- toYaml $hooks | nindent 8 }}
      resources:
        {{- include "draftgate.resources" (list . .Values.resources .Values.gpus .Values.models) | nindent 8 }}
    {{- with .Values.extraContainers }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  volumes:
    {{- include "draftgate.volumes" (list . true) | nindent 4 }}
    {{- include "draftgate.keyVolume" . | nindent 4 }}
{{- end }}
{{- end }}

{{/* Takes the root, the path, the default seconds and tries, and the user's timings. */}}
{{- define "draftgate.probe" -}}
{{- $scheme := (include "draftgate.server" (first .) | fromJson).scheme | upper }}
{{- $probe := dict "periodSeconds" (index . 2) "timeoutSeconds" (index . 2) "failureThreshold" (index . 3) }}
{{- $_ := set $probe "httpGet" (dict "path" (index . 1) "port" "http" "scheme" $scheme) }}
{{- mergeOverwrite $probe (last . | default dict) | toYaml }}
{{- end }}

{{/* Takes the root and the pod's `resources`. */}}
{{- define "draftgate.enginePodSettings" -}}
{{ include "draftgate.podSettings" . }}
{{- with $root := first . }}
{{- range $key := list "runtimeClassName" "priorityClassName" "schedulerName" "affinity" "initContainers" "resourceClaims" "hostIPC" "hostNetwork" }}
{{- with get $root.Values $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- if .Values.hostNetwork }}
# With the node's DNS, a pod would find neither the Service nor its leader.
dnsPolicy: ClusterFirstWithHostNet
{{- end }}
{{- $context := .Values.podSecurityContext | default dict | deepCopy }}
{{- if and (eq .Values.accelerator "amd") .Values.deviceGroups }}
{{- $_ := concat .Values.deviceGroups ($context.supplementalGroups | default list) | uniq | set $context "supplementalGroups" }}
{{- end }}
securityContext:
  {{- toYaml $context | nindent 2 }}
{{- end }}
{{- end }}

{{/* It ends with the list of mounts, so that a caller can add to that. */}}
{{- define "draftgate.containerSettings" -}}
image: {{ include "draftgate.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- with .Values.envFrom }}
envFrom:
  {{- toYaml . | nindent 2 }}
{{- end }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  {{- toYaml .Values.securityContext | nindent 2 }}
volumeMounts:
  - {name: config, mountPath: /etc/draftgate, readOnly: true}
  - {name: cache, mountPath: /cache}
  - {name: home, mountPath: /home/draftgate}
  - {name: tmp, mountPath: /tmp}
  {{- /* It would hide the node's, which hostIPC brings. */}}
  {{- if not .Values.hostIPC }}
  - {name: shm, mountPath: /dev/shm}
  {{- end }}
  {{- if include "draftgate.dataClaim" . }}
  - {name: draftgate-data, mountPath: /data}
  {{- end }}
  {{- with .Values.volumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* Takes the root, and whether the pod may mount the cache's claim. */}}
{{- define "draftgate.volumes" -}}
{{- $claims := last . }}
{{- with first . -}}
- name: config
  configMap: {name: {{ include "draftgate.fullname" . | quote }}}
- name: cache
  {{- if and $claims (or .Values.cache.persistent .Values.cache.existingClaim) }}
  persistentVolumeClaim:
    claimName: {{ .Values.cache.existingClaim | default (include "draftgate.fullname" .) | quote }}
  {{- else if .Values.cache.hostPath }}
  hostPath: {path: {{ .Values.cache.hostPath | quote }}, type: Directory}
  {{- else }}
  emptyDir: {}
  {{- end }}
- {name: home, emptyDir: {}}
- {name: tmp, emptyDir: {}}
{{- if not .Values.hostIPC }}
- name: shm
  emptyDir: {medium: Memory, sizeLimit: {{ .Values.shmSize | quote }}}
{{- end }}
{{- with include "draftgate.dataClaim" . }}
- name: draftgate-data
  persistentVolumeClaim: {claimName: {{ quote . }}}
{{- end }}
{{- with .Values.volumes }}
{{ toYaml . }}
{{- end }}
{{- end }}
{{- end }}

{{/* Empty without one. */}}
{{- define "draftgate.dataClaim" -}}
{{- with .Values.data }}
{{- if .persistent }}{{ include "draftgate.fullname" $ }}-data{{ else }}{{ .existingClaim }}{{ end }}
{{- end }}
{{- end }}
