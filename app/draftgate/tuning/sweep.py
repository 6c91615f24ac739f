"""Measures the baseline, each drafter, and then the winner's config, one engine at a time."""

import json
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

from draftgate.config.schema import NONE, Config
from draftgate.errors import DraftgateError
from draftgate.measuring import load, verification
from draftgate.measuring.client import Client, State
from draftgate.measuring.progress import duration, say
from draftgate.measuring.requests import DEFAULT_MAX_TOKENS, Defaults, Request, screen, take
from draftgate.measuring.served import log_path, served
from draftgate.messages.variables import MARK
from draftgate.prompts.records import Prompt
from draftgate.speculation.setting import AUTO, Length
from draftgate.supervisor.engine import canary
from draftgate.tuning import confirmation
from draftgate.tuning.arms import for_confirmation, for_sweep
from draftgate.tuning.folder import Folder, FolderError, Reference
from draftgate.tuning.ranking import label
from draftgate.tuning.results import SUFFIX_CACHE, Arm, Results, Workload

# Warming takes about as long as this many measurements at the highest concurrency.
_MEASUREMENTS = 10
COLD_NOTE = (
    "Drafting from other requests' outputs was turned off, since every prompt is measured and none "
    "is left to warm it on. Repetitive traffic may gain more: give more prompts."
)

_WARM_UP_TOKENS = 8


def warm_note(count: int) -> str:
    return f"It drafts from its answers to {count} other prompts. More traffic may add to its gain."


def unmeasured(requests: list[Request], workload: Workload) -> list[Request]:
    """Those that ask nothing that is measured, or that `auto` learns from."""
    asked = {
        _question(request)
        for size in workload.sizes
        for repeat in range(-1, workload.repeats)
        for request in load.batch(requests, size, repeat)
    }
    return [request for request in reversed(requests) if _question(request) not in asked]


def most(workload: Workload) -> int:
    return _MEASUREMENTS * max(size.requests for size in workload.sizes)


async def warm(client: Client, requests: list[Request], workload: Workload) -> None:
    longest = max(size.max_tokens for size in workload.sizes)
    marked = [r.limited(longest, request_id=f"{MARK}-{n}") for n, r in enumerate(requests)]
    await load.send(client, marked, max(workload.concurrency))


def _question(request: Request) -> str:
    return json.dumps(request.body.get("messages") or request.body.get("prompt"), sort_keys=True)


class VersionChanged(DraftgateError):
    exit_status = 2


