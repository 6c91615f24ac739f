"""The engine process's side of the proposal length: sets it up, reads it and changes it."""

import argparse
import os
import time
from collections import deque
from typing import Any

from draftgate.engine.length.graph_sizes import graph_table
from draftgate.engine.length.obstacles import TABLE_KEY, find_copy_obstacle, find_obstacle
from draftgate.engine.patches import graphs
from draftgate.messages.launch import Launch, LengthState, LookupState
from draftgate.messages.steering import SETTINGS_VARIABLE, UTILITY, LengthReport, LengthSettings
from draftgate.messages.updates import UTILITY as HEAD_UTILITY
from draftgate.messages.updates import HeadOrder, HeadReport, combined
from draftgate.speculation.counters import Counters, ratio
from draftgate.speculation.setting import AUTO, Length

SCHEDULER = "draftgate.engine.length.scheduler.build"
LARGEST_BATCH = 2048
"""No default of vLLM's `max_num_seqs` is larger."""
ADVICE = (
    "`auto` has kept this drafter at length 0, or gained next to nothing from it, nearly all the "
    "time. It still holds memory. Select the drafter `none`, or `ngram` if answers copy "
    "from prompts"
)
NO_KV_ROOM = (
    "the drafter is off, and cannot be tried again until the KV cache has room for a second copy "
    "of the prompt that requests share, or no request uses it. More KV cache would end the wait"
)
UNSKIPPED = (
    "the drafter runs even at length 0, because {}. So `auto` can be slower than no drafter, and "
    "the gain ratio reads high: `draftgate tune` measures the true gain"
)


