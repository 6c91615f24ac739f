"""Reading a request's JSON body within the limits, whatever its Content-Type says."""

import asyncio
import codecs
import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import msgspec
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope

from draftgate.config.schema import Server
from draftgate.gateway.body import encodings, json_limits
from draftgate.gateway.body.form_fields import peek_at_form
from draftgate.gateway.body.json_fields import Peek, peek_at
from draftgate.gateway.buffers import Holding
from draftgate.gateway.errors import ApiError

# Larger bodies are inspected in a thread, so that streams keep flowing. One thread for each class
# of size bounds the copies that are made, and a long prompt waits behind no huge upload.
_LARGE = 2**22
_INSPECTORS = ThreadPoolExecutor(1, "long-body"), ThreadPoolExecutor(1, "large-body")
Result = TypeVar("Result")


async def read_json(
    scope: Scope, receive: Receive, limits: Server, holding: Holding
) -> tuple[bytes, Peek]:
    """The body as plain UTF-8, and a peek at it. Its size is charged to `holding`."""
    raw = await read_bytes(scope, receive, limits, holding)
    arguments = raw, limits.max_json_depth, limits.max_json_values
    if len(raw) <= json_limits.PIECE:
        return inspect(*arguments)
    return await _in_thread(len(raw), inspect, *arguments)


async def read_form(
    scope: Scope, receive: Receive, limits: Server, holding: Holding
) -> tuple[bytes, Peek]:
    raw = await read_bytes(scope, receive, limits, holding)
    kind = next((value for name, value in scope["headers"] if name == b"content-type"), b"")
    return raw, await _in_thread(len(raw), peek_at_form, raw, kind)


async def read_bytes(scope: Scope, receive: Receive, limits: Server, holding: Holding) -> bytes:
    """The body, decoded if it is compressed."""
    encoding = encodings.encoding_of(Headers(scope=scope))
    raw = await _receive(scope, receive, limits, holding)
    if not (encoding and raw):
        return raw
    # Measured first, so that one that is too large takes no memory.
    size = await _in_thread(len(raw), encodings.decoded_size, raw, encoding, _LARGE)
    if _LARGE < size <= limits.max_body_bytes:
        size = await _in_thread(size, encodings.decoded_size, raw, encoding, limits.max_body_bytes)
    if size > limits.max_body_bytes:
        raise _too_large(f"Decoded from {encoding}, the body", limits)
    holding.resize(size)
    return await _in_thread(max(size, len(raw)), encodings.decode, raw, encoding)


async def _in_thread(size: int, function: Callable[..., Result], *arguments: object) -> Result:
    inspector = _INSPECTORS[size > _LARGE]
    return await asyncio.get_running_loop().run_in_executor(inspector, function, *arguments)


async def _receive(scope: Scope, receive: Receive, limits: Server, holding: Holding) -> bytes:
    size = next((int(value) for name, value in scope["headers"] if name == b"content-length"), 0)
    # Closed at once on an error, whose traceback would keep it until a garbage collection.
    with io.BytesIO() as body:
        while max(size, body.tell()) <= limits.max_body_bytes:
            holding.require_room(size)
            try:
                async with asyncio.timeout(limits.client_timeout):
                    message = await receive()
            except TimeoutError:
                raise ApiError(
                    408,
                    "client_timeout",
                    f"The body stopped arriving for {limits.client_timeout:g} s. Send it again.",
                    headers={"Connection": "close"},
                ) from None
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            body.write(message.get("body", b""))
            holding.resize(body.tell())
            if not message.get("more_body") and body.tell() <= limits.max_body_bytes:
                return body.getvalue()
    raise _too_large("The body", limits)


def _too_large(what: str, limits: Server) -> ApiError:
    message = (
        f"{what} is larger than max_body_bytes ({limits.max_body_bytes}). Send less or raise it."
    )
    return ApiError(413, "body_too_large", message)


def inspect(raw: bytes, max_depth: int, max_values: float) -> tuple[bytes, Peek]:
    try:
        if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raw = raw.decode("utf-16").encode()
        raw = raw.removeprefix(codecs.BOM_UTF8)
        # Before parsing, since a parser's own limit on depth is a crash.
        if not (excess := json_limits.excess(raw, max_depth, max_values)):
            return raw, peek_at(raw)
    except msgspec.ValidationError:
        raise ApiError(400, "invalid_json", "The body must be a JSON object: {...}.") from None
    except UnicodeError:
        message = "The body holds bytes that are not UTF-8. Encode it as UTF-8."
        raise ApiError(400, "invalid_json", message) from None
    except ValueError as error:
        cause = error if isinstance(error, msgspec.DecodeError) else "a number is too long"
        message = f"The body is not valid UTF-8 JSON: {cause}. Check its quoting."
        raise ApiError(400, "invalid_json", message) from None
    if excess == "depth":
        message = f"The body nests deeper than max_json_depth ({max_depth}). Flatten it."
        raise ApiError(400, "json_too_deep", message)
    message = (
        f"The body has more than max_json_values ({max_values}) values, where an object counts as "
        f"{json_limits.OBJECT} and a key as {json_limits.MEMBER}. Send less or raise it."
    )
    raise ApiError(400, "too_many_values", message)
