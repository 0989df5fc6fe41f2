# Elastic PyTorch workers, beside a release that is named gradwire. Pods may be evicted or added at
# any time. The image is the Dockerfile's `pytorch` target; put your own program in its place.
apiVersion: batch/v1
kind: Job
metadata:
  name: elastic-example
spec:
  # Without `completions`, the Job is done when its workers are. Patch this to add or remove some,
  # and do not `gradwire drain` one: it exits with 0, and then the Job starts no more.
  parallelism: 2
  backoffLimit: 6
  podFailurePolicy:
    rules: # neither a lost node nor a handover after SIGTERM is a failure of the program
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget}]}
      - {action: Ignore, onExitCodes: {operator: In, values: [143]}}
  template:
    metadata:
      labels: {gradwire-client: gradwire} # for the NetworkPolicy
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120 # to finish a step and hand over
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: gradwire:0.1.0-pytorch
          args: [python, -u, /opt/examples/elastic.py]
          env:
            - {name: GRADWIRE_COORDINATOR, value: "gradwire:7070"}
            - {name: GRADWIRE_TLS, value: /etc/gradwire/tls}
            - {name: GRADWIRE_HOST, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /etc/gradwire/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: gradwire-node, defaultMode: 0440}
