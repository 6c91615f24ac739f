{{/* Ports on the nodes' own addresses. */}}

{{- define "draftgate.checkNodePorts" -}}
{{- $port := int (include "draftgate.server" . | fromJson).port }}
{{- if and .Values.service.nodePort (eq .Values.service.type "ClusterIP") }}
{{- fail "service.nodePort is set, but a ClusterIP Service has no port on the nodes. Set service.type to NodePort or LoadBalancer" }}
{{- end }}
{{- if .Values.hostNetwork }}
{{- if lt $port 1024 }}
{{- fail (printf "with hostNetwork, server.port %d takes a privilege that the pod lacks. Use 1024 or above. service.port may be lower" $port) }}
{{- end }}
{{- if eq $port (int .Values.service.nodePort) }}
{{- fail (printf "with hostNetwork, the server and service.nodePort would both take port %d of a node. Change one" $port) }}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
{{- fail "networkPolicy would protect nothing, since policies do not apply to pods with hostNetwork. Turn one of them off" }}
{{- end }}
{{- if include "draftgate.guardsNodes" . }}
{{- fail "with hostNetwork, no policy can close vLLM's ports between the nodes, and whoever reaches them can run code in the pods. Close them with the nodes' firewall, then set networkPolicy.betweenNodes to false" }}
{{- end }}
{{- end }}
{{- end }}

{{/* A leader's. Declared, they keep the scheduler from putting two that clash on one node. */}}
{{- define "draftgate.meetingPorts" -}}
{{- $model := include "draftgate.snakeKeys" (values .Values.models | first) | fromJson }}
{{- $port := include "draftgate.masterPort" (include "draftgate.snakeKeys" $model.engine | fromJson) | int -}}
- {containerPort: {{ $port }}}
- {containerPort: {{ add1 $port }}}
{{- end }}
