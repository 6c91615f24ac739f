{{- if .Values.autoscaling.enabled }}
{{- $scaling := .Values.autoscaling -}}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
{{ include "draftgate.metadata" (list . dict) }}
spec:
  scaleTargetRef:
    {{- if include "draftgate.spansNodes" . }}
    apiVersion: leaderworkerset.x-k8s.io/v1
    kind: LeaderWorkerSet
    name: {{ include "draftgate.groupsName" . | quote }}
    {{- else }}
    name: {{ include "draftgate.fullname" . | quote }}
    {{- end }}
  minReplicaCount: {{ $scaling.minReplicas }}
  maxReplicaCount: {{ $scaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      {{- /* KEDA refuses its own keda-hpa-NAME beyond 63 characters. */}}
      {{- if gt (include "draftgate.fullname" . | print "keda-hpa-" | len) 63 }}
      name: {{ include "draftgate.fullname" . | quote }}
      {{- end }}
      # A pod takes minutes to load, and a queue is empty as soon as there are enough.
      behavior:
        scaleUp:
          policies: [{type: Pods, value: 1, periodSeconds: {{ $scaling.scaleUpPeriodSeconds }}}]
        scaleDown:
          stabilizationWindowSeconds: {{ $scaling.scaleDownAfterSeconds }}
          policies: [{type: Pods, value: 1, periodSeconds: 300}]
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ $scaling.prometheusAddress | quote }}
        query: {{ $scaling.query | default (printf "sum(avg_over_time(vllm:num_requests_waiting{%s}[1m]))" (include "draftgate.seriesSelector" .)) | quote }}
        threshold: {{ $scaling.waitingPerReplica | quote }}
        # Lost series must not read as an empty queue.
        ignoreNullValues: "false"
    {{- with $scaling.extraTriggers }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
