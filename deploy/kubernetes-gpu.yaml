# Moves the workers of kubernetes.yaml to GPUs. Build the image with JAX's CUDA plugin, and:
#   kubectl patch statefulset byway-worker --patch-file deploy/kubernetes-gpu.yaml
# Do so before the Job starts, or start the Job again: a cluster keeps the platform that it began with.
spec:
  template:
    spec:
      containers:
        - name: worker
          args: [worker, --join=byway-head:29000, --failure-domain=$(NODE), --platform=cuda]
          resources:
            # Ask for all GPUs of a node. Snapshots, uploads, saves and /dev/shm take the host's
            # memory, so give it several times as much as the script keeps on the GPUs together.
            limits: {nvidia.com/gpu: "2", cpu: "16", memory: 192Gi}
