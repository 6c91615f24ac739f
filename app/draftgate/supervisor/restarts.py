"""When a failed engine is started again, and when it loses its drafter. It only decides."""

from draftgate.supervisor.policy import Policy

_BLOCKS_BEFORE_DOUBT = 4


class RestartPolicy:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._failures = self._blocks = 0
        self._series: int | None = None
        self._excused_series: int | None = None
        self._may_be_one_request = False

    def served(self, seconds: float) -> None:
        if seconds >= self._policy.steady_after:
            self._failures, self._excused_series = 0, None

    def failed_in_service(self, series: int | None) -> None:
        """`series` stays the same while one request explains them all. None if none can."""
        # One request's failures count once, so that it cannot cost the model its drafter. A
        # second's all count, or a drafter that fails under load would seldom be dropped.
        before, self._series = self._series, series
        if series is not None and before == series and self._excused_series in (None, series):
            self._excused_series = series
        else:
            self._may_be_one_request = series is not None and not self._failures
            self._failures += 1

    def failed_to_start(self) -> None:
        self._failures, self._may_be_one_request = self._failures + 1, False

    def is_exhausted(self, max_restarts: int) -> bool:
        return self._failures > max_restarts and not self._may_be_one_request

    def drafter_dropped(self) -> None:
        self._failures = 1

    def drafter_selected(self) -> None:
        self._failures = 0

    def started(self) -> None:
        self._blocks = 0

    def blocked_by_host(self) -> int:
        """Gives how often in a row."""
        self._blocks += 1
        return self._blocks

    @property
    def doubts_host(self) -> bool:
        """Whether to try without the drafter, which may be what fills the disk."""
        return self._blocks % _BLOCKS_BEFORE_DOUBT == 0

    @property
    def backoff(self) -> float:
        """Seconds to wait before the next start."""
        if not self._failures:
            return 0
        doubled: float = self._policy.first_backoff * 2 ** min(self._failures - 1, 16)
        return min(doubled, self._policy.longest_backoff)

    @property
    def backoff_for_host(self) -> float:
        """Short, since the host may be mended at any moment."""
        doubled: float = self._policy.first_backoff * 2 ** min(self._blocks - 1, 3)
        return doubled
