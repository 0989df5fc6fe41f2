{{/*
The pod of a role. It takes a dict:
  root, role, values    the chart's context, the command, and its section of the values
  args, env, mounts, volumes, tolerations
                        what the role adds
  gpu                   whether it takes one
  spec                  more fields of the pod's spec, which the values override
*/}}
{{- define "gradwire.pod" -}}
{{- $all := .root.Values -}}
{{- $tls := ne $all.tls.mode "none" -}}
{{- $resources := deepCopy (.values.resources | default dict) -}}
{{- $mounts := .mounts | default list -}}
{{- $volumes := .volumes | default list -}}
{{- $spec := .spec | default dict -}}
{{- if .gpu -}}
{{- $_ := merge $resources (dict "limits" (dict "nvidia.com/gpu" 1)) -}}
{{- end -}}
{{- if $tls -}}
{{- $mounts = append $mounts (dict "name" "tls" "mountPath" "/etc/gradwire/tls" "readOnly" true) -}}
{{- $secret := dict "secretName" (include "gradwire.nodeSecret" .root) "defaultMode" 0440 -}}
{{- $volumes = append $volumes (dict "name" "tls" "secret" $secret) -}}
{{- end -}}
{{- range $key, $value := pick .values "nodeSelector" "affinity" "priorityClassName" "runtimeClassName" -}}
{{- if $value }}{{ $_ := set $spec $key $value }}{{ end -}}
{{- end -}}
{{- with concat (.values.tolerations | default list) (.tolerations | default list) -}}
{{- $_ := set $spec "tolerations" . -}}
{{- end -}}
{{- with $volumes }}{{ $_ := set $spec "volumes" . }}{{ end -}}
{{- with $all.image.pullSecrets }}{{ $_ := set $spec "imagePullSecrets" . }}{{ end -}}
metadata:
  labels:
    {{- include "gradwire.selector" (list .root .role) | nindent 4 }}
  {{- with .values.podAnnotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  automountServiceAccountToken: false
  enableServiceLinks: false
  terminationGracePeriodSeconds: {{ .values.gracePeriodSeconds | default 30 }}
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    fsGroup: 65532
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: {{ .role }}
      image: {{ printf "%s:%s%s" $all.image.repository ($all.image.tag | default .root.Chart.AppVersion) (ternary "-cuda" "" (not (not .gpu))) | quote }}
      imagePullPolicy: {{ $all.image.pullPolicy }}
      args:
        - {{ .role }}
        - --listen=0.0.0.0:7070
        - --metrics=[$(POD_IP)]:9400
        - --log-format={{ $all.logFormat }}
        - {{ ternary "--tls=/etc/gradwire/tls" "--insecure" $tls }}
        {{- if ne .role "coordinator" }}
        - --coordinator={{ include "gradwire.name" .root }}:7070
        - --connect-timeout=1h
        - --name=$(POD_NAME)
        - --grace={{ sub .values.gracePeriodSeconds 5 }}s
        {{- end }}
        {{- with concat (.args | default list) (.values.extraArgs | default list) }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      env:
        - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: GRADWIRE_HOST, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
        {{- with .env }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      ports:
        - {name: grpc, containerPort: 7070}
        - {name: metrics, containerPort: 9400}
      {{- /* Over HTTP, since the kubelet has no certificate for gRPC's health service. */}}
      readinessProbe:
        httpGet: {path: /readyz, port: metrics}
        periodSeconds: 2
        timeoutSeconds: 2
      livenessProbe:
        httpGet: {path: /healthz, port: metrics}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      terminationMessagePolicy: FallbackToLogsOnError
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      resources:
        {{- toYaml $resources | nindent 8 }}
      {{- with $mounts }}
      volumeMounts:
        {{- toYaml . | nindent 8 }}
      {{- end }}
  {{- with $spec }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* The Deployment and the disruption budget of servers or workers. It takes what a pod does. */}}
{{- define "gradwire.pool" -}}
{{- $name := printf "%s-%s" (include "gradwire.name" .root) .role -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gradwire.metadata" (list .root $name) | nindent 2 }}
spec:
  {{- if not (kindIs "invalid" .values.replicas) }}
  replicas: {{ .values.replicas }}
  {{- end }}
  strategy:
    {{- /* One more pod may need a GPU that the cluster does not have. */}}
    rollingUpdate: {maxSurge: {{ ternary 0 1 (not (not .gpu)) }}, maxUnavailable: {{ .values.maxUnavailable }}}
  selector:
    matchLabels:
      {{- include "gradwire.selector" (list .root .role) | nindent 6 }}
  template:
    {{- include "gradwire.pod" . | nindent 4 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "gradwire.metadata" (list .root $name) | nindent 2 }}
spec:
  maxUnavailable: {{ .values.maxUnavailable }}
  {{- /* A drain that has taken the coordinator leaves them unready, and must not hang on that. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "gradwire.selector" (list .root .role) | nindent 6 }}
{{- end }}

{{/* What lets a pod onto nodes with GPUs, if the workers need those. */}}
{{- define "gradwire.gpuTolerations" -}}
{{- if .Values.workers.gpu -}}
[{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
{{- else -}}
[]
{{- end -}}
{{- end }}
