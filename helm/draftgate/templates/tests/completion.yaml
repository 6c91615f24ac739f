apiVersion: v1
kind: Pod
{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation" }}
{{ include "draftgate.metadata" (list . (dict "suffix" "-test" "labels" (dict "app.kubernetes.io/component" "test") "annotations" $hook)) }}
spec:
  restartPolicy: Never
  {{- include "draftgate.podSettings" (list . .Values.resources) | nindent 2 }}
  # Beside a server, where the image has been pulled already.
  affinity:
    podAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 100
          podAffinityTerm:
            topologyKey: kubernetes.io/hostname
            labelSelector:
              matchLabels:
                {{- include "draftgate.selectorLabels" . | nindent 16 }}
  securityContext:
    {{- toYaml .Values.podSecurityContext | nindent 4 }}
  containers:
    - name: completion
      image: {{ include "draftgate.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      command:
        - python3
        - -c
        - |
          {{- .Files.Get "files/completion.py" | nindent 10 }}
      args:
        - {{ (include "draftgate.server" . | fromJson).scheme }}://{{ include "draftgate.fullname" . }}:{{ .Values.service.port }}
        {{- range keys (.Values.models | default dict) | sortAlpha }}
        - {{ quote . }}
        {{- end }}
      env:
        {{- include "draftgate.secretVariable" (list "DRAFTGATE_API_KEY" .Values.secrets.apiKey) | nindent 8 }}
      resources:
        requests: {cpu: 50m, memory: 64Mi}
        limits: {memory: 256Mi}
      securityContext:
        {{- toYaml .Values.securityContext | nindent 8 }}
