"""Which model a request is for, and whether it may go there."""

import json
import re
from typing import Any
from urllib.parse import parse_qsl

from starlette.types import Scope

from draftgate.config.fields import MAX_LENGTH
from draftgate.gateway.body.json_fields import LENGTH, Peek
from draftgate.gateway.errors import ApiError, unavailable
from draftgate.gateway.http.caller import Caller
from draftgate.messages.tenants import stored_id
from draftgate.supervisor.fleet import Fleet
from draftgate.supervisor.model import Supervisor
from draftgate.supervisor.names import Destination


def find_model(fleet: Fleet, caller: Caller, name: Any, where: str = "`model`") -> Destination:
    served = fleet.names.served
    if isinstance(name, str) and (found := served.get(name)) and caller.sees(found.supervisor.name):
        return found
    if name in (None, "") and len(own := list(filter(caller.sees, fleet.models))) == 1:
        return served[own[0]]
    offer = f"The models on offer: {', '.join(on_offer(fleet, caller)) or 'none'}."
    if not (isinstance(name, str) and name):
        message = f"Give a model's name in {where}. {offer}"
        raise ApiError(400, "model_required", message, param="model")
    if name in fleet.names.promised and caller.sees_all:
        raise unavailable("model_loading", f"A reload is adding '{name}'. Try again shortly.", 5)
    message = f"The model '{name[:200]}' does not exist. {offer}"
    raise ApiError(404, "model_not_found", message, param="model")


def on_offer(fleet: Fleet, caller: Caller) -> list[str]:
    served = fleet.names.served.values()
    return [each.name for each in served if caller.sees(each.supervisor.name) and not each.is_lost]


async def await_move(fleet: Fleet, old: Destination) -> None:
    """After a model has turned a request away. Returns once its name leads elsewhere."""
    if old.is_lost:
        raise lost_adapter(old)

    def is_settled() -> bool:
        return fleet.names.served.get(old.name) != old or not fleet.is_reloading or fleet.draining

    if not await fleet.news.until(is_settled, old.supervisor.gate.hold_timeout):
        message = f"A reload that changes '{old.name}' did not end within hold_timeout. Try again."
        raise unavailable("hold_timeout", message, 5)
    if fleet.names.served.get(old.name) == old and not fleet.names.still_leads(old):
        raise unavailable("model_failed", f"'{old.name}' is not loaded. The log says why.", 60)


def lost_adapter(adapter: Destination) -> ApiError:
    message = (
        f"The adapter '{adapter.name}' did not come back after a restart. Its model's warnings in "
        "/admin/models say why. Load it again, or unload it."
    )
    return ApiError(404, "model_not_found", message, param="model")


def asked_model(scope: Scope) -> str | None:
    """From `?model=`."""
    query = scope["query_string"]
    return dict(parse_qsl(query.decode("latin-1"))).get("model") if query else None


def find_holder(fleet: Fleet, caller: Caller, response_id: str) -> Supervisor:
    own, key = list(filter(caller.sees, fleet.models)), stored_id(caller.tenant, response_id)
    for name in own:
        if fleet.models[name].kept.responses.records.get(key) or len(own) == 1:
            return fleet.models[name]
    raise ApiError(
        404,
        "response_not_found",
        "No model holds that response. They are stored with VLLM_ENABLE_RESPONSES_API_STORE=1 in "
        "the model's `env`, and the oldest go at its max_stored_bytes.",
    )


def find_author(fleet: Fleet, caller: Caller, response_id: str) -> Destination:
    """The model or the adapter that made a stored response."""
    holder = find_holder(fleet, caller, response_id)
    record = holder.kept.responses.records.get(stored_id(caller.tenant, response_id))
    adapter = record.adapter if record else ""
    found = fleet.names.served.get(adapter or holder.name)
    if found and found.supervisor is holder and found.is_adapter == bool(adapter):
        return found
    message = f"'{adapter or holder.name}' made that response, and has gone. Give a `model`."
    raise ApiError(404, "model_not_found", message, param="model")


def with_model(body: bytes, name: str) -> bytes:
    """Add `model` as the last member, which wins over an empty one before it."""
    members = memoryview(body)[: body.rindex(b"}")]
    comma = b"" if re.match(rb"\s*\{\s*\}", body) else b","
    return b"".join((members, comma, b'"model":', json.dumps(name).encode(), b"}"))


def check_limits(peek: Peek, max_n: int, per_request_length: bool) -> None:
    if _choices(peek) > max_n:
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
    if peek.prompts * _choices(peek) > limit:
        message = (
            f"The number of prompts ({peek.prompts}) times `n` is above this server's "
            f"max_sequences ({limit}). Split the request, or raise it."
        )
        raise ApiError(400, "too_many_sequences", message, param="n")


def _choices(peek: Peek) -> float:
    return max(1, _number(peek.n), _number(peek.inner_n))


def _number(value: Any) -> float:
    """vLLM takes "200" and 200.0 for 200."""
    try:
        return value if isinstance(value, int) else float(value or 0)
    except (TypeError, ValueError):
        return 0
