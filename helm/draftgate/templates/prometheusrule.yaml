{{- if .Values.prometheusRule.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "draftgate.metadata" (list . (dict "labels" .Values.prometheusRule.labels)) }}
spec:
  {{- /* Narrowed to this release, so that two releases neither record nor alert twice. */}}
  {{- .Files.Get "files/rules.yaml" | replace `job="draftgate"` (include "draftgate.seriesSelector" .) | fromYaml | toYaml | nindent 2 }}
{{- end }}
