# Qwen3-8B on one MI300X, with three drafters to swap among.
models:
  qwen:
    model: Qwen/Qwen3-8B
    drafter: dspark
    drafters:
      dspark: {method: dspark, model: deepseek-ai/dspark_qwen3_8b_block7}
      dflash: {method: dflash, model: z-lab/Qwen3-8B-DFlash-b16}
      eagle3: {method: eagle3, model: RedHatAI/Qwen3-8B-Thinking-speculator.eagle3}
    engine: {max_num_batched_tokens: 16384, reasoning_parser: qwen3, attention_backend: ROCM_AITER_FA}
    env: {VLLM_ROCM_USE_AITER: "1"}
