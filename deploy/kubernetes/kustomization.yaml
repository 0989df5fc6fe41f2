# The chart with its defaults, for those without Helm. It needs the nodes' certificates first:
#
#   gradwire certs pki
#   kubectl create secret generic gradwire-node --from-file=pki/node
#   kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [gradwire.yaml]
images:
  - {name: gradwire, newName: gradwire} # where you have pushed it
replicas:
  - {name: gradwire-server, count: 2}
  - {name: gradwire-worker, count: 2}
