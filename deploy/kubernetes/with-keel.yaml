# Pods that start after this is applied run on Keel, or fail if it cannot be loaded.
apiVersion: v1
kind: ConfigMap
metadata:
  name: nccl-network
data:
  NCCL_NET_PLUGIN: /keel/lib/libnccl-net-keel.so
  NCCL_NET: Keel
