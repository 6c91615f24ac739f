"""The machine: its CPU, GPUs, installed packages, shortages and standard streams."""
