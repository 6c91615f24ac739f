{{- with .Values.inferencePool }}
{{- if .enabled -}}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
{{ include "draftgate.metadata" (list $ dict) }}
spec:
  selector:
    matchLabels:
      {{- include "draftgate.selectorLabels" $ | nindent 6 }}
  targetPorts:
    - number: {{ int (include "draftgate.server" $ | fromJson).port }}
  endpointPickerRef:
    name: {{ .endpointPicker.name | quote }}
    port: {number: {{ .endpointPicker.port }}}
    failureMode: {{ .endpointPicker.failureMode }}
{{- end }}
{{- end }}
