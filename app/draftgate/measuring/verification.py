"""Records outputs with no drafter, and replays the same requests with one."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import partial

from draftgate.errors import DraftgateError
from draftgate.measuring.client import Body, Client, Output, Refused, in_streams
from draftgate.measuring.comparison import compare, shared_length
from draftgate.measuring.measurements import Difference, Scenario, Verification
from draftgate.measuring.requests import Request, take
from draftgate.speculation.setting import AUTO, Length, offered

ALONE, CONCURRENT, WARM_CACHE, STOP_STRINGS, JSON_SCHEMA, SEEDED = (
    "alone",
    "concurrent",
    "warm prefix cache",
    "stop strings",
    "JSON schema",
    "seeded sampling",
)
LOOKUP, PREDICTION = "lookup", "prediction"
"""These two are named after the source of drafts that they try."""

# Logprobs are reported before penalties and biases, so with those the margin would mislead.
_GREEDY = {"temperature": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_SAMPLING = ("top_p", "top_k", "min_p", "seed", "logit_bias")
_OTHER_GRAMMARS = ("tools", "tool_choice", "structured_outputs", "stop", "ignore_eos")
_SCHEMA = {
    "type": "object",
    "properties": {
        "answer": {"type": "string"},
        "keywords": {"type": "array", "items": {"type": "string"}},
        "confidence": {"type": "integer"},
    },
    "required": ["answer", "keywords", "confidence"],
    "additionalProperties": False,
}
_PREAMBLE = "This note is the same in every request, and has no bearing on the task below. "
_CONTEXT_TOKENS = 12


@dataclass(frozen=True)
class Scope:
    streams: int
    max_tokens: int
    seconds: float
    """After this long, a scenario takes no further prompts."""


@dataclass(frozen=True)
class Case:
    request: Request
    expected: Output


@dataclass
class Recording:
    """One scenario with no drafter. The requests of a wave are sent together."""

    name: str
    waves: list[list[Case]] = field(default_factory=list)
    note: str | None = None


async def record(
    client: Client, requests: list[Request], scope: Scope, announce: Callable[[str], None]
) -> list[Recording]:
    greedy = [
        _without(request, _SAMPLING).limited(scope.max_tokens, **_GREEDY) for request in requests
    ]

    async def scenario(name: str, pool: list[Request], streams: int, fill: bool) -> Recording:
        announce(name)
        recording = Recording(name, note=None if pool else "Skipped: no prompt suits it.")
        deadline = time.monotonic() + scope.seconds
        for start in range(0, len(pool), streams):
            wave = take(pool, start, streams if fill else min(streams, len(pool) - start))
            try:
                outputs = await _run(client, name, wave, logprobs=True)
            except Refused as error:
                if name in (ALONE, CONCURRENT):
                    raise
                recording.note = f"Skipped: the model refuses it with no drafter too: {error}"
                break
            recording.waves.append([Case(*pair) for pair in zip(wave, outputs, strict=True)])
            if time.monotonic() > deadline:
                break
        return recording

    alone = await scenario(ALONE, greedy, 1, fill=False)
    concurrent = await scenario(CONCURRENT, greedy, scope.streams, fill=True)
    stopping = {c.request.place: _with_stop(c) for wave in concurrent.waves for c in wave}
    pools = {
        WARM_CACHE: await _with_preamble(client, greedy),
        STOP_STRINGS: [request for request in stopping.values() if request],
        JSON_SCHEMA: [_with_schema(request) for request in greedy],
        SEEDED: [r.limited(r.room, temperature=1, seed=seed) for seed, r in enumerate(greedy)],
        LOOKUP: [_with_answer(case) for wave in alone.waves for case in wave],
    }
    rest = [await scenario(name, pool, scope.streams, fill=False) for name, pool in pools.items()]
    predicted = [[_with_prediction(case) for case in wave] for wave in concurrent.waves[:1]]
    return [alone, concurrent, *rest, Recording(PREDICTION, predicted)]


async def replay(
    client: Client, recordings: list[Recording], tolerance: float, announce: Callable[[str], None]
) -> Verification:
    state = await client.state()
    length: Length = state.num_speculative_tokens
    if state.candidate_lengths:
        # `auto` might settle on 0 and prove nothing. The longest proposal reaches every position.
        await client.set_length(length := max(state.candidate_lengths))
    scenarios = []
    for recording in recordings:
        announce(recording.name)
        scenario = Scenario(name=recording.name, note=recording.note)
        scenarios.append(scenario)
        try:
            if recording.name in (LOOKUP, PREDICTION) and AUTO in offered(state.candidate_lengths):
                # Only `auto` copies by default, and beyond the longest candidate.
                await client.set_length(AUTO if recording.name == LOOKUP else length)
            await _replay(client, recording, tolerance, scenario)
            await client.assert_undisturbed(state.drafter)
        except DraftgateError as error:
            scenario.error = str(error)
            if not isinstance(error, Refused):
                break
    passed = all(scenario.passed for scenario in scenarios)
    return Verification(length=length, tolerance=tolerance, passed=passed, scenarios=scenarios)


async def _replay(client: Client, recording: Recording, tolerance: float, found: Scenario) -> None:
    before = await client.metrics()
    for wave in recording.waves:
        outputs = await _run(client, recording.name, [c.request for c in wave], logprobs=False)
        for case, got in zip(wave, outputs, strict=True):
            found.requests += 1
            found.tokens_compared += shared_length(case.expected.tokens, got.tokens)
            if recording.name == SEEDED:
                difference = await _compare_draws(client, case, got, tolerance)
            else:
                difference = compare(case.request.place, case.expected, got, tolerance)
            if difference:
                found.differences.append(await _spelt(client, difference, case.expected))
    after = await client.metrics()
    counts = after.counters - before.counters
    found.draft_tokens = counts.draft_tokens
    copied = counts.by_source.get(recording.name)
    if found.requests and copied and not copied.draft_tokens:
        found.note = f"No draft came from a {recording.name} here, so this shows little."
    elif found.requests and not found.draft_tokens:
        found.note = "The drafter proposed nothing here, so this shows little."
    elif found.requests and recording.name == WARM_CACHE and after.cache_hits == before.cache_hits:
        found.note = "The prefix cache was never hit: it is off, or the context is too short."


async def _compare_draws(
    client: Client, case: Case, got: Output, tolerance: float
) -> Difference | None:
    """Logprobs do not show how close a draw was. It was a tie if a small bias turns it."""
    expected = case.expected.tokens
    at = shared_length(expected, got.tokens)
    if at == min(len(expected), len(got.tokens)):
        return compare(case.request.place, case.expected, got, tolerance)
    nudged = case.request.limited(at + 1, logit_bias={str(expected[at]): tolerance})
    again = await client.generate(nudged.body, logprobs=False)
    # Where the bias has turned an earlier draw, this one cannot be told.
    stands = shared_length(expected, again.tokens) == at
    return Difference(
        verdict="divergence" if stands else "tie",
        prompt=case.request.place,
        position=at,
        expected=str(expected[at]),
        got=str(got.tokens[at]),
        is_draw=True,
    )


async def _run(client: Client, name: str, wave: list[Request], *, logprobs: bool) -> list[Output]:
    async def generate(request: Request, logprobs: bool) -> Output:
        try:
            return await client.generate(request.body, logprobs=logprobs)
        except DraftgateError as error:
            raise type(error)(f"the prompt at {request.place}: {error}") from error

    if name == WARM_CACHE:
        # The first request then finds its whole prompt cached, and the others their preamble.
        await generate(wave[0].limited(1), False)
    work: Callable[[Request], Awaitable[Output]] = partial(generate, logprobs=logprobs)
    return await in_streams(len(wave), work, wave)


async def _spelt(client: Client, difference: Difference, expected: Output) -> Difference:
    if difference.margin is None and not difference.is_draw:
        return difference
    words = {
        "before": await client.spell(expected.tokens[: difference.position][-_CONTEXT_TOKENS:]),
        "expected": await client.spell([int(difference.expected)]),
        "got": await client.spell([int(difference.got)]),
    }
    return difference.model_copy(update=words)


def _without(request: Request, keys: tuple[str, ...]) -> Request:
    return replace(request, body={k: v for k, v in request.body.items() if k not in keys})


def _with_stop(case: Case) -> Request | None:
    """Stops at text from the middle of the answer, where a proposal is likely to straddle it."""
    middle = len(case.expected.text) // 2
    stop = case.expected.text[middle : middle + 8]
    return case.request.limited(case.request.room, stop=[stop]) if stop.strip() else None


def _with_answer(case: Case) -> Request:
    """With its own answer before the prompt, so that there is something to copy."""
    request, cost = case.request, 2 * len(case.expected.tokens) + 8
    if request.room - cost < request.body["max_tokens"]:
        return request
    return Request(request.place, _prefixed(request.body, case.expected.text), request.room - cost)


def _with_prediction(case: Case) -> Case:
    """The answer less a piece of its middle, so that drafts are both accepted and rejected."""
    text = case.expected.text
    content = text[: len(text) // 2] + text[len(text) * 5 // 8 :]
    body = {**case.request.body, "prediction": {"type": "content", "content": content}}
    return Case(replace(case.request, body=body), case.expected)


def _with_schema(request: Request) -> Request:
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": _SCHEMA}}
    return _without(request, _OTHER_GRAMMARS).limited(request.room, response_format=wanted)


async def _with_preamble(client: Client, requests: list[Request]) -> list[Request]:
    """Only whole blocks are cached, and EAGLE-like methods recompute the last: fill two."""
    block = (await client.metrics()).block_size
    once, twice = [await client.room({"prompt": _PREAMBLE * count}) for count in (1, 2)]
    copies = 2 * block // (once - twice) + 1
    cost = (copies + 1) * (once - twice)
    return [
        Request(request.place, _prefixed(request.body, _PREAMBLE * copies), request.room - cost)
        if request.room - cost >= request.body["max_tokens"]
        else request
        for request in requests
    ]


def _prefixed(body: Body, preamble: str) -> Body:
    if "prompt" in body:
        return {**body, "prompt": f"{preamble}\n\n{body['prompt']}"}
    first, *rest = body["messages"]
    content = first.get("content") or ""
    if isinstance(content, str):
        content = f"{preamble}\n\n{content}"
    else:
        content = [{"type": "text", "text": preamble}, *content]
    return {**body, "messages": [{**first, "content": content}, *rest]}
