{{/* The server's keys. Those that can be revoked are files, which Kubernetes keeps up to date. */}}

{{/* As JSON: the entries of `secrets` that are mounted, by their variable. */}}
{{- define "draftgate.keyFiles" -}}
{{- $files := dict }}
{{- range $variable, $secret := dict "DRAFTGATE_API_KEY" .Values.secrets.apiKey "DRAFTGATE_ADMIN_KEY" .Values.secrets.adminKey }}
{{- if $secret.name }}{{ $_ := set $files $variable $secret }}{{ end }}
{{- end }}
{{- toJson $files }}
{{- end }}

{{- define "draftgate.keyVariables" -}}
{{- range $variable, $_ := include "draftgate.keyFiles" . | fromJson }}
- {name: {{ $variable }}_FILE, value: /etc/draftgate-keys/{{ $variable }}}
{{- end }}
{{- if include "draftgate.hasPeers" . }}
{{- $own := dict "name" (include "draftgate.peerSecret" .) "key" "peer-key" }}
{{ include "draftgate.secretVariable" (list "DRAFTGATE_PEER_KEY" (empty $own.name | ternary .Values.secrets.peerKey $own)) }}
{{- end }}
{{- end }}

{{- define "draftgate.keyVolume" -}}
{{- with include "draftgate.keyFiles" . | fromJson -}}
- name: draftgate-keys
  projected:
    sources:
      {{- range $variable, $secret := . }}
      - secret: {name: {{ quote $secret.name }}, items: [{key: {{ quote $secret.key }}, path: {{ $variable }}}]}
      {{- end }}
{{- end }}
{{- end }}

{{/* Empty unless its pods share a secret. */}}
{{- define "draftgate.hasPeers" -}}
{{ include "draftgate.spansNodes" . }}{{ include "draftgate.failoverUrl" . }}
{{- end }}

{{/* The name of the Secret that the chart makes. Empty if it needs none. */}}
{{- define "draftgate.peerSecret" -}}
{{- if and (include "draftgate.hasPeers" .) (not (.Values.secrets.peerKey | default dict).name) }}
{{- include "draftgate.fullname" . }}-peer
{{- end }}
{{- end }}

{{- define "draftgate.checkKeys" -}}
{{- $hasKey := .Values.secrets.apiKey.name }}
{{- range .Values.env }}
{{- if has .name (list "DRAFTGATE_API_KEY" "DRAFTGATE_API_KEY_FILE" "VLLM_API_KEY") }}{{ $hasKey = or $hasKey .value .valueFrom }}{{ end }}
{{- end }}
{{- $exposure := .Values.ingress.enabled | ternary "an Ingress" (print "a " .Values.service.type) }}
{{- if .Values.hostNetwork }}{{ $exposure = "hostNetwork" }}{{ end }}
{{- if and (ne $exposure "a ClusterIP") (not $hasKey) (not .Values.allowAnonymous) }}
{{- fail (printf "%s would let anyone use this server, which has no API key. Name a Secret in secrets.apiKey. If the key comes by envFrom, or a proxy checks one, set allowAnonymous" $exposure) }}
{{- end }}
{{- end }}

{{- define "draftgate.checkTenants" -}}
{{- $names := list }}
{{- range $name, $rules := .Values.tenants }}
{{- if has (lower $name) $names }}{{ fail (printf "tenants.%s is there twice, since case does not count. Keep one" $name) }}{{ end }}
{{- $names = append $names (lower $name) }}
{{- $models := ($rules | default dict).models | default list }}
{{- range kindIs "slice" $models | ternary $models (list $models) }}
{{- if not (hasKey $.Values.models (toString .)) }}
{{- fail (printf "tenants.%s.models: no model is named '%v'. Choose among %s" $name . (keys $.Values.models | sortAlpha | join ", ")) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
