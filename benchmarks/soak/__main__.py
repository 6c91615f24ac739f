"""Heavy clients and faults of the host, on a tiny real model, beside a well-behaved client."""

import argparse
import sys
import threading
import time
import traceback

from benchmarks.soak.host import NO_DESCRIPTORS
from benchmarks.soak.outcomes import RIGHT, only
from benchmarks.soak.scenarios import Scenario, scenarios
from benchmarks.soak.server import DRAFTER, Server, serve
from benchmarks.soak.watch import LIVE, Seen, watch

SLOWEST_LIVE_SECONDS = 1
SLOWEST_ANSWER_SECONDS = 15
"""For the bystander, where no engine dies."""
MOST_KILLS = 3
"""For one server: past the default max_restarts it would rightly drop its drafter."""
COLUMNS = (
    *("Scenario", "Outcome", "Peak memory, MB", "Slowest /live, s"),
    *("Bystander's right answers", "Its slowest, s"),
)


def check(server: Server, scenario: Scenario, seen: Seen, log: str) -> None:
    excused = [NO_DESCRIPTORS] * scenario.refuses
    assert seen.bystander.outcomes.keys() <= {RIGHT, *excused}, seen.bystander
    only(seen.live.outcomes, LIVE, *["503"] * scenario.refuses)
    assert seen.megabytes <= scenario.megabytes, f"over the cap of {scenario.megabytes} MB"
    assert scenario.refuses or seen.live.slowest <= SLOWEST_LIVE_SECONDS, "/live was slow"
    assert scenario.kills or seen.bystander.slowest <= SLOWEST_ANSWER_SECONDS, "others waited"
    assert server.gateway.model()["drafter"] == DRAFTER, "the drafter was dropped"
    assert "Traceback" not in log, "the gateway logged a traceback"


def passes(server: Server, name: str, scenario: Scenario) -> bool:
    """Runs it, and prints its row."""
    seen, said, passed, since = Seen(), [], True, len(server.gateway.log)
    deadline = threading.Timer(scenario.seconds, server.gateway.process.kill)
    deadline.start()
    try:
        with watch(server, seen):
            said.append(scenario.run(server))
        check(server, scenario, seen, server.gateway.log[since:])
    except Exception as error:
        traceback.print_exc()
        print(*_notices(server.gateway.log[since:])[-20:], sep="\n", file=sys.stderr)
        said.append(f"FAILED: {error!r:.300}")
        passed = False
    finally:
        deadline.cancel()
    print(
        f"| `{name}` | {'; '.join(said)} | {seen.megabytes:.0f} | {seen.live.slowest:.2f} "
        f"| {seen.bystander.outcomes[RIGHT]:,} | {seen.bystander.slowest:.2f} |",
        flush=True,
    )
    return passed


def _notices(log: str) -> list[str]:
    """Without the access log."""
    return [line for line in log.splitlines() if " id=" not in line]


def main() -> None:
    names = list(scenarios(0))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("scenarios", nargs="*", help=f"By default all: {', '.join(names)}.")
    parser.add_argument("--minutes", type=float, default=1, help="Of traffic in `mixed`.")
    args = parser.parse_args()
    if unknown := [name for name in args.scenarios if name not in names]:
        parser.error(f"no scenario is named {', '.join(unknown)}. See --help")
    known, waiting = scenarios(args.minutes), args.scenarios or names
    began, failed = time.monotonic(), []
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|", flush=True)
    while waiting:
        with serve(has_keys := known[waiting[0]].has_keys) as server:
            kills = 0
            while waiting and known[waiting[0]].has_keys == has_keys:
                if (kills := kills + known[waiting[0]].kills) > MOST_KILLS:
                    break
                name = waiting.pop(0)
                if not passes(server, name, known[name]):
                    failed.append(name)
                    break  # The next one gets a sound server.
    print(f"{(time.monotonic() - began) / 60:.1f} minutes")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
