"""Any body is refused in our words, or is read as vLLM's parser will read it."""

import codecs
import json
from pathlib import Path
from typing import Any

from draftgate.gateway.body import json_limits
from draftgate.gateway.body.read import inspect
from draftgate.gateway.errors import ApiError
from draftgate.gateway.relay.routing import with_model
from fuzz import assert_ours, stretch

_DEPTH, _VALUES = 40, 1000
SEEDS = [
    b'{"model":"m","n":2,"prompt":["a,b","c\\"]"],"request_id":"\\\\"}',
    b'{"prompt":[[1,2],[3]],"prompt_embeds":"x","vllm_xargs":{"num_speculative_tokens":3}}',
    b'{"a":["[ ]",NaN,-Infinity],"model":"NaN\\ud83d","n":Infinity,"prompt":[1,2]}',
    b'{"a":~1[~~1]~,"b":[~20,~0],"n":~19~}',
    codecs.BOM_UTF8 + b" {}",
    '{"model":"é"}'.encode("utf-16"),
]
WORDS = [
    *(b'"%b":' % key for key in (b"model", b"n", b"prompt", b"prompt_embeds", b"vllm_xargs")),
    *(b"null", b"NaN", b"-Infinity", b"1e999", b"[ ]", b"{}", b"\\ud800", b"\\u006e", b'\\"'),
]


class _Members(list[tuple[str, Any]]):
    """An object, with every member of a repeated name."""


def check(data: bytes, folder: Path) -> None:
    raw = stretch(data)
    try:
        body, peek = inspect(raw, _DEPTH, _VALUES)
    except ApiError as error:
        assert_ours(error)
        if (sent := _parse(raw)) is not None:
            assert _depth(sent) > _DEPTH or _values(sent) > _VALUES, f"refused: {error}"
        return
    if (sent := _parse(body)) is None:
        return  # vLLM refuses it, as for bytes that are not UTF-8 in a member that we skip.
    assert _depth(sent) <= _DEPTH and _values(sent) <= _VALUES
    piece = 1 + len(body) % 7
    assert json_limits.excess(body, _depth(sent), _values(sent), piece) is None
    assert json_limits.excess(body, _depth(sent), _values(sent) - 1, piece) == "values"
    fields = json.loads(body)
    for name in ("model", "n", "request_id", "vllm_xargs"):
        assert len(body) > json_limits.PIECE or repr(getattr(peek, name)) == repr(
            fields.get(name)
        ), name
    prompts = fields.get("prompt")
    if isinstance(prompts, list) and all(isinstance(each, str | list) for each in prompts):
        assert peek.prompts >= len(prompts)
    assert json.loads(with_model(body, "m"))["model"] == "m"


def _parse(text: bytes) -> _Members | None:
    try:
        parsed = json.loads(text.decode(), object_pairs_hook=_Members)
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, _Members) else None


def _parts(value: list[Any]) -> list[Any]:
    return [part for _, part in value] if isinstance(value, _Members) else value


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, list)]:
        depth, level = depth + 1, [part for each in level for part in _parts(each)]
    return depth


def _values(value: Any) -> int:
    if not isinstance(value, list):
        return 1
    more = (
        json_limits.OBJECT + json_limits.MEMBER * len(value) if isinstance(value, _Members) else 0
    )
    return 1 + more + (sum(map(_values, _parts(value))) or 1)
