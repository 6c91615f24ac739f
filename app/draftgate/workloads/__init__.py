"""Prompt files, the client and the load generator, for whatever measures a server."""
