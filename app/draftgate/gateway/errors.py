"""Errors in OpenAI's shape."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from starlette.responses import Response

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.headers = status, code, param, headers

    def response(self) -> Response:
        return Response(json.dumps(self._body()), self.status, self.headers, "application/json")

    def events(self, route: str) -> bytes:
        """The end of a stream that cannot go on."""
        if route.startswith(("/v1/messages", "/v1/responses")):
            # These name their events, and have no closing marker.
            body = {"type": "error", "code": self.code, "message": str(self), **self._body()}
            return f"event: error\ndata: {json.dumps(body)}\n\n".encode()
        return f"data: {json.dumps(self._body())}\n\ndata: [DONE]\n\n".encode()

    def _body(self) -> dict[str, Any]:
        other = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, other)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


def unavailable(code: str, message: str, retry_after: int) -> ApiError:
    return ApiError(503, code, message, headers={"Retry-After": str(retry_after)})


def describe(problems: Sequence[Any]) -> str:
    """pydantic's errors in a line."""
    return "; ".join(
        f"{'.'.join(map(str, problem['loc']))}: {problem['msg'].removeprefix('Value error, ')}"
        for problem in problems[:5]
    )
