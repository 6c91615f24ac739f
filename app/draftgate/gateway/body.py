"""Reading a request's JSON body within the limits, whatever its Content-Type says."""

import array
import asyncio
import codecs
import itertools
import json
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope

from draftgate.config.schema import Server
from draftgate.gateway.errors import ApiError

# Larger bodies are scanned in a thread, a piece at a time, so that streams keep flowing.
_PIECE = 2**17
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_AS_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class Peek(msgspec.Struct):
    """The few fields that the gateway reads. The rest is skipped, and is vLLM's to judge."""

    model: Any = None
    n: Any = None
    request_id: Any = None
    vllm_xargs: Any = None


_decode = msgspec.json.Decoder(Peek).decode


async def read_json(scope: Scope, receive: Receive, limits: Server) -> tuple[bytes, Peek]:
    """The body as plain UTF-8, and a peek at it."""
    raw = await _read(scope, receive, limits)
    if len(raw) > _PIECE:
        return await asyncio.to_thread(inspect, raw, limits.max_json_depth)
    return inspect(raw, limits.max_json_depth)


async def _read(scope: Scope, receive: Receive, limits: Server) -> bytes:
    size = next((int(value) for name, value in scope["headers"] if name == b"content-length"), 0)
    pieces: list[bytes] = []
    received = 0
    while max(size, received) <= limits.max_body_bytes:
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
        pieces.append(message.get("body", b""))
        received += len(pieces[-1])
        if not message.get("more_body") and received <= limits.max_body_bytes:
            return b"".join(pieces)
    raise ApiError(
        413,
        "body_too_large",
        f"The body is larger than max_body_bytes ({limits.max_body_bytes}). Send less or raise it.",
    )


def inspect(raw: bytes, max_depth: int) -> tuple[bytes, Peek]:
    try:
        if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raw = raw.decode("utf-16").encode()
        raw = raw.removeprefix(codecs.BOM_UTF8)
        if deeper_than(raw, max_depth):
            message = f"The body nests deeper than max_json_depth ({max_depth}). Flatten it."
            raise ApiError(400, "json_too_deep", message)
        try:
            return raw, _decode(raw)
        except msgspec.DecodeError:
            # vLLM reads with this parser, which also takes NaN and half a surrogate pair.
            body = json.loads(raw.decode())
    except ValueError as error:
        message = f"The body is not valid UTF-8 JSON: {error}. Check its quoting."
        raise ApiError(400, "invalid_json", message) from None
    if not isinstance(body, dict):
        raise ApiError(400, "invalid_json", "The body must be a JSON object: {...}.")
    return raw, Peek(**{name: body.get(name) for name in Peek.__struct_fields__})


def deeper_than(text: bytes, limit: int, piece_size: int = _PIECE) -> bool:
    """Without parsing, since a parser's own limit is a crash."""
    if text.count(b"[") + text.count(b"{") <= limit:
        return False
    text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    depth = in_string = 0
    for start in range(0, len(text), piece_size):
        parts = text[start : start + piece_size].translate(_AS_STEPS, _NOT_STRUCTURE).split(b'"')
        steps = array.array("b", b"".join(parts[in_string::2]))
        if max(itertools.accumulate(steps, initial=depth)) > limit:
            return True
        depth += sum(steps)
        in_string = (in_string + len(parts) - 1) % 2
    return False
