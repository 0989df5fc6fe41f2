apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication:
  x509: {clientCAFile: /var/lib/pki/ca.crt}
authorization: {mode: AlwaysAllow}
clusterDNS: [10.244.0.1]
clusterDomain: cluster.local
resolvConf: ""
volumePluginDir: /var/lib/flex

# It takes the machine as it is.
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false

# However full the disk is: there is no registry to get an image from again.
imageGCHighThresholdPercent: 100
evictionHard:
  memory.available: 100Mi
