"""Patches without which a request would get a wrong answer, or none."""
