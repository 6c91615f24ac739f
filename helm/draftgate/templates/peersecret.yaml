{{- with include "draftgate.peerSecret" . }}
{{- /* Kept across upgrades: during a roll-out, old and new pods must know each other. */}}
{{- $before := dig "data" "peer-key" "" (lookup "v1" "Secret" $.Release.Namespace .) -}}
apiVersion: v1
kind: Secret
{{ include "draftgate.metadata" (list $ (dict "name" .)) }}
data:
  peer-key: {{ $before | default (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
