"""Captured traffic: its stored format, and writing it."""
