"""The trainer's process, the only one that imports speculators."""
