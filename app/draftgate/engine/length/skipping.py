"""The scheduler's side of skipping the drafter at length 0: it tells the workers what to do."""

from collections.abc import Callable, Set
from typing import Any

from draftgate.engine.length import readings
from draftgate.engine.length.holes import Holes
from draftgate.engine.length.readings import Batch
from draftgate.engine.patches.apply import apply
from draftgate.messages.steering import ACTION, DrafterAction, DrafterTiming, WorkerReport
from draftgate.speculation.costs import band_of
from draftgate.speculation.gain import Reading
from draftgate.speculation.rest import Rest
from draftgate.speculation.step import Step

_NO_HOOK = "this vLLM's model runner has no way to skip it that draftgate knows"
_NO_HOLES = "draftgate cannot follow what it would miss in this vLLM's KV cache"
_CONNECTOR = "a KV connector would pass the holes in its cache on to other engines"
_RAY = "workers that Ray starts may miss draftgate's settings, and all must agree"


class Skipping:
    def __init__(self, scheduler: Any, guard: Callable[..., Any]) -> None:
        self.obstacle: str | None = None
        """Why the drafter runs at length 0, once that is known."""
        self.action: DrafterAction = "run"
        self._scheduler, self._guard = scheduler, guard
        self._able = self._tries = self._mends = False
        self._timings: dict[tuple[int, int], DrafterTiming] = {}
        self._rest = Rest()
        self._holes: Holes | None = None
        self.own_budget: Callable[[], bool] | None = None
        """While it is set, it alone says whether a cached prompt may be mended."""

    @property
    def resting(self) -> bool:
        """Whether the controller's probes would not be run."""
        return self._rest.phase != "awake" or self._rest.paused

    @property
    def lacks_kv_room(self) -> bool:
        """Whether a trial is due, and waits for room to mend a cached prompt."""
        waiting = self._rest.phase == "asleep" and self._may_mend()
        return waiting and self._holes is not None and self._holes.lacks_kv_room

    @property
    def holed(self) -> Set[str]:
        """The requests whose drafts say little of the drafter."""
        return self._holes.requests if self._holes else frozenset()

    def admit(self, request: Any) -> None:
        self._rest.notice(request.num_prompt_tokens, len(self._scheduler.running) + 1)

    def steer(self, length: int, standing: int, challenger: Callable[[], int] | None) -> int:
        """Sets `action`, and returns the length, which a trial raises to the challenger's."""
        self.action, self._tries = "run", challenger is not None
        if not self._able:
            return length
        if self._holes is None:
            self.action = "run" if length else "skip"
            return length
        whole_requests = self._whole_requests()
        self._rest.advance(standing, self._mends or length != standing, whole_requests.keys())
        if challenger and self._rest.phase == "trial" and any(whole_requests.values()):
            length = challenger()
        elif challenger and self._rest.paused:
            length = 0
        if not length:
            self.action = "skip" if self._rest.phase == "asleep" else "time"
        return length

    def scheduled(self, output: Any) -> float:
        """Attaches the action. Returns the share of the step that mends a cached prompt."""
        setattr(output, ACTION, self.action)
        return self.follow(output)

    def follow(self, output: Any) -> float:
        mending = self._holes.scheduled(output, self.action == "skip") if self._holes else 0.0
        self._mends = mending > 0
        return mending

    @property
    def undecided(self) -> bool:
        """Whether `begin` has yet to find out if the drafter can be skipped."""
        return not (self._able or self.obstacle)

    def begin(self, report: WorkerReport | None) -> None:
        """Takes the first step that sampled."""
        self.obstacle = self._set_up(report)
        self._able = self.obstacle is None

    def drafter_seconds(
        self, batch: Batch, length: int, report: WorkerReport | None
    ) -> float | None:
        """The drafter's time in a step, if known. Where it cannot be timed it counts as 0."""
        if not self._able:
            # Until that is decided, length 0 must not be timed with a drafter that may be skipped.
            return 0.0 if self.obstacle else None
        # On a GPU a timing comes some steps late, so the last of a like step stands in.
        if timing := report and report.timing:
            self._timings[timing.length, band_of(timing.tokens)] = timing
        if batch.action == "skip":
            return 0.0
        timing = self._timings.get((length, band_of(batch.tokens)))
        return timing.seconds if timing else None

    def upkeep(self, batch: Batch, drafter_seconds: float | None) -> float | None:
        """For `Step.upkeep`."""
        return None if self._able and batch.action == "run" else drafter_seconds

    def ended(self, step: Step, reading: Reading) -> None:
        self._rest.observe(reading, step.mending, bool(self.holed))

    def stop(self, reason: str) -> None:
        self._able, self.action, self.obstacle = False, "run", self.obstacle or reason
        self._rest = Rest()

    def _set_up(self, report: WorkerReport | None) -> str | None:
        if readings.runs_on_ray(self._scheduler):
            return _RAY
        if report is None:
            return _NO_HOOK
        if report.cached:
            if readings.has_kv_connector(self._scheduler):
                return _CONNECTOR
            return self.watch_cache()
        return None

    def watch_cache(self) -> str | None:
        """Gives the reason if it cannot."""
        return None if self._holes or apply("cache_holes", self._watch_holes) else _NO_HOLES

    def weights_changed(self) -> None:
        assert self._holes
        self._holes.mark_all()

    def _watch_holes(self) -> None:
        self._holes = Holes(self._scheduler, self._may_mend, self._guard)

    def _may_mend(self) -> bool:
        if self.own_budget:
            return self.own_budget()
        wanted = self._tries or self._rest.phase == "awake"
        return self._able and wanted and self._rest.within_budget

    def _whole_requests(self) -> dict[str, bool]:
        """The running requests with whole caches, and whether each is past its prompt."""
        rest, holed = self._rest, self.holed
        if not (
            self._tries
            and (rest.phase == "trial" or (rest.phase == "asleep" and rest.within_budget))
        ):
            return {}
        running = readings.past_prompt(self._scheduler)
        return {key: past for key, past in running.items() if key not in holed}
