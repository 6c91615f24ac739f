{{- /* With only `betweenNodes`, it leaves the API's port open to all. */}}
{{- if or .Values.networkPolicy.enabled (include "draftgate.guardsNodes" .) }}
{{- $egress := and .Values.networkPolicy.enabled .Values.networkPolicy.egress -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "draftgate.metadata" (list . dict) }}
spec:
  podSelector:
    {{- include "draftgate.podSelector" (list . (empty (include "draftgate.hasJob" .) | ternary "" "job")) | nindent 4 }}
  policyTypes: [Ingress{{ if $egress }}, Egress{{ end }}]
  ingress:
    - ports:
        - port: http
        {{- range .Values.extraPorts }}
        - {port: {{ .containerPort }}, protocol: {{ .protocol | default "TCP" }}}
        {{- end }}
      {{- if .Values.networkPolicy.enabled }}
      from:
        # For `helm test`. It also keeps the list from being empty, which would admit everyone.
        - podSelector:
            matchLabels:
              {{- include "draftgate.releaseLabels" . | nindent 14 }}
        {{- with .Values.networkPolicy.from }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- end }}
  {{- with $egress }}
  egress:
    {{- toYaml . | nindent 4 }}
    {{- if include "draftgate.failoverUrl" $ }}
    - ports: [{port: http}]
      to:
        - podSelector:
            matchLabels:
              {{- include "draftgate.selectorLabels" $ | nindent 14 }}
    {{- end }}
  {{- end }}
{{- end }}
