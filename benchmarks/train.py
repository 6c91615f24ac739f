"""The whole loop on real vLLM: python -m benchmarks.train [eagle3|dflash]

Captures a support desk's traffic, runs `draftgate train` on it, and serves the head in turns with
an engine that has no drafter, each on one thread, on prompts that training never saw.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path

from benchmarks import auto, support_desk
from benchmarks.auto import ARRIVING, NO_DRAFTER, STAYING, Cell
from benchmarks.common import MODEL, chats, paired_ratio, streams_to
from benchmarks.prompts import CHAT
from tests.harness import Gateway, environment, serve

TRAFFIC, ANSWER, ROUNDS, LENGTH = 600, 80, 8, 3
QUESTIONS = support_desk.questions(TRAFFIC + 256)
UNSEEN = QUESTIONS[TRAFFIC:]
FIXED = Cell(UNSEEN, 1, 3)
CELLS = {
    "support-1": Cell(UNSEEN[32:], 1, 2),
    "support-16": Cell(UNSEEN, 16, 16),
    "chat-1": Cell(CHAT, 1, 1),
}


async def capture(folder: Path) -> None:
    with serve(None, MODEL, "--capture-dir", folder) as gateway:
        async with streams_to(gateway.url, 64) as load:
            await load.feed(chats(QUESTIONS[:TRAFFIC], ANSWER))
            await load.drain()
        gateway.process.terminate()
        gateway.process.wait()


def train(traffic: Path, out: Path, method: str, minutes: str) -> None:
    flags = ["--prompts", traffic, "--out", out, "--method", method, "--minutes", minutes]
    began = time.monotonic()
    command = [sys.executable, "-m", "draftgate", "train", MODEL, "--drafter", "ngram", *flags]
    subprocess.run(command, env=environment(), check=True)
    print(f"The whole command: {(time.monotonic() - began) / 60:.1f} minutes", flush=True)


async def visit(gateway: Gateway, cell: Cell, prompts: list[str]) -> dict:
    async with streams_to(gateway.url, cell.streams) as load:
        if cell.streams > 1:
            await load.feed(cell.staggered(prompts))
        return await auto.measure(gateway, load, prompts, bursts=False)


async def rounds(drafting: Gateway, plain: Gateway, cell: Cell) -> AsyncIterator[dict]:
    for turn in range(ROUNDS):
        arms = [(STAYING, drafting), (NO_DRAFTER, plain)]
        for arm, gateway in arms[:: -1 if turn % 2 else 1]:
            run = await visit(gateway, cell, cell.prompts(turn, bursts=False))
            yield {"round": turn, "arm": arm, **run}


async def compare(head: Path) -> None:
    with auto.served(MODEL, {"model": str(head)}) as drafting, auto.served(MODEL, "none") as plain:
        await auto.select(drafting, LENGTH)
        runs = [run async for run in rounds(drafting, plain, FIXED)]
        totals = drafting.metrics()
        accepted, drafts = (
            totals.get(f"draftgate_{n}_total") for n in ("accepted_tokens", "drafts")
        )
        speeds = ([auto.overall([r]) for r in runs if r["arm"] == a] for a in (STAYING, NO_DRAFTER))
        print(f"Length {LENGTH}, one stream: mean accepted length {1 + accepted / drafts:.2f}")
        print(f"  ÷ no drafter: {paired_ratio(*speeds)}", flush=True)
        await auto.select(drafting, STAYING)
        for name, cell in CELLS.items():
            earlier = range(-auto.ARRIVAL, 0)
            prompts = [prompt for turn in earlier for prompt in cell.prompts(turn, bursts=False)]
            runs = [{"round": 0, "arm": ARRIVING, **await visit(drafting, cell, prompts)}]
            runs += [run async for run in rounds(drafting, plain, cell)]
            auto.report([run | {"cell": name} for run in runs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", nargs="?", choices=("eagle3", "dflash"), default="eagle3")
    parser.add_argument("--minutes", default="10", help="of training")
    parser.add_argument("--keep", type=Path, help="a folder; its traffic and heads are used again")
    parser.add_argument("--head-only", action="store_true", help="stop once there is a head")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.keep or Path(temporary)
        traffic, out = folder / "traffic", folder / args.method
        if not traffic.exists():
            asyncio.run(capture(traffic))
        if not (out / "report.html").exists():
            train(traffic, out, args.method, args.minutes)
        if args.head_only:
            return
        print(
            "Selected:", json.loads((out / "results.json").read_text())["recommendation"]["drafter"]
        )
        asyncio.run(compare(out.absolute() / "drafter"))


if __name__ == "__main__":
    main()
