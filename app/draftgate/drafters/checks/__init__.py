"""The checks of a drafter against its target and its vLLM."""
