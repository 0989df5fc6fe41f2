{{- $name := include "gradwire.name" . -}}
{{- $values := .Values.coordinator -}}
{{- /* It has no disruption budget: one that protected its only pod would block every node's drain. */ -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "gradwire.metadata" (list . (printf "%s-coordinator" $name)) | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ $name }}
  {{- /* In order, a pod that never gets ready would keep its own correction out. */}}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "gradwire.selector" (list . "coordinator") | nindent 6 }}
  template:
    {{- $args := list "--state=/var/lib/gradwire/coordinator" (printf "--lease=%s" $values.lease) }}
    {{- $mounts := list (dict "name" "state" "mountPath" "/var/lib/gradwire") }}
    {{- include "gradwire.pod" (dict "root" . "role" "coordinator" "values" $values "args" $args "mounts" $mounts) | nindent 4 }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $values.storage.className }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests: {storage: {{ $values.storage.size }}}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "gradwire.metadata" (list . $name) | nindent 2 }}
  {{- with $values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $values.service.type }}
  {{- if ne $values.service.type "ClusterIP" }}
  {{- /* So that the NetworkPolicy sees a client's own address. */}}
  externalTrafficPolicy: Local
  {{- end }}
  {{- /* A restarted coordinator waits one lease for its workers, which a probe must not use up. */}}
  publishNotReadyAddresses: true
  selector:
    {{- include "gradwire.selector" (list . "coordinator") | nindent 4 }}
  ports:
    - {name: grpc, port: 7070, targetPort: grpc, appProtocol: tcp}
