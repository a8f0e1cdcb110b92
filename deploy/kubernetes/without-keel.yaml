# Pods that start after this is applied run on NCCL's own transports.
apiVersion: v1
kind: ConfigMap
metadata:
  name: nccl-network
data:
  NCCL_NET_PLUGIN: none
