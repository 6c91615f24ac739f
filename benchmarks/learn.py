"""The loop that keeps a head learning, on real vLLM: python -m benchmarks.learn HEAD

HEAD was trained on a support desk's questions, and the traffic moves to cooking. One server
captures and takes revisions from `train --publish --every`, and the other keeps HEAD. Each has one
thread. No question is asked twice, so none is measured after training has seen it.
"""

import argparse
import asyncio
import contextlib
import itertools
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import yaml

from benchmarks import auto, kitchen, support_desk
from benchmarks.common import MODEL, ONE_THREAD, Run, chats, cpu_clock, paired_ratio
from draftgate.drafters.revisions.folder import RevisionFolder
from draftgate.measuring.client import connect, in_streams
from tests.harness import Gateway, environment, serve

SUPPORT_MINUTES, ROUNDS = 1, 10
# In bfloat16 a tie between two tokens falls either way, even with no drafter.
ENTRY = {"model": MODEL, "engine": auto.ENGINE | {"dtype": "float32"}, "env": ONE_THREAD}


class Pair:
    """Asks two servers the same, in turns, and counts the answers that differ."""

    def __init__(self, ours: Gateway, theirs: Gateway) -> None:
        self.servers, self.answers, self.changed = (ours, theirs), 0, 0
        self._turns = itertools.count()

    def measure(self, prompts: list[str], streams: int = 1) -> tuple[Run, Run]:
        order = (0, 1) if next(self._turns) % 2 else (1, 0)
        found = {side: ask(self.servers[side], prompts, streams) for side in order}
        self.answers += len(prompts)
        self.changed += sum(a != b for a, b in zip(found[0][1], found[1][1], strict=True))
        return found[0][0], found[1][0]


def ask(gateway: Gateway, prompts: list[str], streams: int) -> tuple[Run, list[list[int]]]:
    """A request that fails ends the benchmark."""

    async def send() -> list[list[int]]:
        async with connect(gateway.url, "unused", "") as client:
            outputs = await in_streams(
                streams, lambda r: client.generate(r.body, logprobs=False), chats(prompts)
            )
        return [output.tokens for output in outputs]

    clock = cpu_clock(gateway.process.pid)
    began, answers = clock(), asyncio.run(send())
    return Run(sum(map(len, answers)), clock() - began), answers


def static_server(head: dict) -> contextlib.AbstractContextManager[Gateway]:
    return serve({"models": {"bench": ENTRY | {"drafter": head}}})


def take(prompts: Iterator[str], count: int) -> list[str]:
    return [next(prompts) for _ in range(count)]


def summed(runs: list[tuple[Run, Run]]) -> float:
    ours, theirs = (
        sum(r.tokens for r in side) / sum(r.seconds for r in side)
        for side in zip(*runs, strict=True)
    )
    return ours / theirs


def show(title: str, runs: list[tuple[Run, Run]]) -> None:
    speeds = ([run.speed for run in side] for side in zip(*runs, strict=True))
    print(f"{title}: {paired_ratio(*speeds)}; all rounds together {summed(runs):.2f}", flush=True)


@contextlib.contextmanager
def trainer(folder: Path) -> Iterator[None]:
    words = "-m draftgate train --config config.yaml --prompts traffic --publish revisions"
    command = [sys.executable, *words.split(), "--every", "4m", "--minutes", "3"]
    with subprocess.Popen(command, cwd=folder, env=environment()) as process:
        try:
            yield
        finally:
            process.terminate()


def drift(pair: Pair, cooking: Iterator[str], minutes: int) -> None:
    """Between two measurements, the learning server alone gets a burst of traffic."""
    support, began = iter(support_desk.questions(2000)[1000:]), time.monotonic()
    by_minute: dict[int, list[tuple[Run, Run]]] = {}
    while (minute := int(time.monotonic() - began) // 60) < minutes:
        prompts = support if minute < SUPPORT_MINUTES else cooking
        ask(pair.servers[0], take(prompts, 24), 24)
        by_minute.setdefault(minute, []).extend(pair.measure(take(prompts, 1)) for _ in range(2))
    print(f"Minute: {[minute + 1 for minute in by_minute]}")
    print(f"Learning ÷ static: {[round(summed(runs), 2) for runs in by_minute.values()]}")
    for event in pair.servers[0].model()["updates"]["history"]:
        minute = minutes - (time.time() - event["time"]) / 60
        print(f"Minute {minute:.1f}: {event}", flush=True)


def on_trial(
    pair: Pair, revisions: RevisionFolder, cooking: Iterator[str], pauses: list[float]
) -> None:
    """A copy of the kept revision is on trial, beside a server that has it with no trial."""
    ours, runs = pair.servers[0], []
    ours.admin("/admin/models/bench/revision", "PUT", {"pin": False}).raise_for_status()
    for server in pair.servers:
        server.change("bench", num_speculative_tokens=3).raise_for_status()
    pair.measure(take(cooking, 8), 8)
    for _ in range(ROUNDS):
        if not ours.model()["updates"]["trial"]:
            revisions.publish(revisions.kept())
            while not ours.model()["updates"]["trial"]:
                time.sleep(0.2)
            pauses.append(ours.model()["updates"]["load_seconds"])
        runs.append(pair.measure(take(cooking, 16), 8))
    show("In a trial of two equal heads ÷ no trial, 8 streams", runs)
    print(f"That trial: {ours.model()['updates']['trial']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("head", type=Path)
    parser.add_argument("--minutes", type=int, default=20, help="of traffic, with the trainer on")
    args, cooking = parser.parse_args(), iter(kitchen.questions(2500))
    with tempfile.TemporaryDirectory() as temporary:
        folder, head = Path(temporary), {"model": str(args.head.absolute())}
        revisions = RevisionFolder(folder / "revisions")
        entry = ENTRY | {"capture": str(folder / "traffic")}
        config = {"models": {"bench": entry | {"drafter": head | {"updates": str(revisions.path)}}}}
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        with serve(config) as learning:
            with static_server(head) as static:
                first = Pair(learning, static)
                with trainer(folder):
                    drift(first, cooking, args.minutes)
                pauses = [learning.model()["updates"]["load_seconds"]]
                # From here on the machine is otherwise idle, and no other revision interferes.
                kept = {"revision": learning.model()["updates"]["revision"], "pin": True}
                learning.admin("/admin/models/bench/revision", "PUT", kept).raise_for_status()
                first.measure(take(cooking, 4))
                show(
                    "After the drift ÷ static, 1 stream",
                    [first.measure(take(cooking, 2)) for _ in range(ROUNDS)],
                )
            with static_server(
                {"model": str(shutil.copytree(revisions.kept(), folder / "kept"))}
            ) as alike:
                on_trial(second := Pair(learning, alike), revisions, cooking, pauses)
            restarts = sum(learning.model()["restarts"].values())
    print(
        f"The pause for a load: {statistics.median(pauses):.3f} s, and {max(pauses):.3f} s at most"
    )
    compared, changed = first.answers + second.answers, first.changed + second.changed
    print(f"No request failed. {changed} of {compared} answers changed. {restarts} restarts.")


if __name__ == "__main__":
    main()
