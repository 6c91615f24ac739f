"""`verify`'s two halves, on engines that other tests have started."""

import asyncio

from draftgate.measuring import verification
from draftgate.measuring.client import connect
from draftgate.measuring.requests import Defaults, screen
from draftgate.prompts.sample import load_sample
from tests.harness import ADMIN_KEY

PROMPTS = "one a\ntwo n\n"
SCENARIOS = [
    "alone",
    "concurrent",
    "warm prefix cache",
    "stop strings",
    "JSON schema",
    "seeded sampling",
    "lookup",
    "prediction",
]
MAX_TOKENS = 16
SCOPE = verification.Scope(streams=2, max_tokens=MAX_TOKENS, seconds=20)
TOLERANCE = 0


def _with_client(gateway, job):
    async def run():
        async with connect(gateway.url, ADMIN_KEY, gateway.model()["name"]) as client:
            return await job(client)

    return asyncio.run(run())


def record(gateway, folder, raw):
    (folder / "prompts.txt").write_text(PROMPTS)
    prompts = load_sample(folder / "prompts.txt").prompts
    defaults = Defaults(raw=raw, max_tokens=MAX_TOKENS)

    async def job(client):
        requests = (await screen(client, prompts, defaults)).requests(prompts, defaults)
        return await verification.record(client, requests, SCOPE, print)

    return _with_client(gateway, job)


def replay(gateway, recordings):
    found = _with_client(gateway, lambda c: verification.replay(c, recordings, TOLERANCE, print))
    return found.model_dump()


def assert_passed_while_drafting(found):
    assert (found["passed"], found["length"]) == (True, 3)
    assert [scenario["name"] for scenario in found["scenarios"]] == SCENARIOS
    for scenario in found["scenarios"]:
        # A note would say that nothing was drafted, or that the cache was never hit.
        # Whether `auto` copies depends on its timings.
        note = None if scenario["name"] == "lookup" else scenario["note"]
        assert (scenario["differences"], note) == ([], None), scenario
    compared = (scenario["tokens_compared"] for scenario in found["scenarios"])
    alone, concurrent, _, stopped, _, seeded, copied, predicted = compared
    assert 0 < stopped <= alone == concurrent == seeded == copied == predicted == 2 * MAX_TOKENS
