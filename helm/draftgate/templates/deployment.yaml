{{- include "draftgate.checks" . }}
{{- if not (include "draftgate.spansNodes" .) -}}
apiVersion: apps/v1
kind: Deployment
{{ include "draftgate.metadata" (list . dict) }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicaCount }}
  {{- end }}
  # A stop, a load and an image pull.
  progressDeadlineSeconds: {{ add (include "draftgate.graceSeconds" .) (include "draftgate.startupSeconds" (list . "server")) 1800 }}
  strategy:
    {{- if include "draftgate.sharesGpuClaim" . }}
    # The scheduler would let a new pod onto the claim's GPUs while the old one still drains.
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate:
      {{- toYaml .Values.rollingUpdate | nindent 6 }}
    {{- end }}
  selector:
    matchLabels:
      {{- include "draftgate.selectorLabels" . | nindent 6 }}
  template:
    {{- include "draftgate.podTemplate" (list . "server") | nindent 4 }}
{{- end }}
