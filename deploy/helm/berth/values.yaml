image:
  # Required: where you pushed the image.
  repository: ""
  # Default: the chart's appVersion. A digest, if given, decides.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

repository:
  # export: a Job exports `export.models` into a new volume.
  # volume: `existingClaim` holds a repository that you fill.
  # image:  the image holds one, in /models.
  source: export
  # With ReadWriteOnce, every pod is placed on the one node that has the volume.
  accessMode: ReadWriteOnce
  # For export. An empty class is the cluster's default.
  size: 10Gi
  storageClass: ""
  # For volume. `subPath` is the repository's folder in it.
  existingClaim: ""
  subPath: ""

export:
  # A plan: the keys are the flags of `berth export`.
  models:
    - name: sentiment
      source: distilbert/distilbert-base-uncased-finetuned-sst-2-english@714eb0fa89d2f80546fda750413ed43d93601a13
  # A Secret with a Hugging Face token, for private models.
  hubToken: {secretName: "", key: token}
  # More variables, such as HTTPS_PROXY, as in a pod.
  env: []
  resources:
    requests: {cpu: 500m, memory: 2Gi}
    limits: {cpu: 2, memory: 4Gi}

# Flags of `berth serve`, without their dashes. A list repeats its flag, as in `model: [a@2, b]`.
settings:
  # Long enough for every proxy and load balancer to learn that a pod is going.
  drain-delay: 10
  # The grace period follows these two and the drain.
  request-timeout: 300
  read-timeout: 60
  # Clients find new replicas only when they reconnect.
  max-connection-age: 120

# A Secret with the key that clients must send.
apiKey: {secretName: "", key: api-key}
# A Secret with a file of named keys, `NAME KEY` on each line. A change needs no restart.
apiKeyFile: {secretName: "", key: api-keys}

tls:
  # A kubernetes.io/tls Secret, for HTTP, gRPC and metrics alike.
  secretName: ""
  # A Secret whose ca.crt must have signed each client's certificate.
  clientCaSecretName: ""

gateway:
  # Used only with autoscaling off.
  replicas: 2
  # The CPU limit is also the number of inference threads. The memory suits one model of
  # DistilBERT's size, with room to load its next version beside it.
  resources:
    requests: {cpu: 2, memory: 2Gi}
    limits: {cpu: 2, memory: 2Gi}
  # How long the models may take to load.
  startupSeconds: 600
  # With no spare GPU for a new pod, use {maxUnavailable: 1, maxSurge: 0}.
  rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  # A claim for /cache, so that TensorRT's engines and compiled kernels outlive a pod.
  cacheClaim: ""
  # A claim that turns on --capture, into its folder `inputs`. All replicas share it, so on
  # several nodes it must be ReadWriteMany. `settings` takes capture-share and capture-max-size.
  captureClaim: ""
  # More variables, as in a pod. OTEL_EXPORTER_OTLP_ENDPOINT turns traces on.
  env: []
  podAnnotations: {}
  podLabels: {}
  # The export Job is placed as the gateways are.
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  runtimeClassName: ""

service:
  type: ClusterIP
  httpPort: 8000
  grpcPort: 8001
  annotations: {}

autoscaling:
  enabled: true
  minReplicas: 2
  maxReplicas: 8
  # Targets, of which the one that asks for more replicas decides. 0 turns one off.
  cpuPercent: 70
  # Queue depth, as seconds of waiting work per core. It needs a custom metrics adapter.
  queueWaitSeconds: 0

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# A pool of Triton servers on GPU nodes, which then computes for the gateways.
triton:
  enabled: false
  image: nvcr.io/nvidia/tritonserver:25.12-py3
  replicas: 2
  # More flags of tritonserver.
  args: []
  resources:
    requests: {cpu: 2, memory: 8Gi}
    limits: {memory: 8Gi, nvidia.com/gpu: 1}
  startupSeconds: 600
  # Triton asks for no key, so only the gateways may reach it for inference.
  networkPolicy: true
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  affinity: {}
  priorityClassName: ""
  runtimeClassName: ""

monitoring:
  # These two need the Prometheus Operator, and the `labels` that your Prometheus selects.
  # serviceMonitor opens /metrics, with no key, on each pod's port 8002 or `settings.metrics-port`.
  serviceMonitor: false
  alerts: false
  labels: {}
  interval: 15s
  # The ServiceMonitor's tlsConfig. Required with tls.secretName.
  tlsConfig: {}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false

# For every pod. Set the three ids to null where the cluster assigns them.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

# Default: the namespace's default account. Its token is never mounted.
serviceAccountName: ""
