"""The few fields of a body that the gateway reads. The rest is skipped, and is vLLM's to judge."""

import json
import re
from typing import Any

import msgspec

from draftgate.gateway.body import json_limits

LENGTH = "num_speculative_tokens"
# vLLM's parser takes these and ours does not. Each stand-in is as long, so offsets hold.
_STAND_INS = {
    b"NaN": b"[ ]",
    b"-Infinity": b"[       ]",
    b"Infinity": b"[      ]",
    b"\\ud": b"\\u1",  # Half a surrogate pair.
    b"\\uD": b"\\u1",
}
_LIST_OF_PROMPTS = re.compile(rb'\[\s*["\[]')
_ABSENT = msgspec.Raw()


class Peek(msgspec.Struct):
    model: Any = None
    n: Any = None
    request_id: Any = None
    vllm_xargs: Any = None
    prompts: int = 1
    previous_response_id: Any = None
    inner_n: Any = None


class _Spans(msgspec.Struct):
    model: msgspec.Raw = _ABSENT
    n: msgspec.Raw = _ABSENT
    sampling_params: msgspec.Raw = _ABSENT
    request_id: msgspec.Raw = _ABSENT
    vllm_xargs: msgspec.Raw = _ABSENT
    prompt: msgspec.Raw = _ABSENT
    prompt_embeds: msgspec.Raw = _ABSENT
    num_speculative_tokens: msgspec.Raw = _ABSENT
    previous_response_id: msgspec.Raw = _ABSENT
    # The lists of the routes that embed, score and take several chats.
    input: msgspec.Raw = _ABSENT
    texts: msgspec.Raw = _ABSENT
    documents: msgspec.Raw = _ABSENT
    items: msgspec.Raw = _ABSENT
    text_2: msgspec.Raw = _ABSENT
    data_2: msgspec.Raw = _ABSENT
    messages: msgspec.Raw = _ABSENT


_decode = msgspec.json.Decoder(_Spans).decode


def peek_at(body: bytes) -> Peek:
    """Raises `msgspec.ValidationError` if it is no object, and `ValueError` if it is no JSON."""
    spans = _spans(body)
    # /inference/v1/generate has its `n` there.
    inner = bytes(spans.sampling_params)
    inner_n = _spans(inner).n if inner.startswith(b"{") else _ABSENT
    fields = (spans.model, spans.n, spans.request_id, spans.vllm_xargs)
    model, n, request_id, xargs = map(_build, fields)
    prompts = _count(spans.prompt) + _count(spans.prompt_embeds)
    lists = (spans.input, spans.texts, spans.documents, spans.items, spans.text_2, spans.data_2)
    prompts = max(1, prompts, *map(_count, filter(len, (*lists, spans.messages))))
    return Peek(
        model, n, request_id, xargs, prompts, _build(spans.previous_response_id), _build(inner_n)
    )


def _spans(text: bytes) -> _Spans:
    try:
        return _decode(text)
    except msgspec.DecodeError:
        strict = bytearray(text)
    for lax, stand_in in _STAND_INS.items():
        strict = strict.replace(lax, stand_in) if lax in strict else strict
    spans = _decode(strict)
    memoryview(strict)[:] = text  # The spans are views, and now show what was sent.
    return spans


def _build(span: msgspec.Raw, *, inner: bool = False) -> Any:
    if not (text := bytes(span)):
        return None
    if len(text) > json_limits.PIECE and text.startswith((b"[", b"{")):
        # Too large to build: a stand-in, with the one member that we read.
        length = _spans(text).num_speculative_tokens if text[:1] == b"{" else _ABSENT
        return {LENGTH: _build(length, inner=True)} if len(length) and not inner else [None]
    return json.loads(text.decode())


def _count(span: msgspec.Raw) -> int:
    """A string is one prompt, and so is a list of token ids."""
    if _LIST_OF_PROMPTS.match(view := memoryview(span)):
        return json_limits.items(bytes(span))
    return int(bytes(view[:4]) not in (b"", b"null"))
