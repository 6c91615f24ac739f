"""What each method needs, reading checkpoints, the fit check, and the published recipes."""
