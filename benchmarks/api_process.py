"""What one engine's API process can carry: tokens for each CPU-second of that process alone."""

import argparse
import asyncio
import functools
import statistics
import tempfile
from pathlib import Path

import httpx
import psutil

from benchmarks.common import MODEL, ONE_THREAD, chats, interleave, paired_ratio
from benchmarks.prompts import CHAT
from draftgate.config.files import Document
from draftgate.config.validate import validate
from draftgate.measuring.served import GatewayProcess

STREAMS = 64
# The real tokenizer and chat template, before a model that is all but free.
ENGINE = {
    "load_format": "dummy",
    "hf_overrides": {"num_hidden_layers": 1},
    "kv_cache_memory_bytes": 2**29,
    "max_model_len": 1024,
}
# The model, whether it streams, and the tokens of an answer.
ARMS = {
    "streamed, a token a chunk": ("each", True, 128),
    "streamed, --stream-interval 8": ("eighth", True, 128),
    "whole answers": ("each", False, 128),
    "answers of one token": ("each", False, 1),
}


def api_seconds(root: psutil.Process) -> float:
    engines = (p for p in root.children(recursive=True) if "draftgate.engine" in p.cmdline())
    return sum(sum(process.cpu_times()[:2]) for process in engines)


async def generated(url: str, model: str, stream: bool, tokens: int) -> int:
    fields = {"model": model, "stream": stream, "ignore_eos": True}
    prompts = [CHAT[index % len(CHAT)] for index in range(STREAMS)]
    async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as client:
        bodies = (request.body | fields for request in chats(prompts, tokens))
        for answer in await asyncio.gather(
            *(client.post("/v1/chat/completions", json=body) for body in bodies)
        ):
            answer.raise_for_status()
    return STREAMS * tokens


def speed(url: str, model: str, stream: bool, tokens: int, _: int) -> float:
    began = api_seconds(root := psutil.Process())
    count = asyncio.run(generated(url, model, stream, tokens))
    return count / (api_seconds(root) - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    models = {
        name: {"model": MODEL, "engine": ENGINE | {"stream_interval": interval}, "env": ONE_THREAD}
        for name, interval in (("each", 1), ("eighth", 8))
    }
    with (
        tempfile.TemporaryDirectory() as logs,
        GatewayProcess(validate({"models": models}, Document()), Path(logs, "log")) as server,
    ):
        arms = {name: functools.partial(speed, server.url, *arm) for name, arm in ARMS.items()}
        interleave(arms, 1)
        speeds = interleave(arms, rounds)
    print("| Traffic | Tokens per CPU-second | Range | ÷ the first |\n|---|---|---|---|")
    for name, figures in speeds.items():
        ratio = paired_ratio(figures, speeds[next(iter(ARMS))])
        spread = f"{min(figures):,.0f}–{max(figures):,.0f}"
        print(f"| {name} | {statistics.median(figures):,.0f} | {spread} | {ratio} |")


if __name__ == "__main__":
    main()
