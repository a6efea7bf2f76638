# Required: a Hugging Face model, or a folder on one of `engine.volumes`.
model: ""

# vllm or sglang. The image must have that engine.
engineKind: vllm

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
# Puts the engines on their nodes' network, at most one pod on each node. It needs trustedNetwork,
# because no network policy protects them there.
hostNetwork: false

# For the engines of all roles.
engine:
  # Further flags of `vllm serve` or `sglang serve`.
  args: []
  # Further keys of kv_connector_extra_config, or of KVFERRY_SGLANG.
  settings: {}
  env: []
  envFrom: []
  # The pods of one engine. More than 1 needs LeaderWorkerSet. `resources` are those of each pod.
  nodes: 1
  # Replaces `replicas`. It needs KEDA, monitoring.podMonitors and monitoring.prometheus.url.
  # A role gets the most engines that any target asks for. A target of 0 is off.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    # One more engine for each so many requests that wait in the routers for this role.
    queueDepth: 8
    # The mean share of the KV cache in use.
    cacheUsage: 0.7
    # For each engine: output tokens on decode, and prompt tokens on prefill and capture.
    tokensPerSecond: 0
    # A HorizontalPodAutoscaler's. Engines take minutes to start, so they are removed slowly.
    behavior:
      scaleUp:
        policies: [{type: Percent, value: 100, periodSeconds: 120}]
      scaleDown:
        stabilizationWindowSeconds: 600
        policies: [{type: Pods, value: 1, periodSeconds: 300}]
  # vLLM: lets streams resume exactly beside engines or routers that use no journal.
  # Turn it off where vLLM refuses logits processors.
  forcedTokens: true
  # The startup timeout, including the model's download.
  startupSeconds: 1800
  # The grace period for requests and offers after SIGTERM. The rest is retried on other engines.
  # It is vLLM's --shutdown-timeout. With 0, vLLM aborts its requests before a router can move them.
  drainSeconds: 120
  # The size of /dev/shm, through which an engine's processes talk. It counts as the pod's memory.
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
  runtimeClassName: ""
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Each role takes any key of `engine` too. Maps are merged, `args`, `env` and `envFrom` are appended,
# and the rest is replaced.
prefill:
  replicas: 1
decode:
  replicas: 1
# vLLM engines that serve hidden states to trainers. There are none while this is empty. It needs
# `layers`, as in {layers: [2, 18, 33, 36], replicas: 2}.
capture: {}

router:
  replicas: 2
  # Processes that serve clients in each router. With more than 1, request a CPU for each and one more.
  workers: 1
  # Further flags of `kvferry router`.
  args: []
  env: []
  envFrom: []
  # As for engines.
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    # The requests in progress on each router.
    inFlight: 512
    behavior: {}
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
  runtimeClassName: ""
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# The two lists hold a NetworkPolicy's peers. An empty one admits nobody.
networkPolicy:
  enabled: true
  # Who may call the router and pull from capture engines: by default, the pods of this namespace.
  clients:
    - podSelector: {}
  # Who may read /metrics. An engine serves its whole API on that port.
  monitors: []
  # Ports are opened for this many ranks in each pod of an engine, or for its GPUs if it has more.
  # By default it is 16, or 100 for a pod that asks for no GPU.
  # ranksPerPod: 16

monitoring:
  # A PodMonitor for each role. It needs Prometheus Operator, and networkPolicy.monitors.
  podMonitors: false
  # From 1s to 60s, because the autoscalers take rates over two minutes.
  interval: 15s
  # For the PodMonitors and the PrometheusRule, so that your Prometheus selects them.
  labels: {}
  # A PrometheusRule. It needs podMonitors.
  alerts:
    enabled: false
    # Limits on the 95th percentiles, below 120. With 0 there is no such alert.
    ttftSeconds: 0
    itlSeconds: 0
  # Where KEDA sends the autoscalers' queries.
  prometheus:
    url: ""
    # If it needs credentials: a TriggerAuthentication of yours, and its modes, such as `bearer`.
    triggerAuthentication: ""
    authModes: ""
