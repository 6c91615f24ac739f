{{- if include "draftgate.hasJob" . -}}
{{- $job := .Values.job -}}
apiVersion: batch/v1
kind: {{ $job.schedule | empty | ternary "Job" "CronJob" }}
{{ include "draftgate.metadata" (list . (dict "name" (include "draftgate.jobName" .) "labels" (dict "app.kubernetes.io/component" "job"))) }}
spec:
  {{- if $job.schedule }}
  schedule: {{ $job.schedule | quote }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: {{ $job.backoffLimit }}
      template:
        {{- include "draftgate.jobPod" . | nindent 8 }}
  {{- else }}
  # Another try resumes the run.
  backoffLimit: {{ $job.backoffLimit }}
  template:
    {{- include "draftgate.jobPod" . | nindent 4 }}
  {{- end }}
{{- end }}
