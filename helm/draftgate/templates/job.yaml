{{- if include "draftgate.hasJob" . -}}
apiVersion: batch/v1
kind: Job
{{ include "draftgate.metadata" (list . (dict "name" (include "draftgate.jobName" .) "labels" (dict "app.kubernetes.io/component" "job"))) }}
spec:
  # Another try resumes the run.
  backoffLimit: {{ .Values.job.backoffLimit }}
  template:
    {{- include "draftgate.jobPod" . | nindent 4 }}
{{- end }}
