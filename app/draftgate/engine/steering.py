"""The scheduler mixin, which sets each step's proposal length and counts what came of it.

It leans on parts of vLLM that are no public interface, and an exception in a scheduler kills the
engine. So each hook runs vLLM's own method unguarded and ours guarded, and a fault in ours leaves
a fixed length.
"""

import logging
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from draftgate.engine.skipping import Skipping
from draftgate.engine.steering_messages import Plan, Report
from draftgate.engine.steps import Decoding as Decoding
from draftgate.engine.steps import count_step, count_witnesses, decoding_requests
from draftgate.speculation.controller import Controller
from draftgate.speculation.gain import Reading
from draftgate.speculation.step import Step

REQUEST_KEY = "num_speculative_tokens"
# On vLLM's V1 runner the other methods can only draft their full length, so we cut their drafts.
V1_VARIABLE_METHODS = ("ngram", "eagle", "eagle3", "mtp", "draft_model")

logger = logging.getLogger("vllm.draftgate")


class _Flight(NamedTuple):
    """A step that has been scheduled and has not ended."""

    output: Any
    began: float
    length: int
    settled: bool
    """Whether all its drafts were made under `length`."""
    held: bool
    """Whether the drafter does the same after it as after the step before."""
    mending: float
    """The share of its tokens that are computed again, to mend a cached prompt."""


