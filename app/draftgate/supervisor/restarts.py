"""When a failed engine is started again, and when it loses its drafter. It only decides."""

from draftgate.supervisor.policy import Policy


class RestartPolicy:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._failures = self._series = 0
        self._excused_series: int | None = None

    def failed_in_service(self, served: float, series: int, *, by_host: bool) -> None:
        """After `served` seconds. `series` stays the same while one request explains them all."""
        if served >= self._policy.steady_after:
            self._failures, self._excused_series = 0, None
        if by_host:
            return
        # One request's failures count once, so that it cannot cost the model its drafter. A
        # second's all count, or a drafter that fails under load would seldom be dropped.
        before, self._series = self._series, series
        if before == series and self._excused_series in (None, series):
            self._excused_series = series
        else:
            self._failures += 1

    def failed_to_start(self) -> None:
        self._failures += 1

    def is_exhausted(self, max_restarts: int) -> bool:
        return self._failures > max_restarts

    def drafter_dropped(self) -> None:
        self._failures = 1

    def drafter_selected(self) -> None:
        self._failures = 0

    @property
    def backoff(self) -> float:
        """Seconds to wait before the next start."""
        if not self._failures:
            return 0
        doubled: float = self._policy.first_backoff * 2 ** min(self._failures - 1, 16)
        return min(doubled, self._policy.longest_backoff)

    def backoff_for_host(self, tries: int) -> float:
        """Short, since the host may be mended at any moment."""
        doubled: float = self._policy.first_backoff * 2 ** min(tries, 3)
        return doubled
