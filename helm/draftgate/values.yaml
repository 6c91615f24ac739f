# No image is published: build docker/Dockerfile and push it to your registry.
image:
  repository: ""
  tag: ""                   # default: the chart's appVersion
  digest: ""                # sha256:..., used in place of the tag
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The config file's `models:`, `server:` and `tenants:`. Helm sorts keys, so a model that has
# several drafters must say which one serves.
models: {}
server: {}
tenants: {}
# Options under `engine` must be known to a supported vLLM. Name the image's, such as "0.36", to
# judge by that one. With any other version, they go to the pod unchecked.
vllmVersion: ""

accelerator: amd            # amd, nvidia or cpu; it must match the image
gpus: auto                  # per pod; `auto` is what the models need
# The resource that the pods ask for, such as amd.com/cpx_nps4 for partitioned GPUs. They ask for no
# other GPU, and tolerate a taint of this name. Default: the GPU that `resources` names, or else
# amd.com/gpu or nvidia.com/gpu.
gpuResource: ""
# Dynamic Resource Allocation (Kubernetes 1.34, or 1.31 with its feature gate), for the server's
# pods and the job's: [{name: gpus, resourceClaimTemplateName: two-gpus}]. Make the template
# yourself, or in extraObjects. A claim given by `resourceClaimName` can bring GPUs to one pod only.
# The claims bring the GPUs, so no GPU resource is asked for. The chart cannot count them: set `gpus`
# to their number, and it checks that the models fit. If they are for other devices only, such as
# network cards, set gpuResource. The container gets them all, unless `resources.claims` picks some.
resourceClaims: []
# With `amd`, the node's groups that may own /dev/kfd and /dev/dri/renderD*: `video`, and numbers
# that `render` often gets. Narrow it to what `stat -c %g /dev/kfd /dev/dri/renderD128` prints.
deviceGroups: [44, 107, 109, 110, 992, 993]
replicaCount: 1
resources: {}               # CPU and memory; /dev/shm counts as memory
shmSize: 16Gi               # of /dev/shm; not used with hostIPC
# The time allowed for loading. `auto` sums the models' start_timeout. A model that spans nodes gets
# that time to gather its pods too.
startupSeconds: auto

# Existing Secrets. An empty name leaves that one out.
secrets:
  hubToken: {name: "", key: token}
  apiKey: {name: "", key: api-key}          # a key file: a line of `KEY [TENANT]` for each key
  adminKey: {name: "", key: admin-key}
  peerKey: {name: "", key: peer-key}        # for replicas and nodes; default: the chart's own
# Lets an Ingress, a NodePort, a LoadBalancer or hostNetwork render with no API key.
allowAnonymous: false

# Weights and compiled kernels. They last as long as the pod, unless one of the first three is set.
cache:
  persistent: false         # make a PersistentVolumeClaim
  existingClaim: ""
  hostPath: ""              # a folder on each node that user 10001 can write to
  size: 200Gi
  storageClass: ""
  accessMode: ReadWriteOnce

# Mounted at /data, for captured traffic and what the job makes of it.
data:
  persistent: false         # make a PersistentVolumeClaim, which `helm uninstall` keeps
  existingClaim: ""
  size: 200Gi
  storageClass: ""
  accessMode: ReadWriteMany

# Runs on GPUs of its own, and again whenever its pod or its model's settings change.
job:
  enabled: false
  schedule: ""              # such as "0 */6 * * *": a CronJob that publishes to the drafter's `updates`
  command: train            # or tune
  model: ""                 # where there are several
  prompts: ""               # default: the model's capture folder
  out: /data/run-1
  args: []                  # such as [--minutes, 120]
  resources: {}             # default: the server's
  podAnnotations: {}
  backoffLimit: 2

# For a model whose `engine.nnodes` is above 1.
leaderWorkerSet:
  restartPolicy: None       # the leader holds its requests while a follower comes back
  annotations: {}           # such as leaderworkerset.sigs.k8s.io/exclusive-topology

service:
  type: ClusterIP           # or NodePort, or LoadBalancer
  port: 8000
  nodePort: 0               # for those two, such as 30080; 0 lets Kubernetes choose
  annotations: {}
  labels: {}
  extraPorts: []

# Stops an old pod before it starts a new one, so a roll-out needs no spare GPU.
rollingUpdate:
  maxSurge: 0
  maxUnavailable: 1

ingress:
  enabled: false
  className: ""
  host: ""
  paths: [/v1, /tokenize, /detokenize]    # `/` adds the status page, /admin and /metrics
  tlsSecret: ""
  annotations: {}           # laid over ingress-nginx's settings for streaming

# For the Gateway API's inference extension, with one model in the release. Install an endpoint
# picker yourself, such as that of github.com/llm-d/llm-d-router, and name its Service here.
inferencePool:
  enabled: false
  endpointPicker: {name: "", port: 9002, failureMode: FailOpen}

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
  tlsConfig: {}             # for a server with `ssl_certfile`
  secret: {name: "", key: key}      # holds the one key that it sends; default: secrets.adminKey

prometheusRule:
  enabled: false
  labels: {}

grafanaDashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
  annotations: {}

# From Kubernetes 1.27 on, a pod that is not ready may always be evicted, so it holds up no drain.
podDisruptionBudget:
  enabled: false
  maxUnavailable: 1

networkPolicy:
  enabled: false
  from:                     # who may connect; add your ingress controller and Prometheus
    - podSelector: {}
  egress: []                # rules for outgoing traffic; none leaves it open
  betweenNodes: true        # close vLLM's ports of a model that spans nodes, even without `enabled`

# With KEDA, on the number of requests waiting in vLLM's queues.
autoscaling:
  enabled: false
  prometheusAddress: ""
  minReplicas: 1
  maxReplicas: 4
  waitingPerReplica: 8
  scaleUpPeriodSeconds: 300     # at most one new pod in this time: about one load
  scaleDownAfterSeconds: 900
  query: ""                     # default: this release's queue, as the ServiceMonitor labels it
  extraTriggers: []             # KEDA's; the one that asks for most replicas wins

# Timings, such as periodSeconds and failureThreshold.
startupProbe: {}
readinessProbe: {}
livenessProbe: {}
lifecycle: {}               # a preStop replaces the 5 s pause that lets a pod leave the Service
terminationGracePeriodSeconds: auto       # shutdown_timeout + 20, + failover_timeout with failover

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# These two apply to the server's pods and the job's. Only a namespace whose Pod Security level is
# `privileged` admits them.
# Share the node's IPC namespace and its /dev/shm.
hostIPC: false
# Use the node's network, as some RDMA setups need. The cluster's DNS still works. server.port opens
# on the node, so it must be 1024 or above, a node takes one such pod, and an API key is required.
# Network policies do not apply: leave networkPolicy off, and for a model that spans nodes, close
# vLLM's ports with a firewall and set networkPolicy.betweenNodes to false.
hostNetwork: false

nameOverride: ""
fullnameOverride: ""
serviceAccountName: ""
runtimeClassName: ""
priorityClassName: ""
schedulerName: ""           # for the server's pods and the job's, such as volcano
commonLabels: {}
podAnnotations: {}
podLabels: {}
env: []
envFrom: []
volumes: []
volumeMounts: []
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
initContainers: []          # in the job's pod too
extraContainers: []
extraPorts: []              # of the server's container
extraObjects: []            # manifests; one given as text is a template
