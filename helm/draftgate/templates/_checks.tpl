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
{{- $judge := dict "facts" ($.Files.Get "files/options.json" | fromJson) "version" (.vllmVersion | default "" | toString) }}
{{- if and .gpuResource (eq .accelerator "cpu") }}
{{- fail "gpuResource is set, but accelerator is cpu. Remove it, or set accelerator to amd or nvidia" }}
{{- end }}
{{- $gpu := include "draftgate.gpuResource" (list $ .resources) }}
{{- $_ := and $gpu (eq (toString .gpus) "auto") (not (contains $gpu (toJson .resources))) | set $judge "countsGpus" }}
{{- range $name, $written := .models }}
{{- $model := include "draftgate.snakeKeys" $written | fromJson }}
{{- include "draftgate.checkDrafter" (list $name $model) }}
{{- $sections := dict "" $model ".drafter" $model.drafter }}
{{- range $key, $drafter := $model.drafters }}{{ $_ := set $sections (print ".drafters." $key) $drafter }}{{ end }}
{{- range $place, $section := $sections }}
{{- $engine := (include "draftgate.snakeKeys" $section | fromJson).engine }}
{{- include "draftgate.checkOptions" (merge (dict "place" (printf "models.%s%s.engine" $name $place) "engine" $engine) $judge) }}
{{- end }}
{{- include "draftgate.checkNodes" (list $ $name $judge.facts.nodes $model) }}
{{- with include "draftgate.captureFolder" $model }}
{{- include "draftgate.requireVolume" (list $ (printf "models.%s.capture" $name) .) }}
{{- end }}
{{- range include "draftgate.updateFolders" $model | fromJsonArray }}
{{- include "draftgate.requireVolume" (list $ (printf "a drafter's `updates` in models.%s" $name) .) }}
{{- end }}
{{- end }}
{{- if include "draftgate.hasJob" $ }}{{ include "draftgate.checkJob" $ }}{{ end }}

{{- $server := include "draftgate.server" $ | fromJson }}
{{- if or $server.uds (eq (int $server.port) 0) (has $server.host (list "127.0.0.1" "localhost" "::1")) }}
{{- fail "probes and the Service could not reach this server. Remove server.uds, a server.port of 0 and a loopback server.host" }}
{{- end }}
{{- if eq (int $server.ssl_cert_reqs) 2 }}
{{- fail "server.ssl_cert_reqs is 2, but probes have no client certificate. Check clients at the ingress or in a mesh" }}
{{- end }}

{{- include "draftgate.checkClaims" $ }}
{{- include "draftgate.checkNodePorts" $ }}
{{- include "draftgate.checkKeys" $ }}
{{- include "draftgate.checkTenants" $ }}

{{- if gt (list .cache.persistent .cache.existingClaim .cache.hostPath | compact | len) 1 }}
{{- fail "set only one of cache.persistent, cache.existingClaim and cache.hostPath" }}
{{- end }}
{{- $pods := mul (include "draftgate.mostReplicas" $) (include "draftgate.nodeCount" $) }}
{{- if and .cache.persistent (gt $pods 1) (ne .cache.accessMode "ReadWriteMany") }}
{{- fail (printf "%d pods would share a %s cache, which only one node can mount. Set cache.accessMode to ReadWriteMany, or use cache.hostPath" $pods .cache.accessMode) }}
{{- end }}

{{- with .data }}
{{- if and .persistent .existingClaim }}
{{- fail "set only one of data.persistent and data.existingClaim" }}
{{- end }}
{{- if and (include "draftgate.dataClaim" $) (contains `"mountPath":"/data"` (toJson $.Values.volumeMounts)) }}
{{- fail "the data volume and one of volumeMounts are both at /data. Move or remove that one" }}
{{- end }}
{{- $pods = add $pods (empty (include "draftgate.hasJob" $) | ternary 0 1) }}
{{- if and .persistent (gt $pods 1) (ne .accessMode "ReadWriteMany") }}
{{- fail (printf "%d pods would share a %s data volume, which only one node can mount. Set data.accessMode to ReadWriteMany" $pods .accessMode) }}
{{- end }}
{{- end }}

{{- if (.inferencePool | default dict).enabled }}
{{- if not .inferencePool.endpointPicker.name }}
{{- fail "inferencePool.endpointPicker.name is empty. Install an endpoint picker, such as that of github.com/llm-d/llm-d-router, and name its Service here" }}
{{- end }}
{{- if gt (len .models) 1 }}
{{- fail "an InferencePool's picker reads one queue from each pod. Give each model a release of its own" }}
{{- end }}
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
{{- if and (kindIs "string" $model.drafter) (include "draftgate.path" $model.drafter) }}
{{- $choices := concat $declared (splitList " " "mtp gemma4_mtp eagle3 dflash dspark ngram suffix draft_model none") | uniq }}
{{- $spellings := concat $choices (list "native_mtp" "eagle_3" "n_gram") | join "\n" | lower | replace "-" "_" | splitList "\n" }}
{{- if not (has ($model.drafter | trim | lower | replace "-" "_") $spellings) }}
{{- fail (printf "models.%s.drafter: no drafter is named '%s'. The choices: %s" (first .) $model.drafter (join ", " $choices)) }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes the root, a value's name and its path. */}}
{{- define "draftgate.requireVolume" -}}
{{- $root := first . }}
{{- $mounts := list }}
{{- if include "draftgate.dataClaim" $root }}{{ $mounts = append $mounts "/data" }}{{ end }}
{{- with $root.Values.cache }}{{ if or .persistent .existingClaim .hostPath }}{{ $mounts = append $mounts "/cache" }}{{ end }}{{ end }}
{{- range $root.Values.volumeMounts }}{{ $mounts = append $mounts (clean .mountPath) }}{{ end }}
{{- $held := false }}
{{- range $mounts }}{{ $held = or $held (hasPrefix (print . "/") (print (clean (last $)) "/")) }}{{ end }}
{{- if not $held }}
{{- fail (printf "%s is %s, which is on no volume that outlasts a pod. Set data.persistent or data.existingClaim, and use a folder under /data" (index . 1) (last .)) }}
{{- end }}
{{- end }}
