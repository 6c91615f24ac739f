"""What the processes tell each other."""
