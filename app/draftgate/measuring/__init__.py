"""Driving a served model, for `tune`, `verify`, `train` and the benchmarks."""
