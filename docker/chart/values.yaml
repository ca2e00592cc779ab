# Each of `prefetch`, `server` and `kserve` is off until it is given a value. See docs/kubernetes.md.

# Required: mega's image in your registry, such as registry.example.com/mega:0.1.0.
image: ""
imagePullSecrets: []
# It prepares the cache's folder, and lends a few programs to mega's image. They must be statically linked.
busyboxImage: busybox:1.37.0-musl

# Releases that share a node's cache must agree on these.
cache:
  # Required for `prefetch` and `server`: a folder for the cache alone, on the node's local disk.
  hostPath: ""
  # On the kubelet's own disk, leave more free than its eviction thresholds.
  limit: 500GB
  # Lets every user of the node read new files, and not only the group 65532.
  public: false

# A Secret with the store's variables, such as AWS_ACCESS_KEY_ID. It need not exist.
storeSecret: mega-store
# For a workload identity.
serviceAccountName: ""
# An image pull secret with the login for oci:// sources.
registrySecret: ""
# More variables for mega, such as AWS_ENDPOINT_URL. Their values are text, so quote a number.
env: {}
# Those of mega's containers. Buffers in flight take at most an eighth of the memory.
resources:
  requests: { cpu: 250m, memory: 256Mi }
  limits: { memory: 2Gi }
tolerations:
  - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
# Add a label of the nodes that serve models, or every node fetches them.
nodeSelector:
  kubernetes.io/os: linux

# A DaemonSet that keeps models cached, pinned and up to date on every node.
prefetch:
  # Each is a source, which `--variant NAME` may follow, and for a rollback `--revision VERSION`.
  models: []
  # In a cluster with IPv6 only, "[::]".
  listenHost: 0.0.0.0
  # More arguments of `mega prefetch --watch`, such as --max-bandwidth=500MB/s.
  args: []

# A Deployment whose server starts on the cached model, which it finds at /pod/model.
server:
  model: ""
  # A version's id, in quotes. By default, each pod takes the latest when it starts.
  revision: ""
  # More arguments of `mega run`, such as --variant=fp16.
  args: []
  replicas: 1
  image: vllm/vllm-openai:v0.35.0
  command: [vllm, serve, /pod/model, --served-model-name=model, --port=8000]
  port: 8000
  healthPath: /health
  resources:
    requests: { cpu: "4", memory: 16Gi }
    limits: { nvidia.com/gpu: 1 }

# A ClusterStorageContainer, with which KServe has mega fetch its models.
kserve:
  # The starts of the URIs that mega is to fetch, such as s3:// and gs://. KServe deals with oci:// itself.
  prefixes: []
