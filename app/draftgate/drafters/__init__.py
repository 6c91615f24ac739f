"""What each method needs, reading checkpoints, the fit check, and recipes."""
