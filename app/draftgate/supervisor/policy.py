"""How engines are run. Only tests and benchmarks change it."""

import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Policy:
    command: tuple[str, ...] = (sys.executable, "-P", "-m", "draftgate.engine")
    first_backoff: float = 1
    longest_backoff: float = 60
    steady_after: float = 300
    """Seconds of service after which earlier failures are forgotten."""
    stop_grace: float = 8
    node_silence: float = 15
    """Seconds without word after which another node counts as gone."""