class LengthControl:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._plan: LengthSettings | None = None
        self._core: Any = None
        self._length, self._lookup = 0, LookupState()
        self._notes: list[str] = []
        self._times: deque[tuple[float, float, float]] = deque()

    def prepare(self, args: argparse.Namespace) -> None:
        """Puts the length into vLLM's arguments, with our scheduler wherever it has work."""
        speculation = self._launch.speculation
        if speculation is None:
            return
        config = args.speculative_config = dict(args.speculative_config or {})
        setting = speculation.setting
        plan = self._unless_obstructed(
            LengthSettings(
                candidates=setting.steered,
                start=setting.start,
                auto=setting.auto,
                per_request=self._launch.per_request_length,
                lookup=speculation.lookup,
                is_lookup=not speculation.learned,
                lookup_length=speculation.lookup_length,
                no_copies=speculation.no_copies or find_copy_obstacle(args),
                updates=bool(speculation.updates),
            ),
            args,
        )
        self._lookup = LookupState(reason=plan.no_copies)
        if plan.no_copies or not plan.candidates:
            plan = plan.model_copy(update={"lookup_length": 0})
        if plan.no_copies and speculation.lookup:
            self._notes.append(f"`lookup` does not apply: {plan.no_copies}")
        if plan.candidates:
            largest = getattr(args, "max_num_seqs", None) or LARGEST_BATCH
            config[TABLE_KEY] = graph_table(plan.lengths, largest)
            self._notes += graphs.prepare(args, plan.lengths, setting.default)
            if largest < len(plan.lengths) and not args.enforce_eager:
                self._notes.append(
                    f"with max_num_seqs {largest}, only that many of the candidate lengths are "
                    "sure of captured graphs, the longest first. Raise it, or declare fewer"
                )
        if (length := plan.lengths[-1] if plan.candidates else setting.fixed) is not None:
            config["num_speculative_tokens"] = length
        if plan.candidates or plan.per_request or plan.updates or not plan.no_copies:
            self._plan = plan
            args.scheduler_cls = SCHEDULER
            os.environ[SETTINGS_VARIABLE] = plan.model_dump_json()

    def _unless_obstructed(self, plan: LengthSettings, args: argparse.Namespace) -> LengthSettings:
        """What is left of it in this set-up. Notes what is not."""
        if not (obstacle := find_obstacle(args)):
            return plan
        if plan.candidates:
            what = "`auto`" if plan.auto else "`candidate_lengths`"
            self._notes.append(f"{what} does not apply: {obstacle.reason}")
        if plan.per_request and not obstacle.allows_limits:
            self._notes.append(f"`per_request_length` does not apply: {obstacle.reason}")
        if not obstacle.allows_limits:
            return LengthSettings(no_copies=plan.no_copies or obstacle.reason)
        lookup = plan.auto if plan.lookup is None else plan.lookup
        return plan.model_copy(
            update={"candidates": (), "start": 0, "auto": False, "lookup": lookup}
        )

    @property
    def takes_predictions(self) -> bool:
        return bool(self._core and self._plan and not self._plan.no_copies)

    async def attach(self, engine: Any) -> None:
        """Takes the running `AsyncLLM`."""
        drafter = engine.vllm_config.speculative_config
        self._length = (drafter.num_speculative_tokens or 0) if drafter else 0
        if self._plan is None:
            return
        self._core = engine.engine_core
        try:
            reports = await self._call(None)
        except Exception as error:
            self._core = None
            self._notes.append(f"the proposal length cannot be read or set: {error}")
            self._lookup = LookupState(reason="the scheduler does not answer")
            return
        if self._plan.candidates and not all(report.steerable for report in reports):
            self._notes.append("the proposal length is fixed: vLLM cannot vary it in this set-up")
        self._gain(reports)

    async def read(self) -> tuple[LengthState, Counters | None]:
        """The state, and our scheduler's counts, where it keeps them."""
        if self._plan is None or self._core is None:
            length, notes = self._length, tuple(self._notes)
            return LengthState(
                setting=length, current=length, notes=notes, lookup=self._lookup
            ), None
        reports = await self._call(None)
        busiest = max(reports, key=lambda report: report.seconds)
        notes = tuple(self._notes)
        if fault := next((report.fault for report in reports if report.fault), None):
            notes += (f"the length control failed, so the length is fixed: {fault}",)
        elif busiest.unskippable:
            notes += (UNSKIPPED.format(busiest.unskippable),)
        if busiest.lacks_kv_room:
            notes += (NO_KV_ROOM,)
        elif busiest.stays_off and self._launch.speculation and self._launch.speculation.learned:
            notes += (ADVICE,)
        gain = self._gain(reports)
        state = LengthState(
            setting=busiest.setting,
            candidates=self._plan.candidates if busiest.steerable else (),
            current=busiest.current,
            gain_ratio=gain if busiest.setting == AUTO else None,
            notes=notes,
            lookup=busiest.lookup,
        )
        if not all(report.counting for report in reports):
            return state, None
        return state, sum((report.counts for report in reports), Counters())

    async def set(self, length: Length) -> None:
        """Raises ValueError, with the reason, if the change cannot apply."""
        if self._core is None or not (self._plan and self._plan.candidates):
            raise ValueError("; ".join(self._notes) or "this engine has one fixed length")
        reports = await self._call(length)
        self._times.clear()
        self._gain(reports)

    async def order_head(self, order: HeadOrder) -> HeadReport:
        """Of all the data-parallel ranks together."""
        if self._core is None or not (self._plan and self._plan.updates):
            return HeadReport(obstacle=self._lookup.reason or "draftgate's scheduler is not in use")
        try:
            answers = await self._core.call_utility_all_async(HEAD_UTILITY, order.model_dump_json())
        except Exception as error:
            return HeadReport(error=str(error)[:400])
        return combined([HeadReport.model_validate_json(answer) for answer in answers])

    async def _call(self, length: Length | None) -> list[LengthReport]:
        """One report for each data-parallel rank."""
        answers = await self._core.call_utility_all_async(UTILITY, length)
        for refusal, _ in answers:
            if refusal:
                raise ValueError(refusal)
        return [LengthReport.model_validate_json(report) for _, report in answers]

    def _gain(self, reports: list[LengthReport]) -> float | None:
        now = time.monotonic()
        seconds = sum(report.seconds for report in reports)
        plain_seconds = sum(report.plain_seconds for report in reports)
        self._times.append((now, seconds, plain_seconds))
        while len(self._times) > 1 and self._times[1][0] <= now - self._launch.metrics_window:
            self._times.popleft()
        _, earlier, plain_earlier = self._times[0]
        return ratio(plain_seconds - plain_earlier, seconds - earlier)
