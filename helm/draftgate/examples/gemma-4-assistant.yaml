# Two MI300X. First: kubectl create secret generic hub --from-literal=token="$HF_TOKEN"
models:
  gemma:
    model: google/gemma-4-31B-it
    drafter: {method: gemma4_mtp, model: google/gemma-4-31B-it-assistant}
    engine:
      tensor_parallel_size: 2
      language_model_only: true
      max_model_len: 32768
      max_num_batched_tokens: 16384
      reasoning_parser: gemma4
secrets:
  hubToken: {name: hub}
cache: {persistent: true}
