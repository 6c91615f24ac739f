# Two models on one GPU. Each states its share of the memory, and they start in turn.
models:
  chat:
    model: Qwen/Qwen3-8B
    drafter: dspark
    devices: [0]
    engine: {gpu_memory_utilization: 0.3, max_num_batched_tokens: 16384}
  code:
    model: Qwen/Qwen3.6-27B
    drafter: mtp
    devices: [0]
    engine: {gpu_memory_utilization: 0.6}
