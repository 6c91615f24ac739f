"""The scheduler mixin, which sets each step's proposal length and learns from what came of it.

It leans on parts of vLLM that are no public interface, and an exception in a scheduler kills the
engine. So each hook runs vLLM's own method unguarded and ours guarded, and a fault in ours leaves
a fixed length.
"""

import logging
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from draftgate.engine.length import readings
from draftgate.engine.length.readings import Batch, Decoding
from draftgate.engine.length.skipping import Skipping
from draftgate.engine.length.steps import count_step, count_whole_requests, without_copies
from draftgate.engine.lookup.copying import Copying, Plan
from draftgate.engine.lookup.rows import Rows, by_source
from draftgate.engine.patches.apply import apply
from draftgate.engine.updates.turns import MendingBudget, Turn
from draftgate.messages.steering import LengthReport, LengthSettings
from draftgate.messages.updates import BASE
from draftgate.speculation.controller import Controller
from draftgate.speculation.counters import Counters
from draftgate.speculation.gain import Reading
from draftgate.speculation.lookup.policy import Timing
from draftgate.speculation.setting import AUTO, Length, offered, opening
from draftgate.speculation.step import Step

logger = logging.getLogger("vllm.draftgate")


class _Flight(NamedTuple):
    """A step that has been scheduled and has not ended."""

    output: object
    """vLLM's own, by which its end is known."""
    batch: Batch
    began: float
    length: int
    settled: bool
    """Whether all its drafts were made under `length`."""
    held: bool
    """Whether the drafter does the same after it as after the step before."""
    mending: float
    """The share of its tokens that are computed again, to mend a cached prompt."""
    next_length: int
    drafted: Plan | None
    plan: Plan | None
    """The lookup's for the step's own drafts, and for those that are made after it."""


