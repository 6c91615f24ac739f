"""Gives the suffix drafter a memory of other requests, as it has when it serves."""

import json

from draftgate.messages.suffix import MARK
from draftgate.tuning.results import Workload
from draftgate.workloads import load
from draftgate.workloads.client import Client
from draftgate.workloads.traffic import Request

# Warming takes about as long as this many measurements at the highest concurrency.
_MEASUREMENTS = 10
COLD_NOTE = (
    "Drafting from other requests' outputs was turned off, since every prompt is measured and none "
    "is left to warm it on. Repetitive traffic may gain more: give more prompts."
)


def warm_note(count: int) -> str:
    return f"It drafts from its answers to {count} other prompts. More traffic may add to its gain."


def unmeasured(requests: list[Request], workload: Workload) -> list[Request]:
    """Those that ask nothing that is measured, or that `auto` learns from."""
    asked = {
        _question(request)
        for size in workload.sizes
        for repeat in range(-1, workload.repeats)
        for request in load.batch(requests, size, repeat)
    }
    return [request for request in reversed(requests) if _question(request) not in asked]


def most(workload: Workload) -> int:
    return _MEASUREMENTS * max(size.requests for size in workload.sizes)


async def warm(client: Client, requests: list[Request], workload: Workload) -> None:
    longest = max(size.max_tokens for size in workload.sizes)
    marked = [r.limited(longest, request_id=f"{MARK}-{n}") for n, r in enumerate(requests)]
    await load.send(client, marked, max(workload.concurrency))


def _question(request: Request) -> str:
    return json.dumps(request.body.get("messages") or request.body.get("prompt"), sort_keys=True)
