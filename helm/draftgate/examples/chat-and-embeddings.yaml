# Both on one MI300X, behind one port.
models:
  chat:
    model: Qwen/Qwen3-8B
    drafter: {method: dspark, model: deepseek-ai/dspark_qwen3_8b_block7}
    devices: [0]
    engine: {gpu_memory_utilization: 0.8, max_num_batched_tokens: 16384, reasoning_parser: qwen3}
  embeddings:
    model: Qwen/Qwen3-Embedding-0.6B
    devices: [0]
    engine: {runner: pooling, gpu_memory_utilization: 0.1}
cache: {persistent: true, size: 50Gi}
