"""The published pairings of targets and drafters."""
