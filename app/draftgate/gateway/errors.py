"""The errors that the gateway answers by itself."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from starlette.responses import Response
from starlette.types import Scope

from draftgate.gateway.http.scope import request_id, route_path
from draftgate.messages.api_errors import Problem, id_headers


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
        self.status, self.code, self.headers = status, code, headers or {}
        self._problem = Problem(status, code, message, param)

    def response(self, scope: Scope) -> Response:
        route, own_id = route_path(scope), request_id(scope)
        headers = {**self.headers, **dict.fromkeys(id_headers(route), own_id)}
        body = json.dumps(self._problem.body(route, own_id))
        return Response(body, self.status, headers, "application/json")

    def events(self, scope: Scope, sequence_number: int) -> bytes:
        """The end of a stream that cannot go on."""
        return self._problem.events(route_path(scope), request_id(scope), sequence_number)


def unavailable(code: str, message: str, retry_after: int) -> ApiError:
    return ApiError(503, code, message, headers={"Retry-After": str(retry_after)})


def describe(problems: Sequence[Any]) -> str:
    """pydantic's errors in a line."""
    return "; ".join(
        f"{'.'.join(map(str, problem['loc']))}: {problem['msg'].removeprefix('Value error, ')}"
        for problem in problems[:5]
    )
