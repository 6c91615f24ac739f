"""The life of an engine: start, canary, watchdog, drain, swap."""
