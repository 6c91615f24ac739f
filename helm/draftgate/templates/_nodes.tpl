{{/* A model that spans nodes. */}}

{{- define "draftgate.nodeCount" -}}
{{- $count := 1 }}
{{- range .Values.models }}
{{- $model := include "draftgate.snakeKeys" . | fromJson }}
{{- $count = max $count (int (include "draftgate.snakeKeys" $model.engine | fromJson).nnodes) }}
{{- end }}
{{- $count }}
{{- end }}

{{/* Empty on one node. */}}
{{- define "draftgate.spansNodes" -}}
{{ if gt (include "draftgate.nodeCount" . | int) 1 }}true{{ end }}
{{- end }}

{{/* Empty unless vLLM's ports between the nodes get a policy. */}}
{{- define "draftgate.guardsNodes" -}}
{{- $policy := .Values.networkPolicy }}
{{- if or $policy.enabled (ne (toString $policy.betweenNodes) "false") }}{{ include "draftgate.spansNodes" . }}{{ end }}
{{- end }}

{{/* Not the Service's name, as its controller makes a Service too. Pods' names grow from it. */}}
{{- define "draftgate.groupsName" -}}
{{ include "draftgate.shortened" (list (include "draftgate.fullname" .) 38) }}-nodes
{{- end }}

{{/* Takes a model's engine options. */}}
{{- define "draftgate.masterPort" -}}
{{ .master_port | default 29501 | int }}
{{- end }}

{{- define "draftgate.mostReplicas" -}}
{{ .Values.autoscaling.enabled | ternary .Values.autoscaling.maxReplicas .Values.replicaCount | int }}
{{- end }}

{{/* Takes the root, and components to select beside the servers and their followers. */}}
{{- define "draftgate.podSelector" -}}
{{- $root := first . }}
{{- $others := rest . | compact }}
{{- if include "draftgate.spansNodes" $root }}{{ $others = append $others "follower" }}{{ end -}}
matchLabels:
  {{- include (empty $others | ternary "draftgate.selectorLabels" "draftgate.releaseLabels") $root | nindent 2 }}
{{- with $others }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: {{ prepend . "server" | toJson }}}
{{- end }}
{{- end }}

{{/* Takes the root, a model's name, the generated facts on nodes, and the model's settings. */}}
{{- define "draftgate.checkNodes" -}}
{{- $root := first . }}
{{- $place := printf "models.%s" (index . 1) }}
{{- $facts := index . 2 }}
{{- $model := last . }}
{{- $own := include "draftgate.snakeKeys" $model.engine | fromJson }}
{{- $count := kindIs "invalid" $own.nnodes | ternary 1 (int $own.nnodes) }}
{{- if lt $count 1 }}{{ fail (printf "%s.engine.nnodes must be 1 or more" $place) }}{{ end }}
{{- $port := include "draftgate.masterPort" $own | int }}
{{- $api := int (include "draftgate.server" $root | fromJson).port }}
{{- if and (gt $count 1) (or (lt $port 1024) (gt $port 65534) (eq $api $port) (eq $api (add1 $port))) }}
{{- fail (printf "%s.engine.master_port and the port after it must be free. Give 1024 to 65534, apart from the server's %d" $place $api) }}
{{- end }}
{{- if and (gt $count 1) (gt (len $root.Values.models) 1) }}
{{- fail (printf "%s spans nodes, so it must be alone in its release. Install the other models as another" $place) }}
{{- end }}
{{- range concat (list dict $model.drafter) (values ($model.drafters | default dict)) }}
{{- $drafter := include "draftgate.snakeKeys" . | fromJson }}
{{- $options := mergeOverwrite (deepCopy $own) (include "draftgate.snakeKeys" $drafter.engine | fromJson) }}
{{- if or (ne (max 1 (int $options.nnodes)) $count) (and (gt $count 1) (ne (int ($options.master_port | default $port)) $port)) }}
{{- fail (printf "%s has a drafter that sets nnodes or master_port. Set it in the model's own `engine`" $place) }}
{{- end }}
{{- if or (int $options.node_rank) (eq (toString $options.headless | lower) "true") (and (gt $count 1) $options.master_addr) }}
{{- fail (printf "%s: the chart gives each pod its node_rank, headless and master_addr. Remove them" $place) }}
{{- end }}
{{- if gt $count 1 }}
{{- range $key := $facts.backends }}
{{- if ne (get $options $key | default "mp" | toString) "mp" }}
{{- fail (printf "%s: nnodes runs on vLLM's own executor. Remove %s" $place $key) }}
{{- end }}
{{- end }}
{{- range $key := $facts.otherFronts }}
{{- if not (has (get $options $key | toString | lower) (list "" "false" "<nil>")) }}
{{- fail (printf "%s: with nnodes, the leader takes every request. Remove %s" $place $key) }}
{{- end }}
{{- end }}
{{- $ranks := include "draftgate.engineGpus" (omit $options "nnodes" "data_parallel_size_local") | int }}
{{- if mod $ranks $count }}
{{- fail (printf "%s: %d nodes cannot share %d GPUs evenly (tensor × pipeline × data parallel size). Set those sizes for all the nodes together" $place $count $ranks) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
