# One MI300X to serve, and another while the job runs. docs/kubernetes.md has the steps.
models:
  qwen:
    model: Qwen/Qwen3-8B
    drafter: ngram
    capture: {dir: /data/traffic, max_bytes: 5GB}
cache: {persistent: true, size: 50Gi}
data: {persistent: true, size: 400Gi}     # of a storage class that offers ReadWriteMany
job:
  enabled: false                          # until there is traffic to learn from
  command: train
  out: /data/run-1
  args: [--minutes, 120]
