{{/* Devices that come by Dynamic Resource Allocation. */}}

{{/* Empty unless the claims bring the GPUs, as they do where no GPU resource is named. */}}
{{- define "draftgate.claimsGpus" -}}
{{- $named := or .Values.gpuResource (include "draftgate.gpusNamedIn" (list . .Values.resources) | fromJsonArray) }}
{{- if and .Values.resourceClaims (ne .Values.accelerator "cpu") (not $named) }}true{{ end }}
{{- end }}

{{/* Empty unless every pod would get the same GPUs, for want of a template. */}}
{{- define "draftgate.sharesGpuClaim" -}}
{{- if not (contains `"resourceClaimTemplateName":` (toJson .Values.resourceClaims)) }}{{ include "draftgate.claimsGpus" . }}{{ end }}
{{- end }}

{{- define "draftgate.checkClaims" -}}
{{- $names := list }}
{{- range .Values.resourceClaims }}
{{- if has .name $names }}{{ fail (printf "resourceClaims has '%s' twice. Give each its own name" .name) }}{{ end }}
{{- $names = append $names .name }}
{{- if eq (hasKey . "resourceClaimName") (hasKey . "resourceClaimTemplateName") }}
{{- fail (printf "resourceClaims: '%s' needs one source. Give it either resourceClaimTemplateName or resourceClaimName" .name) }}
{{- end }}
{{- end }}
{{- if and $names (semverCompare "<1.31.0-0" .Capabilities.KubeVersion.Version) }}
{{- fail (printf "Kubernetes %s cannot read resourceClaims in this form. Upgrade it to 1.34, or use a device plugin and gpuResource" .Capabilities.KubeVersion.Version) }}
{{- end }}

{{- $hasJob := include "draftgate.hasJob" . }}
{{- $ofJob := and $hasJob .Values.job.resources | default dict }}
{{- range $place, $resources := dict "resources" (.Values.resources | default dict) "job.resources" $ofJob }}
{{- range $resources.claims }}
{{- if not (has .name $names) }}
{{- fail (printf "%s.claims names '%v', which the pod lacks. Add it to resourceClaims" $place .name) }}
{{- end }}
{{- end }}
{{- end }}
{{- with and (include "draftgate.claimsGpus" .) (include "draftgate.gpusNamedIn" (list . $ofJob) | fromJsonArray) }}
{{- fail (printf "the job would get GPUs twice: by resourceClaims, and as %s. Remove that from job.resources" (first .)) }}
{{- end }}

{{- $pods := mul (include "draftgate.mostReplicas" .) (include "draftgate.nodeCount" .) | add (empty $hasJob | ternary 0 1) }}
{{- if and (include "draftgate.sharesGpuClaim" .) (gt $pods 1) }}
{{- fail (printf "%d pods would load onto the same GPUs, since they share a resourceClaimName. Use resourceClaimTemplateName, which gives each pod its own. If the claim is not for GPUs, set gpuResource" $pods) }}
{{- end }}
{{- end }}
