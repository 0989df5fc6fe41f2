image:
  repository: gradwire # where you have pushed what deploy/Dockerfile builds
  tag: "" # the chart's appVersion. Workers with a GPU add "-cuda"
  pullPolicy: IfNotPresent
  pullSecrets: [] # as in [{name: registry}]

logFormat: text # or json

tls:
  # generated     the chart makes a CA and both roles' certificates, and keeps them across upgrades
  # existing      you have made the secret `nodeSecret`, with ca.crt, tls.crt and tls.key
  # cert-manager  issues and renews them, from `issuerRef` or else from a CA of the release's own
  # none          plain text: whoever reaches a pod may do anything
  mode: generated
  nodeSecret: "" # NAME-node, where NAME is that of the Service
  issuerRef: {} # as in {name: my-ca, kind: Issuer}

coordinator:
  # Silence after which a node is lost. Half of it must cover the time in which a new pod of the
  # coordinator becomes reachable through the Service.
  lease: 10s
  storage:
    size: 20Gi # for jobs' uploaded inputs, which may take half, and their checkpoints
    className: "" # the cluster's default
  service:
    type: ClusterIP
    annotations: {}
  resources:
    requests: {cpu: 250m, memory: 256Mi}
  # Keep it off spot nodes: jobs wait while it is away.
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  extraArgs: []

servers:
  replicas: 2 # as many as there are workers' nodes; null leaves it to `kubectl scale`
  # spread          over the nodes, and away from the workers, for links of their own
  # beside-workers  over the workers' nodes, with the workers' tolerations
  placement: spread
  gracePeriodSeconds: 60
  maxUnavailable: 1 # at once, in an upgrade or a node's drain
  resources: # jobs may reserve 3/4 of the limit
    requests: {cpu: 1, memory: 2Gi}
    limits: {memory: 2Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {} # replaces that of `placement`
  priorityClassName: ""
  podAnnotations: {}
  extraArgs: []

workers:
  replicas: 2 # null leaves it to `kubectl scale`
  gpu: false # each takes one nvidia.com/gpu, and tolerates that taint
  gracePeriodSeconds: 120 # for the rest of a step, and the last worker's checkpoint
  maxUnavailable: 1
  cacheSize: 20Gi # of the node's disk, for jobs' models and data
  data: # what jobs with `data.mounted` may read
    volume: {} # as in {persistentVolumeClaim: {claimName: corpora}}
    mountPath: /data
  resources: # a worker has a thread for each CPU that it requests
    requests: {cpu: 1, memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  runtimeClassName: "" # some clusters need "nvidia"
  podAnnotations: {}
  extraArgs: []

# The release's pods may reach each other, and so may those of its namespace that have the label
# `gradwire-client: NAME`. It does not hold back `kubectl port-forward`.
networkPolicy:
  enabled: true
  clients: [] # more that may, as a NetworkPolicy's `from`
  scrapers: # those that may read the metrics
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

podMonitor: # for the Prometheus Operator
  enabled: false
  interval: 15s
  labels: {}

dashboard: # a ConfigMap for Grafana's sidecar
  enabled: false
  labels: {grafana_dashboard: "1"}
