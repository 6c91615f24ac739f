"""Our own errors, in the shape of the API that a route belongs to.

Each shape also holds OpenAI's `error`, so that `error.code` can be read on every route.
"""

import json
from dataclasses import dataclass
from typing import Any

_ANTHROPIC, _COHERE, RESPONSES = "/v1/messages", "/cohere/", "/v1/responses"
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
_ANTHROPIC_TYPES = {**_TYPES, 413: "request_too_large", 503: "overloaded_error"}


def id_headers(route: str) -> tuple[str, ...]:
    """Where the route's clients look for a request's id."""
    return ("x-request-id", "request-id") if route.startswith(_ANTHROPIC) else ("x-request-id",)


@dataclass(frozen=True)
class Problem:
    status: int
    code: str
    message: str
    param: str | None = None

    def body(self, route: str, request_id: str | None) -> dict[str, Any]:
        if route.startswith(_ANTHROPIC):
            error = self._error(_ANTHROPIC_TYPES, "api_error")
            return {"type": "error", "error": error, "request_id": request_id}
        body = {"error": self._error(_TYPES, "server_error")}
        if route.startswith(_COHERE):
            return {"message": self.message, "id": request_id, **body}
        return body

    def events(self, route: str, request_id: str | None, sequence_number: int) -> bytes:
        """The end of a stream that cannot go on."""
        body = self.body(route, request_id)
        if route.startswith((_ANTHROPIC, RESPONSES)):
            body |= {"type": "error", "code": self.code, "message": self.message}
            if route.startswith(RESPONSES):
                body |= {"param": self.param, "sequence_number": sequence_number}
            # These name their events, and have no closing marker.
            return f"event: error\ndata: {json.dumps(body)}\n\n".encode()
        if route.startswith(_COHERE):
            delta = {"error": self.message, "finish_reason": "ERROR"}
            body = {"error": body["error"], "type": "message-end", "delta": delta}
        return f"data: {json.dumps(body)}\n\ndata: [DONE]\n\n".encode()

    def _error(self, types: dict[int, str], of_server: str) -> dict[str, Any]:
        kind = types.get(self.status, of_server if self.status >= 500 else "invalid_request_error")
        return {"message": self.message, "type": kind, "param": self.param, "code": self.code}
