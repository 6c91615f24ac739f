"""A damaged line of captured traffic is skipped and counted, and costs no other line."""

import json
from pathlib import Path
from unittest import mock

from draftgate.capture.records import CHAT, COMPLETIONS, ROUTES, SETTINGS, VERSION_KEY
from draftgate.prompts import captured
from draftgate.prompts.sample import load_sample
from fuzz import assert_ours, stretch
from fuzz.prompts import assert_usable


def _line(url: str, adapter: str | None = None, **body: object) -> bytes:
    record = {VERSION_KEY: 1, "served_model": "m", "adapter": adapter, "url": url, "body": body}
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"


_GOOD = _line(COMPLETIONS, prompt="good")
_TURNS = [{"role": "user", "content": "q"}]
SEEDS = [
    _line(CHAT, messages=_TURNS, max_completion_tokens="20", stop=["x"]),
    _line(COMPLETIONS, "lora", prompt=["a", "b"], max_tokens=2.0) + _line(COMPLETIONS, prompt=[1]),
    _line(CHAT, messages=_TURNS, tools=0).replace(b":0", b":~3[~~19~~3]~"),
    *(_line(route, messages=_TURNS) for route in ROUTES),
]
WORDS = [
    *(f'"{key}":'.encode() for key in (*SETTINGS, "prompt", "messages")),
    *(b"null", b"true", b"NaN", b"1e999", b"[]", b"{}", b"\\ud800", b'""'),
]


def check(data: bytes, folder: Path) -> None:
    file = folder / "traffic.jsonl"
    file.write_bytes(_GOOD + stretch(data) + b"\n" + _GOOD)
    # The real conversion is vLLM's, in a process of its own.
    with mock.patch.object(captured, "as_chats", lambda requests, _: [b for _, b in requests]):
        sample = load_sample(file, captured.Audience(("m",), ("lora",)), size=10**6)
    assert_usable(sample)
    assert sum(prompt.content == "good" for prompt in sample.prompts) >= 2
    for note in sample.notes:
        assert_ours(ValueError(note))
