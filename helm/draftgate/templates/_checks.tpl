{{/* Mistakes that the schema cannot word. Caught here, they never take a serving pod down. */}}
{{- define "draftgate.checks" -}}
{{- with .Values }}
{{- if not .image.repository }}
{{- fail "image.repository is empty. No image is published: build docker/Dockerfile, push it to your registry and name it here" }}
{{- end }}
{{- if hasPrefix "/" .image.repository }}
{{- fail "image.repository starts with a slash. Put your registry before it" }}
{{- end }}
{{- if regexMatch "[:@][^/]*$" .image.repository }}
{{- fail "image.repository ends in a tag or digest. Move that to image.tag or image.digest" }}
{{- end }}
{{- if not .models }}
{{- fail "models is empty. Name one, as in --set models.qwen.model=Qwen/Qwen3-8B" }}
{{- end }}
{{- range $name, $model := .models }}
{{- include "draftgate.checkDrafter" (list $name (include "draftgate.snakeKeys" $model | fromJson)) }}
{{- end }}

{{- $server := include "draftgate.server" $ | fromJson }}
{{- if or $server.uds (eq (int $server.port) 0) (has $server.host (list "127.0.0.1" "localhost" "::1")) }}
{{- fail "probes and the Service could not reach this server. Remove server.uds, a server.port of 0 and a loopback server.host" }}
{{- end }}
{{- if eq (int $server.ssl_cert_reqs) 2 }}
{{- fail "server.ssl_cert_reqs is 2, but probes have no client certificate. Check clients at the ingress or in a mesh" }}
{{- end }}

{{- if gt (list .cache.persistent .cache.existingClaim .cache.hostPath | compact | len) 1 }}
{{- fail "set only one of cache.persistent, cache.existingClaim and cache.hostPath" }}
{{- end }}
{{- $pods := .autoscaling.enabled | ternary .autoscaling.maxReplicas .replicaCount | int }}
{{- if and .cache.persistent (gt $pods 1) (ne .cache.accessMode "ReadWriteMany") }}
{{- fail (printf "%d pods would share a %s cache, which only one node can mount. Set cache.accessMode to ReadWriteMany, or use cache.hostPath" $pods .cache.accessMode) }}
{{- end }}

{{- if and .prometheusRule.enabled (not .serviceMonitor.enabled) }}
{{- fail "prometheusRule reads the series that the ServiceMonitor collects. Set serviceMonitor.enabled too" }}
{{- end }}
{{- if .autoscaling.enabled }}
{{- if not .autoscaling.prometheusAddress }}
{{- fail "autoscaling.prometheusAddress is empty. KEDA reads the queue from there, as in http://prometheus-operated.monitoring:9090" }}
{{- end }}
{{- if not (or .autoscaling.query .serviceMonitor.enabled) }}
{{- fail "autoscaling has no series to read. Set serviceMonitor.enabled, or autoscaling.query" }}
{{- end }}
{{- if gt (int .autoscaling.minReplicas) (int .autoscaling.maxReplicas) }}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes a model's name and its settings. */}}
{{- define "draftgate.checkDrafter" -}}
{{- $model := last . }}
{{- $declared := keys ($model.drafters | default dict) | sortAlpha }}
{{- if and (kindIs "invalid" $model.drafter) (gt (len $declared) 1) }}
{{- fail (printf "models.%s has several drafters, and Helm does not keep their order. Set its `drafter` to one of: %s" (first .) (join ", " $declared)) }}
{{- end }}
{{- range $drafter := append (values ($model.drafters | default dict)) $model.drafter }}
{{- if kindIs "map" $drafter }}
{{- if not (or $drafter.method $drafter.model $drafter.subfolder) }}
{{- fail (printf "models.%s has a drafter with no `model` and no `method`. Give it one" (first $)) }}
{{- end }}
{{- end }}
{{- end }}
{{- range $option, $_ := include "draftgate.snakeKeys" ($model.engine | default dict) | fromJson }}
{{- if has $option (list "host" "port" "api_key" "served_model_name" "speculative_config") }}
{{- fail (printf "models.%s.engine.%s is not an engine's to set. Use server, secrets.apiKey, aliases or drafter" (first $) $option) }}
{{- end }}
{{- end }}
{{- if kindIs "string" $model.drafter }}
{{- $choices := concat $declared (splitList " " "mtp gemma4_mtp eagle3 dflash dspark ngram suffix draft_model none") | uniq }}
{{- $spellings := concat $choices (list "native_mtp" "eagle_3" "n_gram") | join "\n" | lower | replace "-" "_" | splitList "\n" }}
{{- if not (has ($model.drafter | trim | lower | replace "-" "_") $spellings) }}
{{- fail (printf "models.%s.drafter: no drafter is named '%s'. The choices: %s" (first .) $model.drafter (join ", " $choices)) }}
{{- end }}
{{- end }}
{{- end }}
