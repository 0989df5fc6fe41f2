{{/* The Service's name, with which all others begin. It leaves room for a StatefulSet's suffixes. */}}
{{- define "gradwire.name" -}}
{{- $name := ternary .Release.Name (printf "%s-gradwire" .Release.Name) (contains "gradwire" .Release.Name) -}}
{{- if gt (len $name) 40 }}{{ fail (printf "the name %s is longer than 40 characters: shorten the release's" $name) }}{{ end -}}
{{- $name -}}
{{- end }}

{{- define "gradwire.nodeSecret" -}}
{{ .Values.tls.nodeSecret | default (printf "%s-node" (include "gradwire.name" .)) }}
{{- end }}

{{- define "gradwire.release" -}}
app.kubernetes.io/name: gradwire
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes a list of the root and a role. */}}
{{- define "gradwire.selector" -}}
{{ include "gradwire.release" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes a list of the root and a name. */}}
{{- define "gradwire.metadata" -}}
name: {{ last . }}
labels:
  {{- include "gradwire.release" (first .) | nindent 2 }}
{{- end }}
