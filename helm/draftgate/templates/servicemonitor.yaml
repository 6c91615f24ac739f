{{- if .Values.serviceMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "draftgate.metadata" (list . (dict "labels" .Values.serviceMonitor.labels)) }}
spec:
  selector:
    matchLabels:
      {{- include "draftgate.selectorLabels" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      scheme: {{ (include "draftgate.server" . | fromJson).scheme }}
      interval: {{ .Values.serviceMonitor.interval }}
      {{- $secret := .Values.serviceMonitor.secret | default dict }}
      {{- $secret = empty $secret.name | ternary .Values.secrets.adminKey $secret }}
      {{- if $secret.name }}
      authorization:
        credentials: {name: {{ quote $secret.name }}, key: {{ quote $secret.key }}}
      {{- end }}
      {{- with .Values.serviceMonitor.tlsConfig }}
      tlsConfig:
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
