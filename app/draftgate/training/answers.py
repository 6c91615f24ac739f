"""Has the target answer the prompts, in an engine that stores each answer's hidden states."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

from draftgate.config.schema import Config, Drafter, only_model
from draftgate.errors import ConfigError, DraftgateError
from draftgate.measuring.client import Body, Client, Refused, in_streams
from draftgate.measuring.progress import Ticker, duration, say
from draftgate.measuring.requests import Defaults, has_chat_template, to_body
from draftgate.messages.training import SAMPLE, Extraction, Outcome
from draftgate.prompts.records import Prompt
from draftgate.training.head_spec import HeadSpec

ENGINE = "hidden-states"
NO_STATES = (
    "A head is trained on them, so this target cannot have one. Try `--drafter ngram` or `suffix`, "
    "or a small model of its family as a draft model"
)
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


def extracting(
    config: Config, spec: HeadSpec, folder: Path, window: int, room: int, undrafted: bool
) -> Config:
    """The config with vLLM's extraction in place of any drafter."""
    name, model = only_model(config)
    wanted = [*spec.taps, spec.depth]
    layers = sorted(set(wanted))
    extraction = Extraction(
        folder=str(folder),
        columns=[layers.index(layer) for layer in wanted],
        window=window,
        room=room // int(model.engine.get("data_parallel_size", 1)),
    )
    connector = {
        "kv_connector": "SampleConnector",
        "kv_connector_module_path": "draftgate.engine.hidden_states",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": extraction.model_dump(),
    }
    drafter = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": layers}},
    }
    changes = {
        "drafter": ENGINE,
        "drafters": {ENGINE: Drafter.model_validate(drafter)},
        # A quantised cache would quantise the hidden states, which pass through it.
        "engine": {**model.engine, "kv_transfer_config": connector, "kv_cache_dtype": "auto"},
        "per_request_length": undrafted,
    }
    return config.model_copy(update={"models": {name: model.model_copy(update=changes)}})


class Answering:
    """Goes on from the samples that `folder` holds, until all are there or the cap is reached."""

    def __init__(self, prompts: list[Prompt], defaults: Defaults, folder: Path) -> None:
        self._prompts, self._defaults, self._folder = prompts, defaults, folder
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
        for stale in self._folder.glob("*"):
            if stale.suffix != ".safetensors":
                stale.unlink()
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
            marks = {"request_id": f"{SAMPLE}-{number}"}
            await client.answer(
                body | marks | {"kv_transfer_params": {"include_output_tokens": True}}
            )
        except DraftgateError as error:
            failure = "refused" if isinstance(error, Refused) else "failed"
            # Not for the report, since it may quote the prompt.
            if failure not in self._outcomes.values():
                say(f"Left out {self._prompts[number].place}: {error}")
            if failure == "failed":
                self._count_fault(error)
            return failure
        answered = time.monotonic()
        while not (outcome := self._written(number)):
            await asyncio.sleep(0.1)
            if time.monotonic() > answered + 5:
                await client.assert_undisturbed(ENGINE)
            if time.monotonic() > answered + _WRITE_SECONDS:
                raise DraftgateError(
                    f"the engine stored no hidden states in {self._folder}. If it spans nodes, "
                    "they must all see that folder"
                )
        if outcome == "unsound":
            self._count_fault(ConfigError(f"vLLM gives broken hidden states for it. {NO_STATES}"))
        return outcome

    def _count_fault(self, error: DraftgateError) -> None:
        self._faults += 1
        if self._faults > max(_MOST_FAULTS, _MOST_FAULTS_SHARE * self._begun):
            raise error

    def _written(self, number: int) -> str | None:
        files = (self._folder / f"{number}.{outcome}" for outcome in get_args(Outcome))
        return next((file.suffix[1:] for file in files if file.exists()), None)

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
