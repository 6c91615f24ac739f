"""Reading a `vllm serve` command line, without vLLM."""
