"""A model that spans several nodes."""
