# One MI300X to serve, and another for a while every six hours. The head keeps learning from the
# traffic, with no further command. docs/learning.md says how.
models:
  qwen:
    model: Qwen/Qwen3-8B
    drafter:
      method: eagle3
      model: RedHatAI/Qwen3-8B-Thinking-speculator.eagle3
      updates: /data/revisions
    capture: {dir: /data/traffic, max_bytes: 5GB, max_age: 30d}
cache: {persistent: true, size: 50Gi}
data: {persistent: true, size: 400Gi}     # of a storage class that offers ReadWriteMany
job:
  enabled: true
  schedule: "0 */6 * * *"
  args: [--minutes, 30]
