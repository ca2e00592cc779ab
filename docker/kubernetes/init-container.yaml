# Brings a model into the node's cache, and then starts a server on it. The server's image needs no mega and no
# credentials, and reads the cache's own files: nothing is copied. Needs Kubernetes 1.29 or later.
# Fill in the lines marked EDIT. See docs/fleet.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llama
spec:
  replicas: 1
  progressDeadlineSeconds: 7200 # a cold node fetches the whole model first
  selector:
    matchLabels:
      app.kubernetes.io/name: llama
  template:
    metadata:
      labels:
        app.kubernetes.io/name: llama
    spec:
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      automountServiceAccountToken: false
      securityContext:
        supplementalGroups: [65532] # the cache's group, so that the server can read it as any user
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        # The kubelet makes a hostPath for root alone to write, and fsGroup does not apply to it, so this shares it with
        # the group. It also lends mega's image, which has no shell, four programs that are statically linked.
        - name: prepare
          image: busybox:1.37.0-musl
          command:
            - sh
            - -ec
            - |
              chgrp 65532 /cache
              chmod 2770 /cache
              rm -f /pod/model
              cp /bin/sh /bin/ln /bin/sleep /bin/test /pod/
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL], add: [CHOWN, FOWNER] }
          resources:
            requests: { cpu: 10m, memory: 16Mi }
            limits: { memory: 64Mi }
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: pod, mountPath: /pod }
        # Prefetches the model and links /pod/model to its folder. It then sleeps for the pod's life, which holds that
        # version against eviction: a server that restarts still finds it, and no pin is left behind.
        - name: prefetch
          image: registry.example.com/mega:0.1.0 # EDIT: built from docker/Dockerfile
          restartPolicy: Always
          args:
            - run
            - s3://models/llama/ # EDIT
            - --
            - /pod/sh
            - -ec
            - |
              trap 'exit 0' TERM
              /pod/ln -sfn {} /pod/model
              /pod/sleep infinity & wait
          env:
            - { name: MEGA_CACHE_DIR, value: /cache }
            # The same in every pod on the node. On the kubelet's own disk, leave more free than its eviction thresholds.
            - { name: MEGA_CACHE_LIMIT, value: 500GB }
          envFrom:
            # The store's variables, such as AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL.
            # With a workload identity, set serviceAccountName instead.
            - secretRef: { name: mega-store, optional: true }
          # The server starts when this passes. After an hour the container is restarted, and goes on from what it has.
          startupProbe:
            exec:
              command: [/pod/test, -d, /pod/model]
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 1800
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          resources:
            requests: { cpu: 250m, memory: 256Mi }
            limits: { memory: 2Gi } # buffers in flight take at most an eighth of it
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: pod, mountPath: /pod }
      containers:
        - name: server
          image: vllm/vllm-openai:v0.35.0 # or any server that reads a model's folder
          command: [vllm, serve, /pod/model, --served-model-name=llama, --port=8000]
          ports:
            - { name: http, containerPort: 8000 }
          readinessProbe:
            httpGet: { path: /health, port: http }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          resources:
            requests: { cpu: "4", memory: 16Gi }
            limits: { nvidia.com/gpu: 1 }
          volumeMounts:
            - { name: cache, mountPath: /cache, readOnly: true } # the link leads here, so the path must be the same
            - { name: pod, mountPath: /pod, readOnly: true }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: cache
          hostPath:
            path: /mnt/nvme/mega # EDIT: a folder for the cache alone, on local disk
            type: DirectoryOrCreate
        - name: pod
          emptyDir: {}
        - name: shm
          emptyDir: { medium: Memory }
