"""Fails if the gateway's CPU time or memory grows faster than a body or an answer does."""

import argparse
import base64
import contextlib
import json
import random
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import psutil

from benchmarks import memory, sized_engine
from benchmarks.common import interleave
from benchmarks.prompts import CODE_EDIT
from tests import harness
from tests.faults import support

USUAL, TIMES = 2_000_000, 10
ROUNDS = 5
MOST_GROWTH = 1.5 * TIMES
"""Room for noise and for the processor's caches. A cost that is quadratic would grow 100 times."""


@dataclass(frozen=True)
class Request:
    body: bytes = b"{}"
    headers: dict[str, str] = field(default_factory=dict)
    route: str = "/v1/completions"


def text(size: int) -> Request:
    """Code, with the brackets and escapes that make the scan work."""
    unit = json.dumps("\n".join(CODE_EDIT))[1:-1].encode()
    return Request(b'{"prompt":"%s"}' % (unit * (size // len(unit))))


def token_ids(size: int, members: bytes = b"") -> Request:
    unit = b"".join(b"%d," % token for token in random.Random(0).sample(range(150_000), 1000))
    return Request(b'{"prompt":[%s0]%s}' % (unit * (size // len(unit)), members))


def image(size: int) -> Request:
    data = base64.b64encode(random.Random(0).randbytes(size * 3 // 4)).decode()
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    body = {"messages": [{"role": "user", "content": [part]}]}
    return Request(json.dumps(body).encode(), route="/v1/chat/completions")


SHAPES: dict[str, Callable[[int], Request]] = {
    "Text": text,
    "Token ids": token_ids,
    "Base64 image": image,
    "Token ids and a `NaN`": partial(token_ids, members=b',"other":NaN'),
    "Whole answer": lambda size: Request(headers={sized_engine.WHOLE: str(size)}),
    "One stream event": lambda size: Request(headers={sized_engine.EVENT: str(size)}),
}


def send(gateway: harness.Gateway, request: Request) -> None:
    response = gateway.http.post(request.route, content=request.body, headers=request.headers)
    assert response.is_success, response.text
    assert len(response.content) > sum(map(int, request.headers.values()))


@contextlib.contextmanager
def serve() -> Iterator[harness.Gateway]:
    config = {"models": {"m": support.model()}}
    with harness.serve(config, command=(*sized_engine.COMMAND, "serve")) as gateway:
        yield gateway


def added_megabytes(gateway: harness.Gateway, request: Request) -> float:
    """For a new gateway only: memory that an earlier request freed would hide this one's."""
    send(gateway, text(10_000))
    memory.reset_peak(gateway.process.pid)
    before = memory.peak_megabytes(gateway.process.pid)
    send(gateway, request)
    return memory.peak_megabytes(gateway.process.pid) - before


def cpu_milliseconds(gateway: harness.Gateway, request: Request, _round: int) -> float:
    """Of one request, from enough of them for a clock that ticks every 10 ms."""
    process, count = psutil.Process(gateway.process.pid), 0
    began = sum(process.cpu_times()[:2])
    while (spent := sum(process.cpu_times()[:2]) - began) < 0.3:
        send(gateway, request)
        count += 1
    return 1000 * spent / count


def measure(shape: Callable[[int], Request]) -> list[tuple[float, float]]:
    """Milliseconds, then megabytes, each at the two sizes."""
    usual, large = shape(USUAL), shape(TIMES * USUAL)
    with serve() as first, serve() as second:
        megabytes = added_megabytes(first, usual), added_megabytes(second, large)
        arms = {
            "usual": partial(cpu_milliseconds, first, usual),
            "large": partial(cpu_milliseconds, second, large),
        }
        times = interleave(arms, ROUNDS)
    return [(statistics.median(times["usual"]), statistics.median(times["large"])), megabytes]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    small, large = f"{USUAL / 1e6:g} MB", f"{TIMES * USUAL / 1e6:g} MB"
    columns = ["Shape", f"CPU at {small}, ms", f"At {large}", "Growth"]
    columns += [f"Memory added at {small}, MB", f"At {large}", "Growth"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    outgrown = []
    for name, shape in SHAPES.items():
        figures = measure(shape)
        cells = (f"{low:.1f} | {high:.1f} | {high / low:.1f}" for low, high in figures)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        if any(high > MOST_GROWTH * low for low, high in figures):
            outgrown.append(name)
    sys.exit(f"Grew faster than the size: {', '.join(outgrown)}" if outgrown else 0)


if __name__ == "__main__":
    main()
