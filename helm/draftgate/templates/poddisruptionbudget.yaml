{{- if .Values.podDisruptionBudget.enabled -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "draftgate.metadata" (list . dict) }}
spec:
  maxUnavailable: {{ .Values.podDisruptionBudget.maxUnavailable }}
  selector:
    {{- include "draftgate.podSelector" (list .) | nindent 4 }}
{{- end }}
