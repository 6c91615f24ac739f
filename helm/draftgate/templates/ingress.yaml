{{/* A size with a unit gives 0, which leaves the limit to the gateway. */}}
{{- define "draftgate.streamingAnnotations" -}}
nginx.ingress.kubernetes.io/proxy-buffering: "off"
nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
nginx.ingress.kubernetes.io/proxy-send-timeout: "3600"
nginx.ingress.kubernetes.io/proxy-body-size: "{{ int .max_body_bytes }}"
nginx.ingress.kubernetes.io/backend-protocol: {{ upper .scheme }}
{{- end }}

{{- if .Values.ingress.enabled }}
{{- $ingress := .Values.ingress }}
{{- $streaming := include "draftgate.server" . | fromJson | include "draftgate.streamingAnnotations" | fromYaml -}}
apiVersion: networking.k8s.io/v1
kind: Ingress
{{ include "draftgate.metadata" (list . (dict "annotations" (mergeOverwrite $streaming ($ingress.annotations | default dict)))) }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - secretName: {{ quote . }}
      hosts: {{ list $ingress.host | compact | toJson }}
  {{- end }}
  rules:
    - host: {{ $ingress.host | quote }}
      http:
        paths:
          {{- range $ingress.paths }}
          - path: {{ quote . }}
            pathType: Prefix
            backend:
              service: {name: {{ include "draftgate.fullname" $ | quote }}, port: {name: http}}
          {{- end }}
{{- end }}
