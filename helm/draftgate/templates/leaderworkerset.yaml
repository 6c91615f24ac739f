{{- if include "draftgate.spansNodes" . }}
{{- $set := .Values.leaderWorkerSet | default dict -}}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
{{ include "draftgate.metadata" (list . (dict "name" (include "draftgate.groupsName" .) "annotations" $set.annotations)) }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicaCount }}
  {{- end }}
  # The leader is not ready until its followers have joined.
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration:
      {{- toYaml .Values.rollingUpdate | nindent 6 }}
  leaderWorkerTemplate:
    size: {{ include "draftgate.nodeCount" . }}
    restartPolicy: {{ $set.restartPolicy | default "None" }}
    leaderTemplate:
      {{- include "draftgate.podTemplate" (list . "server") | nindent 6 }}
    workerTemplate:
      {{- include "draftgate.podTemplate" (list . "follower") | nindent 6 }}
{{- end }}
