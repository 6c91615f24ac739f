apiVersion: v1
kind: Service
{{ include "draftgate.metadata" (list . (pick .Values.service "annotations" "labels")) }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "draftgate.selectorLabels" . | nindent 4 }}
  ports:
    - name: http
      port: {{ .Values.service.port }}
      targetPort: http
      {{- with .Values.service.nodePort }}
      nodePort: {{ int . }}
      {{- end }}
      appProtocol: {{ (include "draftgate.server" . | fromJson).scheme }}
    {{- with .Values.service.extraPorts }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
