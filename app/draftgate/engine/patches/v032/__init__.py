"""Changes that only vLLM 0.32 needs. They go when its support does."""
