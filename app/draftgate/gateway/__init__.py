"""The HTTP side: routes, keys, limits, relay, merged metrics, status page."""
