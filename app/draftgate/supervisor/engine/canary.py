"""A few concurrent prompts that warm an engine and show whether its drafter predicts anything."""

import asyncio
import io
import wave
from collections.abc import Collection
from typing import Any

import aiohttp

from draftgate.errors import DraftgateError
from draftgate.speculation.counters import Counters

PROMPTS = (
    "Write a Python function that returns the sum of a list of numbers.",
    "What is 12 times 14? Work it out step by step.",
    "Explain in plain words why the sky is blue.",
    "Repeat this three times: the tide comes in, the tide goes out, the tide comes in.",
)
HEADLINE = "DRAFTER ACCEPTS NEXT TO NOTHING"
_TOKENS = 24
_FEWEST_DRAFTS = 8
_POOR_RATE = 0.05
# A long block can have a low rate and still pay.
_POOR_LENGTH = 1.25


async def run(session: aiohttp.ClientSession, tasks: Collection[str]) -> None:
    """`tasks` are vLLM's names for what the model does."""
    if "generate" in tasks:
        # The last one samples, since sampling has kernels of its own to warm.
        temperatures = [0.0] * (len(PROMPTS) - 1) + [0.5]
        asked = [_ask(session, *pair) for pair in zip(PROMPTS, temperatures, strict=True)]
        asked.append(_warm_logprobs(session))
    elif "transcription" in tasks:
        asked = [_require_answer(session, "/v1/audio/transcriptions", data=_silence())]
    else:
        asked = [_require_answer(session, "/pooling", json={"input": PROMPTS})]
    for outcome in await asyncio.gather(*asked, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise DraftgateError(f"the first request failed: {outcome}") from outcome


async def _ask(session: aiohttp.ClientSession, prompt: str, temperature: float) -> None:
    sampling = {"max_tokens": _TOKENS, "temperature": temperature, "seed": 0}
    # Drafters are trained on chat, but a base model has no chat template.
    attempts: dict[str, dict[str, Any]] = {
        "/v1/chat/completions": {"messages": [{"role": "user", "content": prompt}]},
        "/v1/completions": {"prompt": prompt},
    }
    for route, body in attempts.items():
        async with session.post(route, json=body | sampling) as response:
            answer = await response.text()
            if response.status < 400:
                return
    # A 4xx is a working engine that dislikes this prompt: its context may be too short.
    if response.status >= 500:
        raise DraftgateError(f"status {response.status}, {answer[:300]}")


async def _require_answer(session: aiohttp.ClientSession, route: str, **body: Any) -> None:
    async with session.post(route, **body) as response:
        # 501 is a model for a task of its own.
        if response.status >= 500 and response.status != 501:
            raise DraftgateError(f"status {response.status}, {(await response.text())[:300]}")


def _silence() -> aiohttp.FormData:
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes(bytes(16_000))
    form = aiohttp.FormData({"max_completion_tokens": "4"})
    form.add_field("file", file.getvalue(), filename="silence.wav")
    return form


async def _warm_logprobs(session: aiohttp.ClientSession) -> None:
    """Where compiling is on, Model Runner V1 compiles their ranking on first use.

    The answer is not judged: a model may be set to refuse them.
    """
    body = {"prompt": "Hello", "max_tokens": 2, "temperature": 0, "logprobs": 1}
    async with session.post("/v1/completions", json=body) as response:
        await response.read()


def is_poor(counts: Counters) -> bool:
    rate, length = counts.acceptance_rate or 0, counts.mean_accepted_length or 1
    return counts.drafts >= _FEWEST_DRAFTS and rate < _POOR_RATE and length < _POOR_LENGTH


def withdrawn(warnings: list[str]) -> list[str]:
    """Without the canary's, for a drafter that has done better on real requests."""
    return [each for each in warnings if not each.startswith(HEADLINE)]


def warning(drafter: str, counts: Counters) -> str | None:
    """For a learned drafter: what to tell the operator if it accepted next to nothing."""
    if not is_poor(counts):
        return None
    return (
        f"{HEADLINE}: the target took {counts.accepted_tokens} of "
        f"{counts.draft_tokens} draft tokens from '{drafter}' on the canary prompts. A head that "
        "was trained on narrow traffic may, and this warning ends once it predicts yours. Any "
        "other will slow the model down. Likely causes: it was trained for another target or "
        "revision; it taps the wrong layers; its weights are missing or were quantised; the "
        "attention backend mishandles it in a batch. Run `draftgate check`, or select the drafter "
        "`none`"
    )
