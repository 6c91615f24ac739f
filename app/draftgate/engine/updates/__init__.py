"""New weights in the running head."""
