"""Any file is refused in our words or gives prompts, and what `json` or `csv` wrote comes back."""

import csv
import gzip
import io
import json
from pathlib import Path
from unittest import mock

from draftgate.errors import ConfigError
from draftgate.measuring.requests import as_sent
from draftgate.prompts import sample as reading
from draftgate.prompts.records import PROMPT_FIELDS
from draftgate.prompts.sample import Sample, load_prompts
from fuzz import assert_ours, stretch

# The first byte picks one of these, or else a round trip.
_NAMES = ("p.jsonl", "p.csv", "p.txt")
_CHAT = b'[{"role":"system","content":"s"},{"from":"human","value":"q"}]'
SEEDS = [
    b'\0{"prompt":"a","max_tokens":"1,000","top_p":0.5,"stop":["x"]}\n"b"\n// c\n' + _CHAT,
    b'\0{"data":[{"instruction":"a","input":"b"},{"turns":["c","d"]},{"messages":%b}]}' % _CHAT,
    b'\0{"url":"/v1/completions","body":{"prompt":["a"],"seed":~19~,"tools":~1[~~1]~}}',
    b'\0~1{"body":~{"text":"a","system":"s"}~1}~',
    b'\1Title\nPrompt;Max Tokens;stop\n"a\n""b""";5;["x"]\nc;;~1[~\n',
    b'\1messages\n"%b"\n' % _CHAT.replace(b'"', b'""'),
    b'\0{"question":[[{"role":"user","content":"q"}]],"function":[{"name":"f","parameters":{}}]}',
    b'\0{"call_type":"acompletion","messages":"{}","proxy_server_request":{"input":"a"}}',
    b'\0{"trace_id":"t","type":"GENERATION","input":"{\\"messages\\":[]}","max_tokens":"inf"}',
    b'\0{"request_body":{"input":{"messages":%b}},"request_path":"/v1/responses"}' % _CHAT,
    b'\0{"instruction":"a","history":[["b","c"]]}',
    b'\0[{"role":"user","content":[{"type":"text","value":"a"},{"type":"tool_call","value":{}}]}]',
    b"\2one\r\ntwo\n",
    b'\2```json\n{"prompts":["a","b"]}\n```\n',
    b"\2" + "prompt\ttemperature\né\t0,7\n".encode("utf-16"),
    b"\2" + gzip.compress(b'["a"]', mtime=0),
    b'\3a, "b"\0c\nd;e\0 f',
]
_KEYS = (
    *(*PROMPT_FIELDS, "role", "content", "system", "body", "top_k", "seed", "tools", "stop"),
    *("history", "type", "value", "trace_id", "request_body"),
)
WORDS = [
    *(key.encode() for key in _KEYS),
    *(f'"{key}":'.encode() for key in _KEYS),
    *(b"null", b"NaN", b"1e999", b"[]", b"{}", b"\\ud800", b"```", b"~4\n~", b"~4#~", b"~4,~"),
    *(char.encode() for char in "\ufeff\uffff\u2028²\x1a\x1e"),
]


def check(data: bytes, folder: Path) -> None:
    kind, content = (data or b"\0")[0] % (len(_NAMES) + 1), stretch(data[1:])
    if kind == len(_NAMES):
        _round_trip(content.decode(errors="ignore").split("\0"), folder)
        return
    file = folder / _NAMES[kind]
    file.write_bytes(content)
    try:
        # The real conversion is vLLM's, in a process of its own.
        with mock.patch.object(reading, "as_chats", lambda requests, _: [None] * len(requests)):
            prompts = reading.load_sample(file).prompts
    except ConfigError as error:
        assert_ours(error)
        assert str(file) in str(error)
        return
    assert_usable(Sample(file.name, len(prompts), prompts))


def assert_usable(sample: Sample) -> None:
    assert sample.prompts and sample.digest
    for prompt in sample.prompts:
        assert isinstance(prompt.content, str) or prompt.content
        assert json.dumps(as_sent(prompt, raw=False, temperature=0, max_tokens=None))


def _round_trip(texts: list[str], folder: Path) -> None:
    if not (texts := [text for text in texts if text.strip()]):
        return
    lines = (json.dumps({"prompt": text}, ensure_ascii=False) for text in texts)
    assert _read(folder / "p.jsonl", "\n".join(lines)) == texts
    for delimiter in ",;\t":
        table = io.StringIO()
        csv.writer(table, delimiter=delimiter).writerows([("id", "prompt"), *enumerate(texts)])
        # A cell loses its margins, and its line ends become \n.
        cells = [text.replace("\r\n", "\n").replace("\r", "\n").strip() for text in texts]
        assert _read(folder / "p.csv", table.getvalue()) == cells


def _read(file: Path, text: str) -> list[object]:
    file.write_bytes(text.encode())
    return [prompt.content for prompt in load_prompts(file)]
