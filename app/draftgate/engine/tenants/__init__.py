"""Keeping tenants apart inside an engine, and counting their tokens."""
