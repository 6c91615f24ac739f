"""Keeps one engine's head in step with a folder of revisions, and runs the trials."""

import asyncio
import contextlib
import logging
import random
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

import aiohttp

from draftgate.drafters.revisions.folder import order
from draftgate.drafters.revisions.state import Event, State
from draftgate.errors import DraftgateError
from draftgate.messages.updates import BASE, HeadReport
from draftgate.speculation.trial import Trial, Verdict, turn_is_over
from draftgate.supervisor.updates.loader import Asleep, Loader, NotLoaded
from draftgate.supervisor.updates.store import Store

log = logging.getLogger(__name__)

_LOOK_SECONDS, _TRIAL_LOOK_SECONDS = 1.0, 0.5
_PAUSES_IN_A_TURN = 100
"""A turn lasts this many times as long as the switch before it held up the engine."""
_QUIET_SECONDS = 5
_WORDS: dict[Verdict, str] = {
    "kept": "is kept",
    "worse": "is worse, and is dropped",
    "no_better": "is not clearly better, and is dropped",
}


class UnknownRevision(DraftgateError):
    pass


@dataclass
class Running:
    """A trial that is under way."""

    revision: str
    length: int
    trial: Trial = field(default_factory=lambda: Trial(random.Random()))
    shortest_until: float = 0.0
    drafts: int = 0
    drafted_at: float = field(default_factory=time.monotonic)

    @property
    def waiting(self) -> str | None:
        if not self.length:
            return "the proposal length is set to 0"
        return (
            "there is too little traffic"
            if time.monotonic() > self.drafted_at + _QUIET_SECONDS
            else None
        )


