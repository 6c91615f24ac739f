{{- include "draftgate.checks" . }}
{{- $server := include "draftgate.server" . | fromJson }}
{{- $startup := include "draftgate.startupSeconds" . | int }}
{{- /* Time for the pod to leave the Service before it hears SIGTERM. */}}
{{- $preStop := 5 }}
{{- /* The gateway gives its engines 10 s after the drain; the rest is margin. */}}
{{- $grace := add $preStop (ceil $server.shutdown_timeout) 15 -}}
apiVersion: apps/v1
kind: Deployment
{{ include "draftgate.metadata" (list . dict) }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicaCount }}
  {{- end }}
  progressDeadlineSeconds: {{ add $grace $startup 1800 }}  # a stop, a load and an image pull
  strategy:
    type: RollingUpdate
    rollingUpdate:
      {{- toYaml .Values.rollingUpdate | nindent 6 }}
  selector:
    matchLabels:
      {{- include "draftgate.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "draftgate.selectorLabels" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        checksum/config: {{ include "draftgate.config" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "draftgate.podSettings" . | nindent 6 }}
      {{- range $key := list "runtimeClassName" "priorityClassName" "affinity" "topologySpreadConstraints" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      terminationGracePeriodSeconds: {{ $grace }}
      {{- $context := .Values.podSecurityContext | default dict | deepCopy }}
      {{- if and (eq .Values.accelerator "amd") .Values.deviceGroups }}
      {{- $_ := concat .Values.deviceGroups ($context.supplementalGroups | default list) | uniq | set $context "supplementalGroups" }}
      {{- end }}
      securityContext:
        {{- toYaml $context | nindent 8 }}
      containers:
        - name: draftgate
          image: {{ include "draftgate.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [--config, /etc/draftgate/config.yaml, --host, {{ $server.host | quote }}, --port, "{{ int $server.port }}"]
          env:
            {{- include "draftgate.secretVariable" (list "HF_TOKEN" .Values.secrets.hubToken) | nindent 12 }}
            {{- include "draftgate.secretVariable" (list "DRAFTGATE_API_KEY" .Values.secrets.apiKey) | nindent 12 }}
            {{- include "draftgate.secretVariable" (list "DRAFTGATE_ADMIN_KEY" .Values.secrets.adminKey) | nindent 12 }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with .Values.envFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: http, containerPort: {{ int $server.port }}}
          startupProbe:
            httpGet: {path: /health, port: http, scheme: {{ upper $server.scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ divf $startup 5 | ceil | int }}
          readinessProbe:
            httpGet: {path: /ready, port: http, scheme: {{ upper $server.scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # The gateway restarts its own engines, so only a dead gateway restarts the pod.
          livenessProbe:
            httpGet: {path: /live, port: http, scheme: {{ upper $server.scheme }}}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:
              exec: {command: [sleep, "{{ $preStop }}"]}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- include "draftgate.resources" . | nindent 12 }}
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/draftgate, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: home, mountPath: /home/draftgate}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            {{- with .Values.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "draftgate.fullname" . | quote }}}
        - name: cache
          {{- if or .Values.cache.persistent .Values.cache.existingClaim }}
          persistentVolumeClaim:
            claimName: {{ .Values.cache.existingClaim | default (include "draftgate.fullname" .) | quote }}
          {{- else if .Values.cache.hostPath }}
          hostPath: {path: {{ .Values.cache.hostPath | quote }}, type: Directory}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ .Values.shmSize | quote }}}
        {{- with .Values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
