"""Passing a request to its model's engine, and the answer back."""
