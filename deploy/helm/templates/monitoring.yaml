{{- $name := include "gradwire.name" . -}}
{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "gradwire.metadata" (list . $name) | nindent 2 }}
    {{- with .Values.podMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "gradwire.release" . | nindent 6 }}
  podMetricsEndpoints:
    - {port: metrics, interval: {{ .Values.podMonitor.interval }}}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gradwire.metadata" (list . (printf "%s-dashboard" $name)) | nindent 2 }}
    {{- with .Values.dashboard.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
data:
  gradwire.json: |
    {{- .Files.Get "dashboard.json" | trim | nindent 4 }}
{{- end }}
