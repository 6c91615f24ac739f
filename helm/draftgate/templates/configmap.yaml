apiVersion: v1
kind: ConfigMap
{{ include "draftgate.metadata" (list . dict) }}
data:
  config.yaml: |
    {{- include "draftgate.config" . | nindent 4 }}
