# The demo on two workers and a spare. Push the image from the Dockerfile, name it below, and:
#   byway credentials create credentials && kubectl create secret generic byway --from-file=credentials
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: byway-head
spec:
  clusterIP: None
  # Workers join before the script's pod is ready.
  publishNotReadyAddresses: true
  selector: {app: byway, role: head}
  ports:
    - {name: byway, port: 29000}
---
# XLA's own collective traffic is not authenticated, so only the cluster's pods may reach the workers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: byway-workers
spec:
  podSelector:
    matchLabels: {app: byway, role: worker}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: byway}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: byway-checkpoints
spec:
  # The workers write checkpoints themselves, so all pods mount it.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Gi}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: byway-head
spec:
  backoffLimit: 3
  podFailurePolicy:
    rules:
      # A pod that was preempted starts again, however often that happens.
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      # So does a script that has saved and left because one of its workers was preempted.
      - action: Ignore
        onExitCodes: {containerName: script, operator: In, values: [143]}
  template:
    metadata:
      labels: {app: byway, role: head}
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      initContainers:
        # A sidecar, which Kubernetes stops only after the script has ended.
        - name: controller
          image: byway
          restartPolicy: Always
          # A worker's new pod may have to wait for a node, and then pull the image.
          args: [controller, --listen=0.0.0.0:29000, --workers=2, --recovery-timeout=600]
          env:
            - {name: BYWAY_CREDENTIALS, value: /secret/credentials}
          startupProbe:
            tcpSocket: {port: 29000}
            periodSeconds: 1
            failureThreshold: 60
          volumeMounts:
            - {name: secret, mountPath: /secret, readOnly: true}
            - {name: checkpoints, mountPath: /checkpoints}
      containers:
        - name: script
          image: byway
          args:
            - run
            - --connect=127.0.0.1:29000
            - --
            - python
            - examples/train_lm.py
            - --checkpoint=/checkpoints/demo
          env:
            - {name: BYWAY_CREDENTIALS, value: /secret/credentials}
          volumeMounts:
            - {name: secret, mountPath: /secret, readOnly: true}
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - name: secret
          secret: {secretName: byway, defaultMode: 0440}
        - name: checkpoints
          persistentVolumeClaim: {claimName: byway-checkpoints}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: byway-worker
spec:
  # The controller's --workers, and one more. Whichever pod finds no free slot waits as a spare.
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: byway, role: worker}
  template:
    metadata:
      labels: {app: byway, role: worker}
    spec:
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: worker
          image: byway
          # kubernetes-gpu.yaml changes the arguments and the limits for GPUs.
          args:
            - worker
            - --join=byway-head:29000
            # Snapshots are then mirrored to another node, and not just to another pod.
            - --failure-domain=$(NODE)
            - --devices=2
          env:
            - {name: BYWAY_CREDENTIALS, value: /secret/credentials}
            - name: NODE
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          resources:
            limits: {cpu: "2", memory: 4Gi}
          volumeMounts:
            - {name: secret, mountPath: /secret, readOnly: true}
            - {name: checkpoints, mountPath: /checkpoints}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: secret
          secret: {secretName: byway, defaultMode: 0440}
        - name: checkpoints
          persistentVolumeClaim: {claimName: byway-checkpoints}
        # NCCL needs more than a container's usual 64 MiB.
        - name: shared-memory
          emptyDir: {medium: Memory}