class Steering:
    """Our state in a scheduler. It stands in for vLLM's table of length by batch size."""

    def __init__(self, scheduler: Any, plan: LengthSettings, clock: Callable[[], float]) -> None:
        self._scheduler, self._plan, self._clock = scheduler, plan, clock
        self._longest: int = scheduler.num_spec_tokens
        self._fixed = plan.start if plan.candidates else self._longest
        self._auto = self._steerable = self._cuts = False
        self._controller: Controller | None = None
        self._fault: str | None = None
        self._limits: dict[str, int] = {}
        self._flights: deque[_Flight] = deque(maxlen=64)
        self._lengths = deque([self._fixed], maxlen=1)
        self._chosen = self._fixed
        self._skipping = Skipping(scheduler, self.guard)
        self._action = self._skipping.action
        self._ended, self._counting = 0.0, True
        self._counts = Counters()
        self._copying = Copying(scheduler, plan)
        self._plans: deque[Plan | None] = deque([None], maxlen=1)
        self._width = self._fixed
        self._turn: Turn | None = None
        self._revision, self._mending = BASE, MendingBudget()
        apply("length_control", self._take_over)

    def guard(self, hook: Callable[..., Any], *args: Any) -> Any:
        try:
            return hook(*args)
        except Exception as error:
            if self._fault is None:
                logger.exception("The proposal length is fixed from now on")
                self._fault = f"{type(error).__name__}: {error}"
            self._skipping.stop("the length control failed")
            self._copying.stop("the length control failed")
            if self._auto:
                self._auto, self._fixed = False, self._plan.start
            return None

    def _take_over(self) -> None:
        plan = self._plan
        if not plan.candidates:
            return
        self._fixed = self._longest
        if not (layout := readings.layout(self._scheduler)):
            return
        self._scheduler.dynamic_sd_lookup = self
        self._lengths = deque([plan.start] * layout.lag, maxlen=layout.lag)
        self._plans = deque([None] * layout.lag, maxlen=layout.lag)
        self._fixed, self._steerable, self._cuts = plan.start, True, layout.cuts
        if AUTO in offered(plan.candidates):
            first = opening(plan.candidates, plan.start)
            self._controller = Controller(plan.candidates, first, layout.lag)
            self._auto = plan.auto

    def __getitem__(self, requests: int) -> int:
        self._chosen, self._width = self.guard(self._choose, requests) or (self._fixed,) * 2
        return self._longest if self._cuts else self._width

    def _choose(self, requests: int) -> tuple[int, int]:
        """The drafter's length, and the step's, which a lookup can raise."""
        if self._auto and self._turn:
            length = self._skipping.steer(self._turn.length, self._turn.length, None)
        elif controller := self._auto and self._controller:
            asked = controller.choose(requests, not self._skipping.resting)
            length = self._skipping.steer(asked, controller.current, controller.challenger)
        else:
            length = self._skipping.steer(self._fixed, self._fixed, None)
        return length, self._copying.choose(requests, length, is_auto=self._auto)

    def change(self, length: Length) -> str | None:
        """Returns the reason if the change cannot apply."""
        if not self._steerable:
            return "this engine's proposal length cannot change while it runs"
        if length == AUTO:
            if self._fault or not self._controller:
                return f"`auto` is off until the engine restarts: {self._fault or 'one candidate'}"
            self._auto = True
        elif length in self._plan.candidates:
            self._auto, self._fixed = False, length
        else:
            return f"{length} is not one of the candidate lengths {list(self._plan.candidates)}"
        if self._turn and self._turn.length != self._trial_length():
            self._turn = Turn(self._trial_length(), len(self._scheduler.running))
        return None

    def prepare_turns(self) -> str | None:
        """Gives the reason if heads cannot be compared."""
        if self._fault or not self._counting:
            return "the length control failed"
        return self._skipping.watch_cache()

    def begin_turn(self, revision: str, *, on_trial: bool) -> None:
        """The head has those weights from the next step on."""
        length, is_other = self._trial_length(), revision != self._revision
        if is_other or on_trial:  # Each turn of a trial starts alike.
            self._skipping.weights_changed()
        if self._controller and not on_trial and (is_other or self._turn):
            self._controller.start_afresh(length)
        self._revision = revision
        self._turn = Turn(length, len(self._scheduler.running)) if on_trial else None
        has_none = not self._steerable or self._skipping.obstacle
        self._skipping.own_budget = self._mending.is_left if on_trial or has_none else None

    def turn_facts(self) -> dict[str, int]:
        return self._turn.facts if self._turn else {"length": self._trial_length()}

    def _trial_length(self) -> int:
        """Both heads draft at one length, also where `auto` had given up drafting."""
        if not (controller := self._auto and self._controller):
            return self._fixed
        held = self._turn.length if self._turn else 0
        first = opening(self._plan.candidates, self._plan.start)
        return held or controller.current or controller.challenger() or first

    def report(self) -> LengthReport:
        controller = self._controller if self._auto else None
        return LengthReport(
            setting=AUTO if controller else self._fixed,
            current=self._current(controller),
            steerable=self._steerable,
            fault=self._fault,
            stays_off=bool(controller and controller.stays_off),
            seconds=self._controller.seconds if self._controller else 0.0,
            plain_seconds=self._controller.plain_seconds if self._controller else 0.0,
            counting=self._counting,
            counts=self._counts,
            lookup=self._copying.state(self._auto),
            unskippable=self._skipping.obstacle if 0 in self._plan.candidates else None,
            lacks_kv_room=self._skipping.lacks_kv_room,
        )

    def _current(self, controller: Controller | None) -> int:
        if self._turn:
            return self._turn.length
        return controller.current if controller else self._fixed

    def admit(self, request: Any) -> None:
        self._copying.admit(request)
        self._skipping.admit(request)
        self._limits.pop(request.request_id, None)
        limit = readings.request_limit(request) if self._plan.per_request else None
        if limit is not None and limit < self._longest:
            self._limits[request.request_id] = limit

    def cut_drafts(self) -> None:
        # Always a new list: under async scheduling all requests share one.
        if self._cuts and self._width < self._longest:
            for request in self._scheduler.running:
                if not self._copying.is_copied(request.request_id):
                    request.spec_token_ids = request.spec_token_ids[: self._width]
        for request_id, limit in list(self._limits.items()):
            if request := self._scheduler.requests.get(request_id):
                request.spec_token_ids = request.spec_token_ids[:limit]
            else:
                del self._limits[request_id]

    def scheduled(self, output: Any) -> None:
        if not self._steerable and (requests := len(output.num_scheduled_tokens)):
            length = output.num_spec_tokens_to_schedule
            self._copying.choose(requests, length, is_auto=False)
        # First: a skipped drafter fills a step's length only on this order.
        self._copying.scheduled(output)
        skipping = self._skipping
        mending = skipping.scheduled(output) if self._steerable else skipping.follow(output)
        if self._turn:
            self._turn.finish(output.finished_req_ids)
        if not (batch := readings.batch(output)).sizes:
            return
        chosen = self._chosen if self._steerable else output.num_spec_tokens_to_schedule
        length = self._lengths[0]
        settled = self._lengths.count(length) == len(self._lengths)
        held = chosen == length and self._action == self._skipping.action
        plans = self._plans[0], self._copying.plan
        self._flights.append(
            _Flight(output, batch, self._clock(), length, settled, held, mending, chosen, *plans)
        )
        self._lengths.append(chosen)
        self._plans.append(self._copying.plan)
        self._action = self._skipping.action

    def replace_drafts(self, drafts: Any) -> None:
        self._copying.replace(drafts.req_ids, drafts.draft_token_ids)

    def tell_clients(self, outputs: Any) -> None:
        self._copying.tell_clients(outputs)

    def decoding(self, output: Any, result: Any) -> Decoding:
        return readings.decoding(output, result, self._scheduler.requests)

    def ended(self, output: Any, decoding: Decoding | None, result: Any) -> None:
        if not self._counting or not readings.batch(output).sizes:
            return
        self._counting = False  # until this step has been counted
        if decoding is None:
            return
        while (flight := self._flights.popleft()).output is not output:
            pass
        rows = self._copying.ended(flight.batch, decoding, result, flight.drafted, flight.plan)
        counts = by_source(flight.batch, decoding, rows)
        self._counts += counts + self._allowed(flight.length, decoding.ids)
        self._counting = True
        seconds = self._seconds_of(flight)
        self._mending.spend(flight.mending, seconds)
        if self._turn:
            self._turn.count(flight.batch, decoding, rows, self._skipping.holed)
        if self._steerable:
            step = self._step(flight, decoding, result, rows, seconds)
            self._skipping.ended(step, self._learn(step, flight))

    def _allowed(self, length: int, ids: list[str]) -> Counters:
        """Only the scheduler knows the length that each request had."""
        allowed = length * len(ids)
        if self._limits:
            allowed = sum(min(length, self._limits.get(key, length)) for key in ids)
        return Counters(allowed_draft_tokens=allowed)

    def _step(
        self, flight: _Flight, decoding: Decoding, result: Any, rows: Rows | None, seconds: float
    ) -> Step:
        skipping, batch, report = self._skipping, flight.batch, readings.worker_report(result)
        step = count_step(batch, decoding, flight.length, seconds, flight.held)
        drafter = skipping.drafter_seconds(batch, flight.next_length, report)
        if rows and (policy := self._copying.policy) and self._auto:
            verified = step.draft_tokens / step.requests
            timing = Timing(step.requests, verified, step.prefill, step.seconds, drafter or 0.0)
            if flight.held and flight.settled and drafter is not None:
                policy.timed(timing, flight.length)
            step = without_copies(step, rows, timing, policy)
        step.upkeep, step.mending = skipping.upkeep(batch, drafter), flight.mending
        if skipping.undecided and readings.has_sampled(result):
            skipping.begin(report)
        if step.length and (holed := skipping.holed):
            step.whole_requests = count_whole_requests(batch, decoding, step, holed, rows)
        return step

    def _seconds_of(self, flight: _Flight) -> float:
        """Steps overlap under async scheduling, so a step costs the gap between two ends."""
        began, self._ended = self._ended, self._clock()
        if not flight.batch.continues:
            began = max(began, flight.began)
        return self._ended - began

    def _learn(self, step: Step, flight: _Flight) -> Reading:
        if self._auto and self._controller and flight.settled:
            return self._controller.observe(step)
        return Reading(step.seconds)


