# One MI300X.
models:
  qwen:
    model: Qwen/Qwen3-8B
    drafter:
      method: dspark
      model: deepseek-ai/dspark_qwen3_8b_block7
      attention_backend: ROCM_AITER_FA
    engine:
      max_num_batched_tokens: 16384
      reasoning_parser: qwen3
      attention_backend: ROCM_AITER_FA
    env: {VLLM_ROCM_USE_AITER: "1"}
cache: {persistent: true, size: 50Gi}
