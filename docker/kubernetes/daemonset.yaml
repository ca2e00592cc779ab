# Keeps a list of models whole, pinned and up to date in every node's cache. A pod is ready when its node has them all.
# Fill in the lines marked EDIT. See docs/fleet.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: mega-models
data:
  # An edit takes effect with no restart, once the kubelet has passed it on.
  models.txt: |
    # EDIT: one source a line, which `--variant NAME` may follow, and for a rollback `--revision VERSION`.
    s3://models/llama/
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: mega-prefetch
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: mega-prefetch
  template:
    metadata:
      labels:
        app.kubernetes.io/name: mega-prefetch
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
        prometheus.io/path: /metrics
    spec:
      nodeSelector:
        kubernetes.io/os: linux # add a label of the nodes that serve models, or every node fetches them
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        # The kubelet makes a hostPath for root alone to write, and fsGroup does not apply to it. This shares it with the
        # group 65532, which a pod that reads the cache must have in its supplementalGroups.
        - name: prepare
          image: busybox:1.37.0-musl
          command: [sh, -ec, "chgrp 65532 /cache; chmod 2770 /cache"]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL], add: [CHOWN, FOWNER] }
          resources:
            requests: { cpu: 10m, memory: 16Mi }
            limits: { memory: 64Mi }
          volumeMounts:
            - { name: cache, mountPath: /cache }
      containers:
        - name: mega
          image: registry.example.com/mega:0.1.0 # EDIT: built from docker/Dockerfile
          args:
            - prefetch
            - --watch
            - --list=/etc/mega/models.txt
            - --pin
            - --unpin-others
            - --listen=0.0.0.0:9464 # in a cluster with IPv6 only, "--listen=[::]:9464"
          env:
            - { name: MEGA_CACHE_DIR, value: /cache }
            # The same in every pod on the node. On the kubelet's own disk, leave more free than its eviction thresholds.
            - { name: MEGA_CACHE_LIMIT, value: 500GB }
          envFrom:
            # The store's variables, such as AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL.
            # With a workload identity, set serviceAccountName instead.
            - secretRef: { name: mega-store, optional: true }
          ports:
            - { name: metrics, containerPort: 9464 }
          readinessProbe:
            httpGet: { path: /ready, port: metrics }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /live, port: metrics }
            periodSeconds: 30
            timeoutSeconds: 10
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          resources:
            requests: { cpu: 250m, memory: 256Mi }
            limits: { memory: 2Gi } # buffers in flight take at most an eighth of it
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: models, mountPath: /etc/mega, readOnly: true } # with a subPath it would never be updated
      volumes:
        - name: cache
          hostPath:
            path: /mnt/nvme/mega # EDIT: a folder for the cache alone, on local disk
            type: DirectoryOrCreate
        - name: models
          configMap: { name: mega-models }
