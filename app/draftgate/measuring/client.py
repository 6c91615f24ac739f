"""Talks to one model of a running gateway."""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar
from urllib.parse import quote

import aiohttp
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from draftgate.errors import DraftgateError
from draftgate.speculation.counters import Counters
from draftgate.speculation.lookup.matches import SOURCES
from draftgate.speculation.setting import Length

TOP_LOGPROBS = 20
_PROMPT = (
    *("model", "prompt", "messages", "tools", "documents", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens"),
)
Body = dict[str, Any]
Item = TypeVar("Item")
Result = TypeVar("Result")


class Refused(DraftgateError):
    """The server found fault with a request, and is itself well."""


@dataclass(frozen=True)
class Timing:
    """Seconds from the sending of a request."""

    first_token: float
    end: float
    tokens: int


@dataclass(frozen=True)
class Output:
    tokens: list[int]
    text: str
    finish: str
    """`length`, `stop`, `tool_calls` or `stop string`."""
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    """The likeliest tokens at each position. Only the baseline is asked for them."""


@dataclass(frozen=True)
class State:
    """What a measurement needs of the model's entry in /admin/models."""

    drafter: str
    num_speculative_tokens: Length
    candidate_lengths: list[int]
    restarts: dict[str, int]
    vllm_version: str | None
    warnings: list[str]
    last_error: str | None


class Metrics:
    def __init__(self, exposition: str) -> None:
        self._samples: dict[str, list[Sample]] = defaultdict(list)
        for family in text_string_to_metric_families(exposition):
            for sample in family.samples:
                self._samples[sample.name].append(sample)

    @property
    def counters(self) -> Counters:
        counts: dict[str, Any] = {}
        for name in (counter.name for counter in fields(Counters)):
            samples = self._samples[f"draftgate_{name}_total"]
            if name.startswith("position_"):
                by_position = {int(s.labels["position"]): int(s.value) for s in samples}
                counts[name] = tuple(by_position[p] for p in sorted(by_position))
            elif name.startswith("source_"):
                by_source = {s.labels["source"]: int(s.value) for s in samples}
                counts[name] = tuple(by_source.get(source, 0) for source in SOURCES)
            else:
                counts[name] = int(sum(sample.value for sample in samples))
        return Counters(**counts)

    @property
    def cache_hits(self) -> float:
        return sum(sample.value for sample in self._samples["vllm:prefix_cache_hits_total"])

    @property
    def block_size(self) -> int:
        sizes = (s.labels.get("block_size", "") for s in self._samples["vllm:cache_config_info"])
        return max((int(size) for size in sizes if size.isdigit()), default=16)


class Client:
    def __init__(self, session: aiohttp.ClientSession, model: str) -> None:
        self._session = session
        self._model = model

    async def state(self) -> State:
        (entry,) = (await self._json("GET", "/admin/models"))["models"]
        return State(**{key.name: entry[key.name] for key in fields(State)})

    async def assert_undisturbed(self, drafter: str) -> None:
        """After a crash the gateway serves on, perhaps without the drafter."""
        state = await self.state()
        if state.drafter != drafter or any(state.restarts.values()):
            raise DraftgateError(f"the engine was restarted: {state.last_error or 'see its log'}")

    async def set_length(self, length: Length) -> None:
        route = f"/admin/models/{quote(self._model, safe='')}/drafter"
        await self._json("PUT", route, {"num_speculative_tokens": length})

    async def metrics(self) -> Metrics:
        async with self._request("GET", "/metrics") as response:
            return Metrics(await response.text())

    async def room(self, body: Body) -> int:
        """The tokens that the context has left after this prompt."""
        prompt = {key: body[key] for key in _PROMPT if key in body}
        if effort := body.get("reasoning_effort"):  # That route has no field for it.
            own = prompt.get("chat_template_kwargs") or {}
            prompt["chat_template_kwargs"] = {"reasoning_effort": effort} | own
        answer = await self._json("POST", "/tokenize", prompt)
        return int(answer["max_model_len"] - answer["count"])

    async def spell(self, tokens: list[int]) -> str:
        return str((await self._json("POST", "/detokenize", {"tokens": tokens}))["prompt"])

    async def time(self, body: Body, progress: Callable[[int], None] | None = None) -> Timing:
        """Streams one request. `progress` is told its tokens so far, as they come.

        Without it only the end is parsed, which keeps this process out of the timing.
        """
        usage = {"include_usage": True, "continuous_usage_stats": progress is not None}
        body = {**body, "stream": True, "stream_options": usage}
        start, first, tail = time.perf_counter(), 0.0, b""
        async with self._request("POST", _route(body), body) as response:
            async for chunk in response.content.iter_any():
                if not first and b"data:" in chunk:
                    first = time.perf_counter() - start
                tail = tail[-8192:] + chunk
                if progress and (so_far := _tokens(_last_event(tail))):
                    progress(so_far)
        end = time.perf_counter() - start
        if (tokens := _tokens(event := _last_event(tail))) is None:
            raise DraftgateError(f"a stream ended early: {_message(event) or 'nothing was sent'}")
        return Timing(first, end, tokens)

    async def answer(self, body: Body) -> None:
        await self._json("POST", _route(body), body)

    async def generate(self, body: Body, *, logprobs: bool) -> Output:
        body = {**body, "return_token_ids": True}
        if logprobs:
            chat = {"logprobs": True, "top_logprobs": TOP_LOGPROBS}
            body |= chat if "messages" in body else {"logprobs": TOP_LOGPROBS}
            body["return_tokens_as_token_ids"] = True
        choice = (await self._json("POST", _route(body), body))["choices"][0]
        at_string = isinstance(choice.get("stop_reason"), str)
        return Output(
            tokens=choice["token_ids"],
            text=_text(choice),
            finish="stop string" if at_string else choice["finish_reason"],
            top_logprobs=_top_logprobs(choice["logprobs"]) if logprobs else [],
        )

    async def _json(self, method: str, route: str, body: Body | None = None) -> Any:
        async with self._request(method, route, body) as response:
            return await response.json()

    @asynccontextmanager
    async def _request(
        self, method: str, route: str, body: Body | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(method, route, json=body) as response:
                if not response.ok:
                    kind = Refused if response.status < 500 else DraftgateError
                    cause = _message(await response.read())
                    raise kind(f"{route} answered {response.status}: {cause}")
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise DraftgateError(f"{route} failed: {error or type(error).__name__}") from error


@asynccontextmanager
async def connect(url: str, admin_key: str, model: str) -> AsyncIterator[Client]:
    async with aiohttp.ClientSession(
        url,
        headers={"Authorization": f"Bearer {admin_key}"},
        # A reused connection may be one that the server is just closing.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        # The gateway's watchdog ends a request that stalls.
        timeout=aiohttp.ClientTimeout(total=None),
    ) as session:
        yield Client(session, model)


async def in_streams(
    streams: int, work: Callable[[Item], Awaitable[Result]], items: Sequence[Item]
) -> list[Result]:
    """`work` for every item, `streams` at a time. The first failure cancels the rest."""
    slots = asyncio.Semaphore(streams)

    async def in_slot(item: Item) -> Result:
        async with slots:
            return await work(item)

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(in_slot(item)) for item in items]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


def _route(body: Body) -> str:
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def _last_event(stream: bytes) -> bytes:
    """The JSON of the last event that has some."""
    start = stream.rfind(b"\ndata: {") + 1
    line = stream[start:].partition(b"\n")[0]
    return line.removeprefix(b"data: ") if line.startswith(b"data: {") else b""


def _tokens(event: bytes) -> int | None:
    try:
        return int(json.loads(event)["usage"]["completion_tokens"])
    except (LookupError, TypeError, ValueError):
        return None


def _message(answer: bytes) -> str:
    try:
        return str(json.loads(answer)["error"]["message"])[:500]
    except (LookupError, TypeError, ValueError):
        return answer.decode(errors="replace").strip()[:500]


def _text(choice: Body) -> str:
    if (message := choice.get("message")) is None:
        return str(choice["text"])
    # A tool call's id is random, so only its function counts.
    calls = [json.dumps(call["function"]) for call in message.get("tool_calls") or ()]
    return "".join([message.get("reasoning") or "", message.get("content") or "", *calls])


def _top_logprobs(logprobs: Body) -> list[dict[int, float]]:
    if "content" in logprobs:
        places = [
            {entry["token"]: entry["logprob"] for entry in (place, *place["top_logprobs"])}
            for place in logprobs["content"]
        ]
    else:
        places = logprobs["top_logprobs"]
    return [{int(t.removeprefix("token_id:")): p for t, p in place.items()} for place in places]
