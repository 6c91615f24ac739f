"""Pure arithmetic: acceptance statistics and the proposal-length controller."""
