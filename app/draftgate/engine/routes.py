"""The routes of vLLM's app."""

from collections.abc import Iterator
from typing import Any

from starlette.routing import Mount


def routes_of(router: Any) -> Iterator[str]:
    """Each as its method and its path."""
    for route in router.routes:
        if inner := getattr(route, "original_router", None):  # A newer FastAPI nests them.
            yield from routes_of(inner)
        elif isinstance(route, Mount):
            yield f"GET {route.path}" + "/{file}" * (route.path == "/static")
        # 0.35 keeps the routes that are switched off, to say so.
        elif not getattr(route.endpoint, "__name__", "").startswith("disabled_"):
            methods = set(getattr(route, "methods", None) or ["WEBSOCKET"]) - {"HEAD"}
            yield from (f"{method} {route.path}" for method in methods)