class Sweep:
    """Fills in `results`, and saves them after every measurement."""

    def __init__(
        self,
        config: Config,
        prompts: list[Prompt],
        scope: verification.Scope,
        results: Results,
        folder: Folder,
        spare: Sequence[Prompt],
    ) -> None:
        self._config = config
        self._spare = list(spare)
        self._prompts = prompts
        self._scope = scope
        self._results = results
        self._folder = folder
        self._workload = workload = results.workload
        max_tokens = workload.max_tokens or DEFAULT_MAX_TOKENS
        self._defaults = Defaults(workload.raw, workload.temperature, max_tokens)
        self._reference = folder.reference()
        self._began = time.monotonic() - results.seconds
        # A drafter with no lengths has yet to start.
        self._waiting = [arm for arm in results.arms if results.missing(arm) or not arm.lengths]
        unfinished = self._waiting or confirmation.pending(results)
        if unfinished and not self._reference and results.baseline not in self._waiting:
            self._waiting.insert(0, results.baseline)

    def run(self) -> None:
        while self._waiting:
            arm = self._waiting[0]
            self._plan_warming(arm)
            self._in_engine(arm, for_sweep(self._config, arm), self._folder.logs, self._run_arm)
            del self._waiting[0]
        if not confirmation.finalists(self._results):
            say("No drafter is recommended, so there is no config to confirm.")
        while finalist := confirmation.pending(self._results):
            arm = finalist.arm
            if arm not in self._results.confirmations:
                self._results.confirmations.append(arm)
            say(f"Confirming {label(arm.name, finalist.length)}, as its config will be written.")
            config = for_confirmation(self._config, arm, finalist.choice)
            self._in_engine(arm, config, self._folder.confirmation_logs, self._confirm)

    def _plan_warming(self, arm: Arm) -> None:
        """An arm that has begun goes on as it began."""
        wanted = arm.method == "suffix" and arm.speculative_config.get(SUFFIX_CACHE) != 0
        if wanted and not arm.measurements:
            on_offer = len(self._spare or self._unmeasured())
            arm.warmed_on = min(on_offer, most(self._workload))
            arm.notes.append(warm_note(arm.warmed_on) if on_offer else COLD_NOTE)

    def _unmeasured(self) -> list[Request]:
        assert self._reference  # The baseline runs first.
        requests = self._reference.screening.requests(self._prompts, self._defaults)
        return unmeasured(requests, self._workload)

    async def _warm_memory(self, arm: Arm, client: Client) -> None:
        if not arm.warmed_on:
            return
        say(f"{arm.name}: answering {arm.warmed_on} other prompts, to draft from")
        if spare := self._spare[: arm.warmed_on]:
            requests = (await screen(client, spare, self._defaults)).requests(spare, self._defaults)
        else:
            requests = self._unmeasured()[: arm.warmed_on]
        await warm(client, requests, self._workload)

    def _in_engine(
        self,
        arm: Arm,
        config: Config,
        logs: Path,
        job: Callable[[Arm, float, Client], Awaitable[None]],
    ) -> None:
        arm.error = None
        say(f"{arm.name}: starting the engine (log: {log_path(logs, arm.name)})")
        try:
            served(config, logs, partial(job, arm, time.monotonic()))
        except DraftgateError as error:
            if arm.name == NONE or isinstance(error, FolderError | VersionChanged):
                raise
            arm.error = str(error)
            say(f"{arm.name} failed, and the run goes on without it: {error}")
        self._save()

    async def _run_arm(self, arm: Arm, launched: float, client: Client) -> None:
        await self._read_engine(arm, client)
        await self._warm_memory(arm, client)

        def announce(scenario: str) -> None:
            say(f"{arm.name}: output check, {scenario}")

        if self._reference is None:
            screening = await screen(client, self._prompts, self._defaults)
            for note in screening.notes:
                say(note)
            requests = screening.requests(self._prompts, self._defaults)
            recordings = await verification.record(client, requests, self._scope, announce)
            self._reference = Reference(screening, recordings)
            self._folder.save_reference(self._reference)
            self._results.notes = screening.notes
        requests = self._reference.screening.requests(self._prompts, self._defaults)

        if arm.name != NONE and arm.verification is None:
            recordings, tolerance = self._reference.recordings, self._workload.tolerance
            arm.verification = await verification.replay(client, recordings, tolerance, announce)
            await client.assert_undisturbed(arm.name)
        if self._results.missing(arm):
            say(f"{arm.name}: warming up")
            await self._warm_up(arm, client, requests)
            await self._measure(arm, client, requests, time.monotonic() - launched)
        if (now := (await client.state()).warnings) == canary.withdrawn(now):
            arm.notes = canary.withdrawn(arm.notes)

    async def _confirm(self, arm: Arm, launched: float, client: Client) -> None:
        self._require_same_vllm(await client.state())
        assert self._reference  # The baseline has run, if it had to.
        requests = self._reference.screening.requests(self._prompts, self._defaults)
        await self._warm_memory(arm, client)
        say(f"{arm.name}: warming up")
        # No output check has gone before, so even `auto` finds the engine cold.
        for streams in self._workload.concurrency:
            await _short_wave(client, requests, streams)
        if AUTO in arm.lengths:
            await self._teach_auto(client, requests)
        await self._measure(arm, client, requests, time.monotonic() - launched)

    def _require_same_vllm(self, state: State) -> None:
        version = state.vllm_version or "unknown"
        if (earlier := self._results.software.setdefault("vllm", version)) != version:
            raise VersionChanged(
                f"{self._folder.path} holds a run on vLLM {earlier}, and this is {version}. "
                "Choose another --out"
            )

    async def _read_engine(self, arm: Arm, client: Client) -> None:
        state = await client.state()
        self._require_same_vllm(state)
        if arm.name == NONE:
            return
        if not state.candidate_lengths:
            arm.lengths, arm.candidates = [state.num_speculative_tokens], []
            arm.notes.append("Its length cannot change live, so only one length is measured.")
        else:
            arm.candidates = state.candidate_lengths
            arm.lengths = [*(length for length in arm.candidates if length), AUTO]
        fresh = [w for w in state.warnings if not any(note in w for note in arm.notes)]
        arm.notes = list(dict.fromkeys([*arm.notes, *fresh]))

    async def _warm_up(self, arm: Arm, client: Client, requests: list[Request]) -> None:
        workload = self._workload
        if not workload.sizes:
            workload.sizes = [
                await load.calibrate(
                    client, requests, streams, workload.seconds, workload.max_tokens
                )
                for streams in workload.concurrency
            ]
            return
        for length in arm.lengths:
            await self._set_length(arm, client, length)
            if length == AUTO:
                await self._teach_auto(client, requests)
            else:
                for streams in workload.concurrency[: 1 if AUTO in arm.lengths else None]:
                    await _short_wave(client, requests, streams)

    async def _teach_auto(self, client: Client, requests: list[Request]) -> None:
        """It learns each batch size apart, and here from prompts that are not measured next."""
        for size in self._workload.sizes:
            await load.send(client, load.batch(requests, size, -1), size.concurrency)

    async def _measure(
        self, arm: Arm, client: Client, requests: list[Request], preparation: float
    ) -> None:
        results = self._results
        # The sweep's arms wait in line, and a confirmation comes when none is left.
        ahead = [*self._waiting, confirmation.foreseen()] if self._waiting else [arm]
        sizes = {size.concurrency: size for size in self._workload.sizes}
        for repeat, length, concurrency in shuffled(results.missing(arm), arm.name):
            await self._set_length(arm, client, length)
            measurement = await load.measure(client, requests, sizes[concurrency], length, repeat)
            await client.assert_undisturbed(arm.name)
            arm.measurements.append(measurement)
            self._save()
            done = results.measurement_count
            total = done + sum(len(results.missing(each)) for each in ahead)
            left = duration(seconds_left(results, ahead, preparation))
            say(
                f"[{done}/{total}] {label(arm.name, length)}, concurrency {concurrency}: "
                f"{measurement.tokens_per_second:.1f} tokens/s, about {left} left"
            )

    async def _set_length(self, arm: Arm, client: Client, length: Length) -> None:
        # An engine that is measured at one setting starts with it.
        if len(arm.lengths) > 1:
            await client.set_length(length)

    def _save(self) -> None:
        self._results.seconds = time.monotonic() - self._began
        self._folder.save(self._results)


async def _short_wave(client: Client, requests: list[Request], streams: int) -> None:
    wave = [request.limited(_WARM_UP_TOKENS) for request in take(requests, 0, streams)]
    await load.send(client, wave, streams)


def shuffled(todo: list[tuple[int, Length, int]], seed: str) -> list[tuple[int, Length, int]]:
    """Repeat after repeat, each in an order of its own, so that drift favours no length."""
    order = random.Random(seed).sample(todo, len(todo))
    return sorted(order, key=lambda trial: trial[0])


def seconds_left(results: Results, arms: list[Arm], preparation: float) -> float:
    """For `arms`, the first of them running. Each later one takes `preparation` to get ready."""
    left = preparation * (len(arms) - 1)
    for arm in arms:
        for size in results.workload.sizes:
            taken = [m.seconds for m in arm.measurements if m.concurrency == size.concurrency]
            count = sum(concurrency == size.concurrency for *_, concurrency in results.missing(arm))
            left += count * fmean(taken or [size.expected_seconds])
    return left
