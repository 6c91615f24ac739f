"""Whether somebody has decided what becomes of one of vLLM's routes."""

from draftgate.gateway.relay.routes import CLOSED, RELAYED

ANSWERED_BY_THE_GATEWAY = frozenset(
    {"/health", "/health_generate", "/ready", "/ping", "/version", "/metrics", "/v1/models"}
)


def is_classed(name):
    """`name` is a method and a path."""
    relayed = name in (route.name for route in RELAYED)
    return relayed or name.partition(" ")[2] in ANSWERED_BY_THE_GATEWAY | CLOSED