class Steering:
    """Our state in a scheduler. It stands in for vLLM's table of length by batch size."""

    def __init__(self, scheduler: Any, plan: Plan, clock: Callable[[], float]) -> None:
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
        self._order = self._skipping.order
        self._ended, self._counting = 0.0, True
        self._steps = self._tokens = self._allowed = 0
        self.guard(self._take_over)

    def guard(self, hook: Callable[..., Any], *args: Any) -> Any:
        try:
            return hook(*args)
        except Exception as error:
            if self._fault is None:
                logger.exception("The proposal length is fixed from now on")
                self._fault = f"{type(error).__name__}: {error}"
            self._skipping.stop("the length control failed")
            if self._auto:
                self._auto, self._fixed = False, self._plan.start
            return None

    def _take_over(self) -> None:
        scheduler, plan = self._scheduler, self._plan
        if not plan.candidates:
            return
        self._fixed = self._longest
        # Where vLLM has dropped the table, as it does for some layouts, a change is not safe.
        if scheduler.dynamic_sd_lookup is None:
            return
        scheduler.dynamic_sd_lookup = self
        config = scheduler.vllm_config
        drafter = config.speculative_config
        self._cuts = not getattr(config, "use_v2_model_runner", True) and (
            drafter.method not in V1_VARIABLE_METHODS or drafter.parallel_drafting
        )
        lag = config.parallel_config.pipeline_parallel_size
        self._lengths = deque([plan.start] * lag, maxlen=lag)
        self._fixed, self._steerable = plan.start, True
        if len(plan.candidates) > 1:
            opening = plan.start or next(length for length in plan.candidates if length)
            self._controller = Controller(plan.candidates, opening, lag)
            self._auto = plan.auto

    def __getitem__(self, requests: int) -> int:
        chosen = self.guard(self._choose, requests)
        self._chosen = self._fixed if chosen is None else chosen
        return self._longest if self._cuts else self._chosen

    def _choose(self, requests: int) -> int:
        if not (controller := self._auto and self._controller):
            return self._skipping.steer(self._fixed, self._fixed, None)
        length = controller.choose(requests, not self._skipping.resting)
        return self._skipping.steer(length, controller.current, controller.challenger)

    def change(self, length: int | Literal["auto"]) -> str | None:
        """Returns the reason if the change cannot apply."""
        if not self._steerable:
            return "this engine's proposal length cannot change while it runs"
        if length == "auto":
            if self._fault or not self._controller:
                return f"`auto` is off until the engine restarts: {self._fault or 'one candidate'}"
            self._auto = True
        elif length in self._plan.candidates:
            self._auto, self._fixed = False, length
        else:
            return f"{length} is not one of the candidate lengths {list(self._plan.candidates)}"
        return None

    def report(self) -> Report:
        controller = self._controller if self._auto else None
        return Report(
            setting="auto" if controller else self._fixed,
            current=controller.current if controller else self._fixed,
            steerable=self._steerable,
            fault=self._fault,
            stays_off=bool(controller and controller.stays_off),
            seconds=self._controller.seconds if self._controller else 0.0,
            plain_seconds=self._controller.plain_seconds if self._controller else 0.0,
            counting=self._counting,
            decode_steps=self._steps,
            decode_tokens=self._tokens,
            allowed_draft_tokens=self._allowed,
            unskippable=self._skipping.obstacle if 0 in self._plan.candidates else None,
            cramped=self._skipping.cramped,
        )

    def admit(self, request: Any) -> None:
        self._limits.pop(request.request_id, None)
        if self._plan.per_request and request.sampling_params:
            limit = _limit((request.sampling_params.extra_args or {}).get(REQUEST_KEY))
            if limit is not None and limit < self._longest:
                self._limits[request.request_id] = limit

    def cut_drafts(self) -> None:
        # Always a new list: under async scheduling all requests share one.
        if self._cuts and (length := self._lengths[-1]) < self._longest:
            for request in self._scheduler.running:
                request.spec_token_ids = request.spec_token_ids[:length]
        for request_id, limit in list(self._limits.items()):
            if request := self._scheduler.requests.get(request_id):
                request.spec_token_ids = request.spec_token_ids[:limit]
            else:
                del self._limits[request_id]

    def scheduled(self, output: Any) -> None:
        mending = self._skipping.scheduled(output) if self._steerable else 0.0
        if not output.num_scheduled_tokens:
            return
        chosen = self._chosen if self._steerable else output.num_spec_tokens_to_schedule
        length = self._lengths[0]
        settled = self._lengths.count(length) == len(self._lengths)
        held = chosen == length and self._order == self._skipping.order
        self._flights.append(_Flight(output, self._clock(), length, settled, held, mending))
        self._lengths.append(chosen)
        self._order = self._skipping.order

    def decoding(self, output: Any, result: Any) -> Decoding:
        """The step's live, decoding requests. vLLM will trim their tokens in place at a stop."""
        return decoding_requests(output, result, self._scheduler.requests)

    def ended(self, output: Any, decoding: Decoding | None, result: Any = None) -> None:
        if not output.num_scheduled_tokens or not self._counting:
            return
        self._counting = False  # until this step has been counted
        if decoding is None:
            return
        while (flight := self._flights.popleft()).output is not output:
            pass
        step = count_step(output, decoding, flight.length, self._seconds_of(flight), flight.held)
        self._count(step, decoding[0])
        self._counting = True
        if self._steerable:
            step.upkeep, step.mending = self._skipping.upkeep(output, result), flight.mending
            if step.length and (holed := self._skipping.holed):
                step.witnesses = count_witnesses(output, decoding, step, holed)
            self._skipping.ended(step, self._learn(step, flight))

    def _seconds_of(self, flight: _Flight) -> float:
        """Steps overlap under async scheduling, so a step costs the gap between two ends."""
        began, self._ended = self._ended, self._clock()
        if not flight.output.scheduled_cached_reqs.req_ids:
            began = max(began, flight.began)
        return self._ended - began

    def _count(self, step: Step, ids: list[str]) -> None:
        length = step.length
        self._steps += step.requests
        self._tokens += step.tokens
        self._allowed += length * step.requests
        if self._limits:
            self._allowed -= sum(max(0, length - self._limits.get(key, length)) for key in ids)

    def _learn(self, step: Step, flight: _Flight) -> Reading:
        if self._auto and self._controller and flight.settled:
            return self._controller.observe(step)
        return Reading(step.seconds)


def _limit(value: object) -> int | None:
    """A client's value as a length. The gateway refuses bad ones; here they mean no limit."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    return int(number) if number >= 0 and number.is_integer() else None


if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


class SteeredScheduler(_Base):  # type: ignore[misc]
    """Goes ahead of vLLM's `Scheduler` or `AsyncScheduler`."""

    def __init__(
        self, *args: Any, plan: Plan, clock: Callable[[], float] = time.perf_counter, **kwargs: Any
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
        return outputs