class Rollout:
    def __init__(
        self, name: str, store: Store, loader: Loader, own: str | None, counts: Counter[str]
    ) -> None:
        """`own` is the revision that the engine started with, if its checkpoint is one."""
        self.store, self.loader = store, loader
        self.serving = BASE
        self.published: float | None = None
        self.running: Running | None = None
        self.trouble: str | None = None
        self._name, self._own, self._counts = name, own, counts
        self._lock = asyncio.Lock()
        self._unsettled = False

    @property
    def revisions(self) -> list[str]:
        return [name for name in self.store.published if name != self._own]

    async def start(self) -> None:
        """Loads the kept revision. Raises `Unsupported`."""
        await self.loader.order("serve", BASE)
        await self._look(may_try=False)
        self._adopt(self.serving)

    async def follow(self) -> None:
        """Until cancelled."""
        while True:
            await asyncio.sleep(_TRIAL_LOOK_SECONDS if self.running else _LOOK_SECONDS)
            await self._look(may_try=True)

    async def select(self, revision: str | None, pin: bool | None) -> None:
        """An operator's choice. Raises `DraftgateError`, and then nothing has changed."""
        async with self._lock:
            await self.store.refresh()
            revision = BASE if revision is not None and revision == self._own else revision
            if revision not in (None, BASE, self.serving, *self.revisions):
                choices = ", ".join([BASE, *self.revisions])
                raise UnknownRevision(f"There is no such revision. The choices: {choices}.")
            if revision is not None or pin:
                await self._end_trial()
                await self._serve(revision or self.serving)
            serving, present = self.serving, self.revisions
            event = Event(
                revision=serving, result="pinned" if pin else "selected" if revision else "unpinned"
            )

            def change(state: State) -> None:
                # Or the revision that the operator has just left would be tried at once.
                state.note(event, present if revision else (), present)
                state.pinned = bool(pin)
                state.serving = serving if revision or pin else state.serving

            await self.store.change(change)
            log.info("%s: an operator has %s revision %s", self._name, event.result, serving)

    async def _look(self, *, may_try: bool) -> None:
        async with self._lock:
            try:
                await self._step(may_try=may_try)
                self.trouble = None
            except Asleep:
                pass
            except Exception as error:
                # Serving goes on whatever the folder does, and a lost engine has its own watch.
                trouble = f"`updates` is held up: {error}"
                is_known = isinstance(error, OSError | DraftgateError | aiohttp.ClientError)
                if trouble != self.trouble and not is_known:
                    log.exception("%s: a fault in draftgate's handling of revisions", self._name)
                self.trouble = trouble
                with contextlib.suppress(Exception):
                    await self._end_trial()

    async def _step(self, *, may_try: bool) -> None:
        await self.store.refresh()
        state, present = self.store.state, self.revisions
        open_ones = [name for name in present if name not in (*state.judged, self.serving)]
        for name in self.loader.failures.keys() - {*open_ones, state.serving}:
            del self.loader.failures[name]
        is_moot = self.running and (state.pinned or self.running.revision not in open_ones)
        if is_moot or (self._unsettled and not self.running):
            await self._end_trial()
        await self._take_kept(state, present)
        if self.running:
            await self._advance(self.running)
        elif may_try and not state.pinned:
            # Replicas try the same one. Otherwise the newest, which has learned from the latest.
            open_ones.sort(key=lambda each: (each == state.trying, order(each)), reverse=True)
            for name in open_ones:
                if await self.loader.is_due(name) and await self._begin(name):
                    break

    async def _take_kept(self, state: State, present: list[str]) -> None:
        """What another replica or an operator has chosen, or else the last before it that loads."""
        for name in (BASE if each == self._own else each for each in state.fallbacks):
            if name == self.serving:
                return
            if name == BASE or (name in present and await self.loader.is_due(name)):
                await self._end_trial()
                with contextlib.suppress(NotLoaded):
                    await self._serve(name)
                    return

    async def _serve(self, revision: str) -> None:
        if revision != self.serving:
            await self._load("serve", revision)
            self._adopt(revision)
            log.info("%s: revision %s serves", self._name, revision)

    def _adopt(self, revision: str) -> None:
        self.serving, self._unsettled = revision, False
        self.published = self.store.published.get(
            (self._own or "") if revision == BASE else revision
        )

    async def _load(self, verb: Literal["try", "serve"], revision: str) -> HeadReport:
        self._unsettled = True  # Until it is known which weights every rank has.
        try:
            return await self.loader.load(verb, revision, self.serving)
        except NotLoaded:
            self._counts["failed"] += 1
            raise

    async def _begin(self, revision: str) -> bool:
        try:
            report = await self._load("try", revision)
        except NotLoaded:
            return False
        self.running = Running(revision, report.length)
        log.info("%s: trying revision %s against %s", self._name, revision, self.serving)
        if self.store.state.trying != revision:  # So that the trainer does not prune it.
            await self.store.change(lambda state: setattr(state, "trying", revision))
        return True

    async def _advance(self, running: Running) -> None:
        report, now = await self.loader.order("report"), time.monotonic()
        if report.drafts != running.drafts:
            running.drafts, running.drafted_at = report.drafts, now
        if report.length != running.length:  # An operator has changed it.
            running = self.running = Running(running.revision, report.length)
        elif now < running.shortest_until or not turn_is_over(
            report.drafts, report.finished, report.running
        ):
            return
        elif verdict := running.trial.end_turn(report.accepted, report.drafts):
            await self._conclude(running, verdict)
            return
        report = await self.loader.order(
            "try", running.revision if running.trial.is_new else self.serving
        )
        running.drafts, running.shortest_until = 0, now + _PAUSES_IN_A_TURN * report.seconds

    async def _conclude(self, running: Running, verdict: Verdict) -> None:
        name, present, before = running.revision, self.revisions, self.store.state.serving
        old, new = running.trial.rates or (0, 0)
        event = Event(
            revision=name,
            result=verdict,
            against=self.serving,
            old_accepted=old,
            new_accepted=new,
            length=running.length,
            pairs=running.trial.pairs,
        )

        def change(state: State) -> None:
            if state.pinned or state.serving != before or name in state.judged:
                return  # Another replica, or an operator, was first.
            state.note(event, (each for each in present if order(each) <= order(name)), present)
            state.serving = name if verdict == "kept" else state.serving

        await self.store.change(change)
        winner = name if self.store.state.serving == name else self.serving
        self.running = None
        await self.loader.order("serve", winner)
        if winner == name:
            self._adopt(name)
        self._counts[verdict] += 1
        log.info(
            "%s: revision %s %s: %.2f accepted tokens a step, against %.2f",
            *(self._name, name, _WORDS[verdict], new, old),
        )

    async def _end_trial(self) -> None:
        if self.running:
            log.info(
                "%s: the trial of %s ends here with no result", self._name, self.running.revision
            )
        self.running = None
        if self._unsettled:
            await self.loader.order("serve", self.serving)
            self._unsettled = False
