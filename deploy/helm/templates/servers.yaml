{{- $host := "kubernetes.io/hostname" -}}
{{- $servers := dict "matchLabels" (include "gradwire.selector" (list . "server") | fromYaml) -}}
{{- $workers := dict "matchLabels" (include "gradwire.selector" (list . "worker") | fromYaml) -}}
{{- $withWorker := dict "topologyKey" $host "labelSelector" $workers -}}
{{- $spread := dict "topologyKey" $host "labelSelector" $servers "maxSkew" 1 "whenUnsatisfiable" "ScheduleAnyway" -}}
{{- $spec := dict "topologySpreadConstraints" (list $spread) -}}
{{- $pod := dict "root" . "role" "server" "values" .Values.servers "spec" $spec -}}

{{- if eq .Values.servers.placement "beside-workers" -}}
{{- $rule := dict "requiredDuringSchedulingIgnoredDuringExecution" (list $withWorker) -}}
{{- $_ := set $spec "affinity" (dict "podAffinity" $rule) -}}
{{- $gpus := include "gradwire.gpuTolerations" . | fromYamlArray -}}
{{- $_ := set $pod "tolerations" (concat (.Values.workers.tolerations | default list) $gpus) -}}
{{- else -}}
{{- $rule := dict "preferredDuringSchedulingIgnoredDuringExecution" (list (dict "weight" 50 "podAffinityTerm" $withWorker)) -}}
{{- $_ := set $spec "affinity" (dict "podAntiAffinity" $rule) -}}
{{- end -}}

{{ include "gradwire.pool" $pod }}
