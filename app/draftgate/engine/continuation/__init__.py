"""Noting a stream as it is made, and going on with one that another engine began."""
