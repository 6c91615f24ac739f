"""An OpenAI-compatible server over vLLM that selects, checks and tunes speculative decoding."""

__version__ = "0.1.0"
