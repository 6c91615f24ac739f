"""Setting the proposal length in a running engine."""
