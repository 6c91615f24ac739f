"""The supported versions of vLLM, and what each one takes."""
