{{/* A whole GPU of the accelerator. Empty on a CPU. */}}
{{- define "draftgate.wholeGpu" -}}
{{ get (dict "amd" "amd.com/gpu" "nvidia" "nvidia.com/gpu") .Values.accelerator }}
{{- end }}

{{/* Takes the root and a pod's `resources`. As JSON: the GPUs, or parts of GPUs, that they ask for. */}}
{{- define "draftgate.gpusNamedIn" -}}
{{- $resources := last . | default dict }}
{{- $names := list }}
{{- range $name, $count := merge dict ($resources.limits | default dict) ($resources.requests | default dict) }}
{{- /* The vendors have other resources too, such as amd.com/nic. */}}
{{- $isGpu := regexMatch `^(amd\.com/(gpu|[a-z]px_nps[0-9]+)|nvidia\.com/(gpu|gpu\.shared|mig-.+))$` $name }}
{{- if and (or $isGpu (eq $name (toString (first $).Values.gpuResource))) (int $count) }}{{ $names = append $names $name }}{{ end }}
{{- end }}
{{- toJson $names }}
{{- end }}

{{/* Takes the same. The one that the pod asks for. Empty on a CPU, and where claims bring the GPUs. */}}
{{- define "draftgate.gpuResource" -}}
{{- $root := first . }}
{{- if and (ne $root.Values.accelerator "cpu") (not (include "draftgate.claimsGpus" $root)) }}
{{- $own := include "draftgate.gpusNamedIn" . | fromJsonArray }}
{{- $servers := include "draftgate.gpusNamedIn" (list $root $root.Values.resources) | fromJsonArray }}
{{- $names := concat (list $root.Values.gpuResource) $own | compact | uniq }}
{{- if gt (len $names) 1 }}
{{- fail (printf "a pod would ask for %s, but it takes one kind of GPU. Name the same one in gpuResource, resources and job.resources" (join " and " $names)) }}
{{- end }}
{{- $name := coalesce (first $names) (first $servers) (include "draftgate.wholeGpu" $root) }}
{{- $vendor := regexFind `^(amd|nvidia)\.com/` $name | trimSuffix ".com/" }}
{{- if and $vendor (ne $vendor $root.Values.accelerator) }}
{{- fail (printf "a pod would ask for %s, but accelerator is %s. Set it to %s, with an image to match" $name $root.Values.accelerator $vendor) }}
{{- end }}
{{- $name }}
{{- end }}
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

{{/* Takes the root, `resources`, `gpus` and the models. Adds the GPUs and the claims. */}}
{{- define "draftgate.resources" -}}
{{- $root := first . }}
{{- $resources := index . 1 | default dict | deepCopy }}
{{- $needed := include "draftgate.gpusNeeded" (last .) | int }}
{{- $why := "each takes its own tensor × pipeline × data parallel size, unless `devices` shares GPUs" }}
{{- with $resource := include "draftgate.gpuResource" (list $root $resources) }}
{{- $asked := dig "limits" $resource (dig "requests" $resource (index $ 2) $resources) $resources }}
{{- $gpus := eq (toString $asked) "auto" | ternary $needed (int $asked) }}
{{- if lt $gpus $needed }}
{{- fail (printf "a pod asks for %d %s, but the models need %d: %s. Set gpus to %d or auto, or lower those sizes" $gpus $resource $needed $why $needed) }}
{{- end }}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict $resource $gpus)) }}
{{- end }}
{{- with $claimed := and (include "draftgate.claimsGpus" $root) (index . 2 | int) }}
{{- if lt $claimed $needed }}
{{- fail (printf "gpus says that a pod's claims bring %d, but the models need %d: %s. Claim %d and say so in gpus, or lower those sizes" $claimed $needed $why $needed) }}
{{- end }}
{{- end }}
{{- if and $root.Values.resourceClaims (not $resources.claims) }}
{{- $claims := list }}
{{- range $root.Values.resourceClaims }}{{ $claims = append $claims (pick . "name") }}{{ end }}
{{- $_ := set $resources "claims" $claims }}
{{- end }}
{{- toYaml $resources }}
{{- end }}
