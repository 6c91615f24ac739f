{{- if .Values.grafanaDashboard.enabled -}}
apiVersion: v1
kind: ConfigMap
{{ include "draftgate.metadata" (list . (merge (dict "suffix" "-dashboard") .Values.grafanaDashboard)) }}
data:
  draftgate.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
