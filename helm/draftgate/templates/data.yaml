{{- with .Values.data }}
{{- if .persistent -}}
apiVersion: v1
kind: PersistentVolumeClaim
{{- /* Unlike the cache, what it holds cannot be downloaded again. */}}
{{ include "draftgate.metadata" (list $ (dict "suffix" "-data" "annotations" (dict "helm.sh/resource-policy" "keep"))) }}
spec:
  accessModes: [{{ .accessMode }}]
  {{- with .storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ .size | quote }}}
{{- end }}
{{- end }}
