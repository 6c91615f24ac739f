"""Has the target answer the prompts, in an engine that stores each answer's hidden states."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

from pydantic import TypeAdapter

from draftgate.errors import ConfigError, DraftgateError
from draftgate.measuring.client import Body, Client, Refused, in_streams
from draftgate.measuring.progress import Ticker, duration, say
from draftgate.measuring.requests import Defaults, has_chat_template, to_body
from draftgate.messages.training import PROBES_FILE, SAMPLE, Outcome, Probe
from draftgate.prompts.records import Prompt
from draftgate.training.extraction import ENGINE

_UNSOUND = (
    "vLLM gives hidden states that are zero or not finite. If --dtype is float16, try bfloat16. "
    "Otherwise the fault is in this vLLM's code for the model: try another version"
)
_PROBES = ("The capital of", "def main():", "1, 2, 3, 4, 5,", "Once upon a time")
_PROBE_TOKENS = 16
_WRITE_SECONDS = 300
_FEWEST_SAMPLES = 20
# Up to here a fault is a prompt's, and past it the target's.
_MOST_FAULTS, _MOST_FAULTS_SHARE = 10, 0.2
_LEFT_OUT = {
    "refused": "prompts were refused",
    "failed": "prompts failed in vLLM",
    "unsound": "answers had broken hidden states",
    "empty": "answers were too short to learn from",
}


async def probe(client: Client, samples: Path, layers: Path, first: int) -> None:
    """Keeps a few answers with vLLM's likeliest tokens. They are numbered from `first`."""

    async def ask(place: int) -> Probe:
        body = {"prompt": _PROBES[place], "max_tokens": _PROBE_TOKENS, "temperature": 0}
        body |= {"ignore_eos": True} | _marks(number := first + place)
        output = await client.generate(body, logprobs=True)
        if (outcome := await _stored(client, samples, number)) != "safetensors":
            raise ConfigError(_UNSOUND)
        file = (samples / f"{number}.{outcome}").replace(layers / f"probe-{place}")
        return Probe(sample=file.name, top_logprobs=output.top_logprobs)

    probes = await in_streams(len(_PROBES), ask, range(len(_PROBES)))
    (layers / PROBES_FILE).write_bytes(TypeAdapter(list[Probe]).dump_json(probes))


def _marks(number: int) -> Body:
    return {
        "request_id": f"{SAMPLE}-{number}",
        "kv_transfer_params": {"include_output_tokens": True},
    }


async def _stored(client: Client, folder: Path, number: int) -> str:
    """The outcome of an answered request, once the engine has written it."""
    answered, files = time.monotonic(), [folder / f"{number}.{end}" for end in get_args(Outcome)]
    while not (file := next(filter(Path.exists, files), None)):
        await asyncio.sleep(0.1)
        if time.monotonic() > answered + 5:
            await client.assert_undisturbed(ENGINE)
        if time.monotonic() > answered + _WRITE_SECONDS:
            raise DraftgateError(f"the engine stored no hidden states in {folder}. See its log")
    return file.suffix[1:]


class Answering:
    """Goes on from the samples that `folder` holds, until all are there or the cap is reached."""

    def __init__(self, prompts: list[Prompt], defaults: Defaults, folder: Path) -> None:
        self._prompts, self._defaults, self._folder = prompts, defaults, folder
        for stale in folder.glob("*"):
            # Those past the last prompt are probes.
            if stale.suffix != ".safetensors" or int(stale.stem) >= len(prompts):
                stale.unlink()
        self._outcomes: dict[int, str] = {
            int(file.stem): file.suffix[1:] for file in folder.glob("[0-9]*.safetensors")
        }
        self._resumed = self._begun = len(self._outcomes)
        self._faults = 0
        self._full = False
        self._ticker = Ticker()

    async def run(self, client: Client, streams: int, *, undrafted: bool = False) -> list[str]:
        """Gives notes on the prompts that were left out."""
        limit = {"vllm_xargs": {"num_speculative_tokens": 0}} if undrafted else {}
        has_template, began = await has_chat_template(client), time.monotonic()
        todo = (number for number in range(len(self._prompts)) if number not in self._outcomes)

        async def stream(numbers: Iterator[int]) -> None:
            while not self._full and (number := next(numbers, None)) is not None:
                self._begun += 1
                body = to_body(self._prompts[number], self._defaults, has_template) | limit
                self._outcomes[number] = await self._answer(client, number, body)
                self._full |= self._outcomes[number] == "full"
                self._report(time.monotonic() - began, streams)

        await in_streams(streams, stream, [todo] * streams)
        if self._faults:
            await client.assert_undisturbed(ENGINE)
        return self._conclude()

    async def _answer(self, client: Client, number: int, body: Body) -> str:
        try:
            room = await client.room(body)
            body["max_tokens"] = max(1, min(body["max_tokens"], room))
            await client.answer(body | _marks(number))
        except DraftgateError as error:
            failure = "refused" if isinstance(error, Refused) else "failed"
            # Not for the report, since it may quote the prompt.
            if failure not in self._outcomes.values():
                say(f"Left out {self._prompts[number].place}: {error}")
            if failure == "failed":
                self._count_fault(error)
            return failure
        if (outcome := await _stored(client, self._folder, number)) == "unsound":
            self._count_fault(ConfigError(_UNSOUND))
        return outcome

    def _count_fault(self, error: DraftgateError) -> None:
        self._faults += 1
        if self._faults > max(_MOST_FAULTS, _MOST_FAULTS_SHARE * self._begun):
            raise error

    def _report(self, seconds: float, streams: int) -> None:
        done, total = len(self._outcomes), len(self._prompts)
        # Until the first wave is through, the pace is unknown.
        if (fresh := done - self._resumed) >= streams:
            left = duration(seconds / fresh * (total - done))
            self._ticker.say(f"Answered {done} of {total} prompts, about {left} left")

    def _conclude(self) -> list[str]:
        counts, total = Counter(self._outcomes.values()), len(self._prompts)
        examples = {outcome: number for number, outcome in reversed(self._outcomes.items())}
        notes = [
            f"{counts[outcome]} {words}, such as {self._prompts[examples[outcome]].place}."
            for outcome, words in _LEFT_OUT.items()
            if counts[outcome]
        ]
        if self._full:
            notes.append(
                f"The cap on disk was reached after {counts['safetensors']} of {total} prompts. "
                "Raise --max-disk-gb to train on more."
            )
        if counts["safetensors"] < _FEWEST_SAMPLES:
            for file in self._folder.glob("*"):
                file.unlink()  # They would bind the folder to these prompts.
            found = f"only {counts['safetensors']} answers can be trained on."
            raise ConfigError(" ".join([found, *notes, "Give more or other prompts"]))
        return notes
