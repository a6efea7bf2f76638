# Required: a Hugging Face model, or a folder on one of `engine.volumes`.
model: ""

image:
  # Required: where you pushed the image of deploy/Dockerfile.
  repository: ""
  # The chart's appVersion, if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# A Secret of yours, whose key `secret` becomes KVFERRY_SECRET. If empty, the chart makes one and
# keeps it over upgrades. Tools that only render the chart would make a new one each time.
existingSecret: ""

clusterDomain: cluster.local

# auto, tcp, nixl, mooncake or collective, or several with commas. Between pods `auto` goes through
# host memory and TCP, unless it has trustedNetwork and RDMA.
transport: auto
# Allows nixl, mooncake and collective. They open unauthenticated ports, so the network policy then
# lets the engines reach each other on every port.
trustedNetwork: false
# Each engine's resources from your RDMA device plugin, such as {rdma/ib: 1}. Adds IPC_LOCK.
rdmaResources: {}

# For the engines of both roles.
engine:
  # Further flags of `vllm serve`.
  args: []
  # Further keys of kv_connector_extra_config.
  settings: {}
  env: []
  # Lets streams resume exactly beside engines or routers that use no journal.
  # Turn it off where vLLM refuses logits processors.
  forcedTokens: true
  # The startup timeout, including the model's download.
  startupSeconds: 1800
  # The grace period for requests and offers after SIGTERM. The rest is retried on other engines.
  # It is vLLM's --shutdown-timeout. With 0, vLLM aborts its requests before a router can move them.
  drainSeconds: 120
  # The size of /dev/shm, through which vLLM's processes talk. It counts as the pod's memory.
  sharedMemory: 8Gi
  # A PersistentVolumeClaim for models and compiled kernels. If empty, each pod fetches its own.
  cacheClaim: ""
  volumes: []
  volumeMounts: []
  resources:
    limits:
      nvidia.com/gpu: 1
  # An upgrade needs room for one more engine of each role. With no spare GPU, swap the numbers.
  rollingUpdate:
    maxSurge: 1
    maxUnavailable: 0
  securityContext:
    allowPrivilegeEscalation: false
    capabilities:
      drop: [ALL]
    seccompProfile:
      type: RuntimeDefault
  serviceAccountName: ""
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Each role takes any key of `engine` too. Maps are merged, `args` and `env` are appended, and the rest
# is replaced.
prefill:
  replicas: 1
decode:
  replicas: 1

router:
  replicas: 2
  # Processes that serve clients in each router. With more than 1, request a CPU for each and one more.
  workers: 1
  # Further flags of `kvferry router`.
  args: []
  env: []
  # A Secret of yours, whose key `api-key` clients must present.
  apiKeySecret: ""
  # "::" in an IPv6 cluster.
  host: 0.0.0.0
  # The grace period for requests after SIGTERM.
  drainSeconds: 120
  service:
    type: ClusterIP
    port: 8000
    annotations: {}
  resources:
    requests:
      cpu: 1
      memory: 512Mi
  rollingUpdate:
    maxSurge: 1
    maxUnavailable: 0
  securityContext:
    runAsNonRoot: true
    runAsUser: 65534
    runAsGroup: 65534
    readOnlyRootFilesystem: true
    allowPrivilegeEscalation: false
    capabilities:
      drop: [ALL]
    seccompProfile:
      type: RuntimeDefault
  serviceAccountName: ""
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Both lists hold a NetworkPolicy's peers. An empty one admits nobody.
networkPolicy:
  enabled: true
  # Who may call the router: by default, the pods of this namespace.
  clients:
    - podSelector: {}
  # Who may read /metrics. An engine serves its whole API on that port.
  monitors: []
