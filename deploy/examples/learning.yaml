# Qwen3-8B with a head that keeps learning from its traffic, for deploy/compose.learning.yaml.
models:
  qwen:
    model: Qwen/Qwen3-8B
    drafter:
      method: eagle3
      model: RedHatAI/Qwen3-8B-Thinking-speculator.eagle3
      updates: /cache/revisions
    capture: {dir: /cache/traffic, max_bytes: 5GB, max_age: 30d}
