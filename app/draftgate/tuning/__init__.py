"""Measuring drafters on a workload, and comparing their output."""
