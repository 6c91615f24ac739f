{{/* The Job that runs `tune` or `train`, or the CronJob that runs `train --publish`. */}}

{{/* Empty unless it is enabled. */}}
{{- define "draftgate.hasJob" -}}
{{ if (.Values.job | default dict).enabled }}true{{ end }}
{{- end }}

{{/* Takes a model's settings. Empty without capture. */}}
{{- define "draftgate.captureFolder" -}}
{{- $capture := (include "draftgate.snakeKeys" . | fromJson).capture | default "" }}
{{- kindIs "map" $capture | ternary (include "draftgate.snakeKeys" $capture | fromJson).dir $capture | include "draftgate.path" }}
{{- end }}

{{/* Takes a model's settings. As a JSON list, its drafters' `updates`, the selected one's first. */}}
{{- define "draftgate.updateFolders" -}}
{{- $model := include "draftgate.snakeKeys" . | fromJson }}
{{- $declared := $model.drafters | default dict }}
{{- $drafters := list (kindIs "string" $model.drafter | ternary (get $declared (toString $model.drafter)) $model.drafter) }}
{{- range $declared }}{{ $drafters = append $drafters . }}{{ end }}
{{- $folders := list }}
{{- range $drafters }}
{{- with (include "draftgate.snakeKeys" . | fromJson).updates | default "" | include "draftgate.path" }}{{ $folders = append $folders . }}{{ end }}
{{- end }}
{{- uniq $folders | toJson }}
{{- end }}

{{/* As JSON: its `model`, `prompts` and `out`. */}}
{{- define "draftgate.jobSubject" -}}
{{- $job := .Values.job }}
{{- $names := keys .Values.models | sortAlpha }}
{{- $model := $job.model | default (eq (len $names) 1 | ternary (first $names) "") }}
{{- if not (has $model $names) }}
{{- fail (printf "job.model must be one of: %s" (join ", " $names)) }}
{{- end }}
{{- $prompts := $job.prompts | default (include "draftgate.captureFolder" (get .Values.models $model)) }}
{{- if not $prompts }}
{{- fail (printf "the job has no prompts. Set models.%s.capture to a folder under /data, or job.prompts" $model) }}
{{- end }}
{{- $updates := include "draftgate.updateFolders" (get .Values.models $model) | fromJsonArray }}
{{- $out := and $job.schedule (first $updates) | default $job.out }}
{{- dict "model" $model "prompts" $prompts "out" (clean $out) | toJson }}
{{- end }}

{{- define "draftgate.checkJob" -}}
{{- $subject := include "draftgate.jobSubject" . | fromJson }}
{{- if include "draftgate.spansNodes" . }}
{{- fail "the job runs on one node, and this model spans several. Set job.enabled to false" }}
{{- end }}
{{- if and .Values.job.schedule (ne .Values.job.command "train") }}
{{- fail "job.schedule repeats `train`. Remove it, or set job.command to train" }}
{{- end }}
{{- include "draftgate.requireVolume" (list . "job.out" $subject.out) }}
{{- include "draftgate.requireVolume" (list . "job.prompts" $subject.prompts) }}
{{- if contains (printf "%s/drafter" $subject.out | toJson | trimSuffix `"`) (toJson .Values.models) }}
{{- fail (printf "the job would write over %s/drafter, which a model uses. Set job.enabled to false, or job.out to a new folder" $subject.out) }}
{{- end }}
{{- end }}

{{- define "draftgate.jobPod" -}}
{{- $job := .Values.job }}
{{- $resources := $job.resources | default .Values.resources }}
{{- $subject := include "draftgate.jobSubject" . | fromJson -}}
metadata:
  labels:
    {{- include "draftgate.podLabels" (list . "job") | nindent 4 }}
  {{- with $job.podAnnotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  restartPolicy: Never
  {{- include "draftgate.enginePodSettings" (list . $resources) | nindent 2 }}
  containers:
    - name: draftgate
      {{- include "draftgate.containerSettings" . | nindent 6 }}
      args:
        {{- $args := list $job.command "--config" "/etc/draftgate/config.yaml" "--only" $subject.model "--prompts" $subject.prompts ($job.schedule | empty | ternary "--out" "--publish") $subject.out }}
        {{- range $job.args }}{{ $args = append $args (kindIs "string" . | ternary . (toJson .)) }}{{ end }}
        {{- toYaml $args | nindent 8 }}
      env:
        {{- include "draftgate.secretVariable" (list "HF_TOKEN" .Values.secrets.hubToken) | nindent 8 }}
        {{- with .Values.env }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      resources:
        {{- include "draftgate.resources" (list . $resources "auto" (pick .Values.models $subject.model)) | nindent 8 }}
  volumes:
    {{- include "draftgate.volumes" (list . (eq .Values.cache.accessMode "ReadWriteMany")) | nindent 4 }}
{{- end }}

{{/* A Job's pod cannot be changed, so each gets a Job of its own, as do the model's settings. */}}
{{- define "draftgate.jobName" -}}
{{- if .Values.job.schedule }}
{{- /* A CronJob's name has room for 52. A plain cut will do while it spares the release's own name. */}}
{{- $name := include "draftgate.fullname" . }}
{{- if gt (.Values.fullnameOverride | default .Release.Name | len) 46 }}{{ $name = include "draftgate.shortened" (list $name 46) }}{{ end }}
{{- trunc 46 $name | trimSuffix "-" }}-train
{{- else }}
{{- $model := get .Values.models (include "draftgate.jobSubject" . | fromJson).model -}}
{{ include "draftgate.fullname" . | trunc 48 | trimSuffix "-" }}-{{ .Values.job.command }}-{{ print (include "draftgate.jobPod" .) (toJson $model) | sha256sum | trunc 8 }}
{{- end }}
{{- end }}
