{{- if .Values.cache.persistent -}}
apiVersion: v1
kind: PersistentVolumeClaim
{{ include "draftgate.metadata" (list . dict) }}
spec:
  accessModes: [{{ .Values.cache.accessMode }}]
  {{- with .Values.cache.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.cache.size | quote }}}
{{- end }}
