{{- /* vLLM's ports between nodes are drawn at random, and have no authentication. */}}
{{- if include "draftgate.guardsNodes" . }}
{{- $egress := and .Values.networkPolicy.enabled .Values.networkPolicy.egress }}
{{- $groups := include "draftgate.mostReplicas" . | int }}
{{- $surge := .Values.rollingUpdate.maxSurge | default 0 | toString }}
{{- $surge = hasSuffix "%" $surge | ternary (divf (mul $groups (trimSuffix "%" $surge)) 100 | ceil) $surge }}
{{- range $index := add $groups (int $surge) | int | until }}
{{- $group := dict "leaderworkerset.sigs.k8s.io/name" (include "draftgate.groupsName" $) "leaderworkerset.sigs.k8s.io/group-index" (toString $index) }}
{{- $selector := dict "matchLabels" $group | toJson }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "draftgate.metadata" (list $ (dict "suffix" (printf "-group-%d" $index))) }}
spec:
  podSelector: {{ $selector }}
  policyTypes: [Ingress{{ if $egress }}, Egress{{ end }}]
  ingress:
    - from: [{podSelector: {{ $selector }}}]
  {{- if $egress }}
  egress:
    - to: [{podSelector: {{ $selector }}}]
  {{- end }}
{{- end }}
{{- end }}