if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


class SteeredScheduler(_Base):  # type: ignore[misc]
    """Goes ahead of vLLM's `Scheduler` or `AsyncScheduler`."""

    def __init__(
        self,
        *args: Any,
        plan: LengthSettings,
        clock: Callable[[], float] = time.perf_counter,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.steering = Steering(self, plan, clock)

    def add_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        self.steering.guard(self.steering.admit, request)
        return super().add_request(request, *args, **kwargs)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        self.steering.guard(self.steering.cut_drafts)
        output = super().schedule(*args, **kwargs)
        self.steering.guard(self.steering.scheduled, output)
        return output

    def update_from_output(self, output: Any, result: Any, *args: Any, **kwargs: Any) -> Any:
        decoding = self.steering.guard(self.steering.decoding, output, result)
        outputs = super().update_from_output(output, result, *args, **kwargs)
        self.steering.guard(self.steering.ended, output, decoding, result)
        self.steering.guard(self.steering.tell_clients, outputs)
        return outputs

    def update_draft_token_ids(self, drafts: Any, *args: Any, **kwargs: Any) -> Any:
        # Before vLLM's, which cuts them to what a schema allows.
        self.steering.guard(self.steering.replace_drafts, drafts)
        return super().update_draft_token_ids(drafts, *args, **kwargs)
