{{/* Options under `engine`, judged by files/options.json, which `make facts` generates. */}}

{{/* Takes `facts`, `version`, `countsGpus`, `place` and `engine`. */}}
{{- define "draftgate.checkOptions" -}}
{{- $versions := keys .facts.versions | sortAlpha }}
{{- $named := regexFind "[0-9]+\\.[0-9]+" .version }}
{{- if has $named $versions }}{{ $versions = list $named }}{{ end }}
{{- $unknown := and .version (not (has $named $versions)) }}
{{- range $key, $value := include "draftgate.snakeKeys" .engine | fromJson }}
{{- if not (kindIs "invalid" $value) }}
{{- $written := splitList "." $key | first }}
{{- $faults := list }}
{{- range $version := $versions }}
{{- $options := get $.facts.versions $version }}
{{- $names := include "draftgate.meanings" (list $options $written) | fromJsonArray }}
{{- $name := eq (len $names) 1 | ternary (first $names) $written }}
{{- if and (hasKey $.facts.refused $name) (not (has (toString $value) (list "false" (toString (get $.facts.harmless $name))))) }}
{{- fail (printf "%s.%s is not an engine's to set: %s" $.place $written (eq $name "api_key" | ternary "name a Secret in secrets.apiKey" (get $.facts.refused $name))) }}
{{- end }}
{{- $sizesPod := or (eq $name "nnodes") (and $.countsGpus (regexMatch "^(tensor|pipeline|prefill_context|data)_parallel_size$" $name)) }}
{{- if and $sizesPod (ne $key $name) (gt (int $value) 1) }}
{{- fail (printf "%s.%s: the pods are sized by it, so write it out as %s" $.place $key $name) }}
{{- end }}
{{- if gt (len $names) 1 }}
{{- $faults = append $faults (printf "it could be %s. Write it out" (join ", " $names)) }}
{{- else if not $names }}
{{- $faults = append $faults (printf "vLLM %s has no such option%s" (join " or " $versions) (include "draftgate.nearest" (list $options $written))) }}
{{- else if and (eq $key $written) (not (hasKey $.facts.refused $name)) }}
{{- $faults = append $faults (include "draftgate.valueFault" (list (get $options $name) $value)) | compact }}
{{- end }}
{{- end }}
{{- if and (eq (len $faults) (len $versions)) (not $unknown) }}
{{- fail (printf "%s.%s: %s. If your image has a newer vLLM, name it in vllmVersion" $.place $written (last $faults)) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes a version's options and a key. As JSON: the options that it is, or abbreviates. */}}
{{- define "draftgate.meanings" -}}
{{- $options := first . }}
{{- $written := last . }}
{{- $names := list }}
{{- range $name, $option := hasKey $options $written | ternary (pick $options $written) $options }}
{{- if hasPrefix $written $name }}{{ $names = append $names ($option.means | default $name) }}{{ end }}
{{- end }}
{{- uniq $names | toJson }}
{{- end }}

{{/* Takes the same. Suggests the option that begins most like the key. */}}
{{- define "draftgate.nearest" -}}
{{- $names := list }}
{{- range $length := untilStep (len (last .)) 4 -1 }}
{{- if not $names }}
{{- $names = include "draftgate.meanings" (list (first $) (trunc $length (last $))) | fromJsonArray }}
{{- end }}
{{- end }}
{{- if and $names (le (len $names) 3) }} (did you mean {{ join " or " $names }}?){{ end }}
{{- end }}

{{/* Takes an option and its value, which may be secret. As lenient as `draftgate check`. */}}
{{- define "draftgate.valueFault" -}}
{{- $option := first . }}
{{- $value := last . }}
{{- $takes := $option.takes | default "" }}
{{- $choices := join "," $option.choices | lower | replace "-" "_" | splitList "," }}
{{- $fault := "" }}
{{- range kindIs "slice" $value | ternary $value (list $value) }}
{{- $word := kindIs "string" . | ternary . (toJson .) | trim | lower }}
{{- if eq $takes "switch" }}
{{- if not (has $word (list "true" "false")) }}{{ $fault = "it is a switch: give true or false" }}{{ end }}
{{- else if and (kindIs "bool" $value) $value }}
{{- if not $option.bare }}{{ $fault = "it needs a value" }}{{ end }}
{{- else if and (eq $takes "int") (not (regexMatch "^[-+]?[0-9_]+$" $word)) }}
{{- $fault = "it takes a whole number" }}
{{- else if and (eq $takes "float") (not (regexMatch "^[-+]?([0-9_.]+(e[-+]?[0-9]+)?|inf|infinity)$" $word)) }}
{{- $fault = "it takes a number" }}
{{- else if and $option.choices $word }}
{{- range $word | replace "-" "_" | splitList "," }}
{{- if not (has . $choices) }}{{ $fault = print "it takes one of " (join ", " $option.choices) }}{{ end }}
{{- end }}
{{- end }}
{{- end }}
{{- $fault }}
{{- end }}
