# A target:
#   engine, env    the published `vllm serve` options and environment
#   withheld       published options that are the operator's to turn on
# A drafter:
#   keys           its other `--speculative-config` keys
#   engine         options laid over the target's
#   without        withheld options that its published command left out
#   lengths        the proposal lengths measured
#   speedup        lowest and highest, over every length and benchmark
#   best_lengths   the lengths that were fastest on some benchmark
#   best_speedup   lowest and highest over the benchmarks, each at its fastest length
credit: >-
  "Exploring Speculative Decoding in vLLM on AMD GPUs", AMD and Embedded LLM, vLLM blog, 2026-08-23
conditions: >-
  Output tokens/s against the target alone, on GSM8K, MATH500 and HumanEval, with a development
  build of vLLM 0.23.1 on ROCm 7.2. The source gives no concurrency or sampling settings, and names
  the GPU only for MiniMax-M3: MI300X is its other platform.
recipes:
  - target: google/gemma-4-26B-A4B-it
    gpu: MI300X
    engine:
      tensor_parallel_size: 2
      language_model_only: true
      reasoning_parser: gemma4
      enable_auto_tool_choice: true
      tool_call_parser: gemma4
      max_num_batched_tokens: 16384
      max_model_len: 32768
    env:
      VLLM_USE_V2_MODEL_RUNNER: "1"
    withheld:
      trust_remote_code: true
      chat_template: <vLLM source>/examples/tool_chat_template_gemma4.jinja
    drafters:
      - method: gemma4_mtp
        model: google/gemma-4-26B-A4B-it-assistant
        without: [trust_remote_code]
        lengths: [1, 2, 3, 4, 5]
        speedup: [1.68, 2.83]
        best_lengths: [5]
        best_speedup: [2.59, 2.83]
      - method: eagle3
        model: RedHatAI/gemma-4-26B-A4B-it-speculator.eagle3
        engine: {gpu_memory_utilization: 0.8}
        lengths: [1, 2, 3, 4, 5]
        speedup: [1.51, 2.27]
        best_lengths: [3, 4]
        best_speedup: [2.16, 2.27]
      - method: dflash
        model: z-lab/gemma-4-26B-A4B-it-DFlash
        keys: {attention_backend: triton_attn}
        engine: {attention_backend: triton_attn, gpu_memory_utilization: 0.8}
        lengths: [3, 7, 11, 15]
        speedup: [2.12, 2.87]
        best_lengths: [7]
        best_speedup: [2.70, 2.87]

  - target: google/gemma-4-31B-it
    gpu: MI300X
    engine:
      tensor_parallel_size: 2
      language_model_only: true
      reasoning_parser: gemma4
      enable_auto_tool_choice: true
      tool_call_parser: gemma4
      max_num_batched_tokens: 16384
      max_model_len: 32768
    withheld:
      trust_remote_code: true
      chat_template: <vLLM source>/examples/tool_chat_template_gemma4.jinja
    drafters:
      - method: gemma4_mtp
        model: google/gemma-4-31B-it-assistant
        lengths: [1, 2, 3, 4]
        speedup: [1.46, 2.20]
        best_lengths: [4]
        best_speedup: [1.97, 2.20]
      - method: eagle3
        model: RedHatAI/gemma-4-31B-it-speculator.eagle3
        without: [chat_template]
        lengths: [1, 2, 3, 4, 5]
        speedup: [1.43, 2.12]
        best_lengths: [3, 5]
        best_speedup: [1.79, 2.12]
      - method: dflash
        model: z-lab/gemma-4-31B-it-DFlash
        keys: {attention_backend: triton_attn}
        engine: {attention_backend: triton_attn, gpu_memory_utilization: 0.85}
        without: [chat_template]
        lengths: [3, 7, 11, 15]
        speedup: [1.53, 2.34]
        best_lengths: [7, 11]
        best_speedup: [1.95, 2.34]
      - method: dspark
        model: RedHatAI/gemma-4-31B-it-speculator.dspark
        keys: {attention_backend: triton_attn}
        engine: {attention_backend: triton_attn, gpu_memory_utilization: 0.85}
        without: [chat_template]
        lengths: [3, 7, 11, 15]
        speedup: [1.32, 2.20]
        best_lengths: [7]
        best_speedup: [1.82, 2.20]

  - target: Qwen/Qwen3-8B
    gpu: MI300X
    engine:
      max_model_len: 4096
      gpu_memory_utilization: 0.85
    withheld:
      trust_remote_code: true
    drafters:
      - method: eagle3
        model: RedHatAI/Qwen3-8B-Thinking-speculator.eagle3
        lengths: [1, 2, 3, 4, 5, 6, 7]
        speedup: [0.44, 1.18]
        best_lengths: [5, 7]
        best_speedup: [0.88, 1.18]
      - method: dflash
        model: z-lab/Qwen3-8B-DFlash-b16
        engine: {max_num_batched_tokens: 16384}
        lengths: [3, 7, 11, 15]
        speedup: [0.99, 1.27]
        best_lengths: [7, 11, 15]
        best_speedup: [1.10, 1.27]
      - method: dspark
        model: deepseek-ai/dspark_qwen3_8b_block7
        engine: {max_num_batched_tokens: 16384}
        lengths: [3, 7, 11, 15]
        speedup: [0.73, 1.63]
        best_lengths: [7]
        best_speedup: [1.15, 1.63]

  - target: Qwen/Qwen3.5-27B
    gpu: MI300X
    engine:
      tensor_parallel_size: 2
      max_num_batched_tokens: 32768
    withheld:
      trust_remote_code: true
    drafters:
      - method: mtp
        lengths: [1, 2, 3, 4, 5, 6, 7]
        speedup: [1.10, 1.71]
        best_lengths: [4, 5, 6]
        best_speedup: [1.63, 1.71]
      - method: dflash
        model: z-lab/Qwen3.5-27B-DFlash
        lengths: [3, 7, 11, 15]
        speedup: [1.22, 1.65]
        best_lengths: [3, 7, 11]
        best_speedup: [1.46, 1.65]

  - target: Qwen/Qwen3.5-122B-A10B
    gpu: MI300X
    engine:
      tensor_parallel_size: 4
      max_num_batched_tokens: 32768
    withheld:
      trust_remote_code: true
    drafters:
      - method: mtp
        lengths: [1, 2, 3, 4, 5, 6, 7]
        speedup: [1.02, 2.20]
        best_lengths: [7]
        best_speedup: [1.85, 2.20]
      - method: dflash
        model: z-lab/Qwen3.5-122B-A10B-DFlash
        lengths: [3, 7, 11, 15]
        speedup: [0.94, 1.78]
        best_lengths: [7]
        best_speedup: [1.58, 1.78]

  - target: Qwen/Qwen3.6-27B
    gpu: MI300X
    engine:
      tensor_parallel_size: 2
      max_num_batched_tokens: 32768
    env:
      VLLM_USE_V2_MODEL_RUNNER: "1"
    withheld:
      trust_remote_code: true
    drafters:
      - method: mtp
        lengths: [1, 2, 3, 4, 5]
        speedup: [1.19, 1.78]
        best_lengths: [4, 5]
        best_speedup: [1.60, 1.78]
      - method: dflash
        model: z-lab/Qwen3.6-27B-DFlash
        without: [trust_remote_code]
        lengths: [3, 7, 11, 15]
        speedup: [1.21, 1.59]
        best_lengths: [7, 11]
        best_speedup: [1.40, 1.59]

  - target: Qwen/Qwen3.6-35B-A3B
    gpu: MI300X
    engine:
      tensor_parallel_size: 2
      reasoning_parser: qwen3
      enable_auto_tool_choice: true
      tool_call_parser: qwen3_xml
      mm_encoder_tp_mode: data
      max_num_batched_tokens: 16384
    env:
      VLLM_ROCM_USE_AITER: "1"
    withheld:
      trust_remote_code: true
    drafters:
      - method: mtp
        keys: {moe_backend: triton}
        lengths: [1, 2, 3, 4, 5, 6]
        speedup: [0.87, 1.49]
        best_lengths: [6]
        best_speedup: [1.28, 1.49]
      - method: dflash
        model: z-lab/Qwen3.6-35B-A3B-DFlash
        lengths: [3, 7, 11, 15]
        speedup: [1.49, 2.06]
        best_lengths: [7]
        best_speedup: [1.84, 2.06]

  - target: moonshotai/Kimi-K2.5
    gpu: MI300X
    engine:
      tensor_parallel_size: 4
      language_model_only: true
      reasoning_parser: kimi_k2
      enable_auto_tool_choice: true
      tool_call_parser: kimi_k2
    env:
      VLLM_ROCM_USE_AITER: "1"
      VLLM_ROCM_QUICK_REDUCE_QUANTIZATION: "INT4"
    withheld:
      trust_remote_code: true
    drafters:
      - method: eagle3
        model: lightseekorg/kimi-k2.5-eagle3-mla
        lengths: [1, 2, 3, 4]
        speedup: [1.51, 2.33]
        best_lengths: [4]
        best_speedup: [2.16, 2.33]
      - method: dflash
        model: z-lab/Kimi-K2.5-DFlash
        lengths: [3, 7, 11, 15]
        speedup: [2.01, 2.68]
        best_lengths: [7]
        best_speedup: [2.37, 2.68]

  - target: MiniMaxAI/MiniMax-M3-MXFP8
    gpu: MI355X
    engine:
      tensor_parallel_size: 8
      block_size: 128
      attention_config: {indexer_kv_dtype: fp8}
      linear_backend: emulation
      attention_backend: TRITON_ATTN
      language_model_only: true
      reasoning_parser: minimax_m3
      enable_auto_tool_choice: true
      tool_call_parser: minimax_m3
    env:
      VLLM_ROCM_USE_AITER: "1"
      VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS: "1"
      VLLM_ROCM_QUICK_REDUCE_QUANTIZATION: "INT4"
      VLLM_USE_BREAKABLE_CUDAGRAPH: "0"
      VLLM_ROCM_USE_AITER_MOE: "1"
    drafters:
      - method: eagle3
        model: Inferact/MiniMax-M3-EAGLE3
        keys: {attention_backend: TRITON_ATTN}
        lengths: [1, 2, 3, 4, 5]
        speedup: [1.31, 2.09]
        best_lengths: [4]
        best_speedup: [1.82, 2.09]
