"""The HTTP server: socket, protocol limits, access log and keys."""
