# A training job on two nodes, whose own image knows nothing of Keel. Apply with-keel.yaml first.
# Replace the images, and request your cluster's RDMA devices beside the GPUs.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9410"
    spec:
      subdomain: train
      restartPolicy: Never
      volumes:
        - name: keel
          emptyDir: {}
        - name: shm
          emptyDir:
            medium: Memory
      initContainers:
        - name: copy-keel
          image: keel:1
          command: [cp, -R, /opt/keel/bin, /opt/keel/lib, /keel]
          volumeMounts:
            - name: keel
              mountPath: /keel
        # Optional: a sidecar, from Kubernetes 1.29, that serves the metrics. It must run as the job's user or as root.
        - name: keel-metrics
          image: keel:1
          restartPolicy: Always
          command: [/opt/keel/bin/keel, stat, --listen, ":9410"]
          ports:
            - name: keel-metrics
              containerPort: 9410
      containers:
        - name: train
          image: trainer:1
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=8
            - --node-rank=$(NODE_RANK)
            - --master-addr=train-0.train
            - train.py
          envFrom:
            - configMapRef:
                name: nccl-network
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            limits:
              nvidia.com/gpu: 8
          securityContext:
            capabilities:
              add: [IPC_LOCK] # RDMA locks the memory that it registers
          volumeMounts:
            - name: keel
              mountPath: /keel
              readOnly: true
            - name: shm
              mountPath: /dev/shm
