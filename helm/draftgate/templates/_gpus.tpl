{{- define "draftgate.gpuResource" -}}
{{ get (dict "amd" "amd.com/gpu" "nvidia" "nvidia.com/gpu") .Values.accelerator }}
{{- end }}

{{/* The GPUs of one engine in one pod, from its options. */}}
{{- define "draftgate.engineGpus" -}}
{{- $gpus := .data_parallel_size_local | default .data_parallel_size | default 1 | int }}
{{- if hasKey . "data_parallel_rank" }}{{ $gpus = 1 }}{{ end }}
{{- $nodes := max 1 (int .nnodes) }}
{{- if gt $nodes 1 }}{{ $gpus = max 1 (int .data_parallel_size) }}{{ end }}
{{- range list .tensor_parallel_size .pipeline_parallel_size .prefill_context_parallel_size }}
{{- $gpus = mul $gpus (max 1 (int .)) }}
{{- end }}
{{- divf $gpus $nodes | ceil | int }}
{{- end }}

{{/* As JSON: the GPUs that a model `names`, and the `most` that it takes with any drafter. */}}
{{- define "draftgate.modelGpus" -}}
{{- $model := include "draftgate.snakeKeys" . | fromJson }}
{{- $most := 1 }}
{{- $choices := list $model.devices }}
{{- range concat (list dict $model.drafter) (values ($model.drafters | default dict)) }}
{{- $drafter := include "draftgate.snakeKeys" . | fromJson }}
{{- $options := include "draftgate.snakeKeys" $model.engine | fromJson }}
{{- $options = mergeOverwrite $options (include "draftgate.snakeKeys" $drafter.engine | fromJson) }}
{{- $most = max $most (include "draftgate.engineGpus" $options) }}
{{- $choices = append $choices $options.device_ids }}
{{- range $variable, $value := mergeOverwrite dict ($model.env | default dict) ($drafter.env | default dict) }}
{{- if hasSuffix "_VISIBLE_DEVICES" $variable }}{{ $choices = append $choices $value }}{{ end }}
{{- end }}
{{- end }}
{{- $names := list }}
{{- range regexSplit "[][,\" ]+" (toJson $choices) -1 }}
{{- if regexMatch "^[0-9]+$" . }}{{ $names = append $names (int .) }}{{ end }}
{{- end }}
{{- dict "names" (uniq $names) "most" $most | toJson }}
{{- end }}

{{/* Takes models. As the gateway assigns them, one that names no GPUs takes the lowest that none names. */}}
{{- define "draftgate.gpusNeeded" -}}
{{- $named := list }}
{{- $unnamed := 0 }}
{{- $least := 0 }}
{{- range . }}
{{- $gpus := include "draftgate.modelGpus" . | fromJson }}
{{- $named = concat $named $gpus.names }}
{{- if not $gpus.names }}{{ $unnamed = add $unnamed $gpus.most }}{{ end }}
{{- $least = max $least $gpus.most }}
{{- range $gpus.names }}{{ $least = max $least (add1 .) }}{{ end }}
{{- end }}
{{- max $least (add (len (uniq $named)) $unnamed) }}
{{- end }}

{{/* Takes the root, `resources`, `gpus` and the models. Adds the GPUs to the limits. */}}
{{- define "draftgate.resources" -}}
{{- $resources := index . 1 | default dict | deepCopy }}
{{- with $resource := include "draftgate.gpuResource" (first .) }}
{{- $needed := include "draftgate.gpusNeeded" (last $) | int }}
{{- $asked := dig "limits" $resource (dig "requests" $resource (index $ 2) $resources) $resources }}
{{- $gpus := eq (toString $asked) "auto" | ternary $needed (int $asked) }}
{{- if lt $gpus $needed }}
{{- fail (printf "a pod asks for %d %s, but the models need %d: each takes its own tensor × pipeline × data parallel size, unless `devices` shares GPUs. Set gpus to %d or auto, or lower those sizes" $gpus $resource $needed $needed) }}
{{- end }}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict $resource $gpus)) }}
{{- end }}
{{- toYaml $resources }}
{{- end }}
