apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint:
  advertiseAddress: 10.244.0.1
nodeRegistration:
  criSocket: unix:///run/containerd/containerd.sock
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
certificatesDir: /var/lib/pki
encryptionAlgorithm: ECDSA-P256 # quicker to make than RSA
networking:
  serviceSubnet: 10.96.0.0/24
