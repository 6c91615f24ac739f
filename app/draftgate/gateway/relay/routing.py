"""Which model a request is for, and whether it may go there."""

import asyncio
import contextlib
import json
import re
from typing import Any
from urllib.parse import parse_qsl, quote

import aiohttp
from starlette.types import Scope
from yarl import URL

from draftgate.config.fields import MAX_LENGTH
from draftgate.gateway.body.json_fields import LENGTH, Peek
from draftgate.gateway.errors import ApiError
from draftgate.supervisor.fleet import Fleet
from draftgate.supervisor.model import Supervisor

_PATIENCE = 10


def find_model(fleet: Fleet, name: Any, where: str = "`model`") -> Supervisor:
    if isinstance(name, str) and name in fleet.by_served_name:
        return fleet.by_served_name[name]
    if name in (None, "") and len(fleet.models) == 1:
        return next(iter(fleet.models.values()))
    offer = f"The models on offer: {', '.join(fleet.by_served_name) or 'none, during this reload'}."
    if isinstance(name, str) and name:
        message = f"The model '{name[:200]}' does not exist. {offer}"
        raise ApiError(404, "model_not_found", message, param="model")
    raise ApiError(400, "model_required", f"Give a model's name in {where}. {offer}", param="model")


def asked_model(scope: Scope) -> str | None:
    """From `?model=`."""
    query = scope["query_string"]
    return dict(parse_qsl(query.decode("latin-1"))).get("model") if query else None


async def find_holder(fleet: Fleet, response_id: str) -> Supervisor:
    """The engines are asked, since each alone knows which responses it still has."""
    if len(fleet.models) == 1:
        return find_model(fleet, None)
    path = URL(f"/v1/responses/{quote(response_id, safe='', errors='replace')}", encoded=True)

    async def holds(supervisor: Supervisor) -> bool:
        with contextlib.suppress(aiohttp.ClientError, TimeoutError, RuntimeError):
            if engine := supervisor.status.engine:
                async with asyncio.timeout(_PATIENCE), engine.client.session.get(path) as response:
                    return response.ok
        return False

    models = list(fleet.models.values())
    for supervisor, found in zip(models, await asyncio.gather(*map(holds, models)), strict=True):
        if found:
            return supervisor
    raise ApiError(
        404,
        "response_not_found",
        "No model holds that response. vLLM stores them with VLLM_ENABLE_RESPONSES_API_STORE=1 in "
        "the model's `env`, and until its engine restarts.",
    )


def with_model(body: bytes, name: str) -> bytes:
    """Add `model` as the last member, which wins over an empty one before it."""
    members = memoryview(body)[: body.rindex(b"}")]
    comma = b"" if re.match(rb"\s*\{\s*\}", body) else b","
    return b"".join((members, comma, b'"model":', json.dumps(name).encode(), b"}"))


def check_limits(peek: Peek, max_n: int, per_request_length: bool) -> None:
    if _number(peek.n) > max_n:
        message = f"`n` is above this server's max_n ({max_n}). Ask for fewer."
        raise ApiError(400, "n_too_large", message, param="n")
    if not isinstance(peek.vllm_xargs, dict) or LENGTH not in peek.vllm_xargs:
        return
    length, param = peek.vllm_xargs[LENGTH], f"vllm_xargs.{LENGTH}"
    if not per_request_length:
        message = f"This model does not take `{param}`. Set `per_request_length: true` for it."
        raise ApiError(400, "per_request_length_off", message, param=param)
    if type(length) is not int or not 0 <= length <= MAX_LENGTH:
        message = f"`{param}` must be a whole number from 0 to {MAX_LENGTH}."
        raise ApiError(400, "invalid_length", message, param=param)


def check_sequences(peek: Peek, limit: int) -> None:
    """In a beam search, `n` is the number of beams."""
    if peek.prompts * max(1, _number(peek.n)) > limit:
        message = (
            f"The number of prompts ({peek.prompts}) times `n` is above this server's "
            f"max_sequences ({limit}). Split the request, or raise it."
        )
        raise ApiError(400, "too_many_sequences", message, param="n")


def _number(value: Any) -> float:
    """vLLM takes "200" and 200.0 for 200."""
    try:
        return value if isinstance(value, int) else float(value)
    except (TypeError, ValueError):
        return 0
