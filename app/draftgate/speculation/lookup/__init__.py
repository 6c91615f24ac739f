"""Drafting by copying from a request's own text, or from its prediction."""
