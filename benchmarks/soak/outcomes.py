"""Requests whose right answer is known, and what became of them."""

import collections
import json
import random
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx

from tests import tiny

ROUTE = "/v1/completions"
RIGHT = "right answer"
ERROR_EVENT = "error event in a stream"
Body = dict[str, Any]
EngineCounters = collections.Counter[str]


def question(number: int, **fields: Any) -> Body:
    dice = random.Random(number)
    prompt = tiny.ALPHABET * 2 + dice.choice(tiny.ALPHABET)
    return {"prompt": prompt, "max_tokens": dice.randint(1, 16), "temperature": 0, **fields}


def judge(body: Body, status: int, headers: Mapping[str, str], text: str) -> str:
    """Raises unless that is the right answer or a well-formed error."""
    if status != 200:
        error = json.loads(text)["error"]
        assert error["message"], text
        assert status != 503 or "Retry-After" in headers, f"no Retry-After: {text}"
        return f"{status} {error['code']}"
    events = [text]
    if body.get("stream"):
        text = text.replace(": paused\n\n", "")
        *events, done, rest = (event.removeprefix("data: ") for event in text.split("\n\n"))
        assert (done, rest) == ("[DONE]", ""), text
    parts = [json.loads(event) for event in events]
    if "error" in parts[-1]:
        assert parts[-1]["error"]["message"], text
        return ERROR_EVENT
    answer = "".join(part["choices"][0]["text"] for part in parts)
    assert answer == tiny.greedy_text(body["prompt"], body["max_tokens"]), text[:1000]
    return RIGHT


def ask(
    http: httpx.Client,
    body: Body,
    headers: Mapping[str, str] | None = None,
    content: Iterable[bytes] | None = None,
) -> str:
    """`content` is the body as it is sent, with members that leave the answer as it is."""
    try:
        response = http.post(ROUTE, content=content or json.dumps(body), headers=headers)
    except httpx.TransportError as error:
        return type(error).__name__
    return judge(body, response.status_code, response.headers, response.text)


def at_once(count: int, client: Callable[[int], str]) -> EngineCounters:
    with ThreadPoolExecutor(count) as pool:
        return EngineCounters(pool.map(client, range(count)))


def only(tally: EngineCounters, *allowed: str) -> str:
    """The tally in words. Raises if it has any other outcome."""
    words = ", ".join(f"{count:,} × {outcome}" for outcome, count in tally.most_common())
    assert tally.keys() <= set(allowed), words
    return words
