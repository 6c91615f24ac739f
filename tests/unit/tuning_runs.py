"""Results of `tune` with chosen speeds, and one that a real run recorded."""

from pathlib import Path

from draftgate.host.hardware import Hardware
from draftgate.measuring.measurements import Latency, Measurement, Scenario, Size, Verification
from draftgate.speculation.counters import Counters
from draftgate.tuning.confirmation import conclude
from draftgate.tuning.ranking import summarise
from draftgate.tuning.results import Arm, Results, Workload

RECORDED = Path(__file__).with_name("data") / "tuning_results_v1.json"
STEADY = [100, 101, 99]


def arm(name, speeds, passed=True, **settings):
    """`speeds` gives each length's repeats: one list, or one for each concurrency."""
    measurements = [
        measurement(length, concurrency, repeat, speed)
        for length, given in speeds.items()
        for concurrency, repeats in (given if isinstance(given, dict) else {1: given}).items()
        for repeat, speed in enumerate(repeats)
    ]
    check = Verification(
        length=4, tolerance=0.5, passed=passed, scenarios=[Scenario(name="alone", draft_tokens=9)]
    )
    return Arm(
        name=name,
        method="ngram",
        digest=name,
        speculative_config={"method": "ngram"},
        lengths=list(speeds),
        verification=check if speeds and name != "none" else None,
        measurements=measurements,
        **settings,
    )


def measurement(length, concurrency, repeat, speed):
    return Measurement(
        length=length,
        concurrency=concurrency,
        repeat=repeat,
        requests=concurrency,
        output_tokens=1000,
        seconds=1000 / speed,
        tokens_per_second=speed,
        time_to_first_token=Latency(median=0.1, p95=0.2),
        time_per_output_token=Latency(median=1 / speed, p95=2 / speed),
        counters=Counters(),
    )


def run_of(*drafters, baseline=STEADY):
    concurrency = list(baseline) if isinstance(baseline, dict) else [1]
    size = {"requests": 4, "max_tokens": 256, "shortened": False, "expected_seconds": 10}
    return Results(
        started="2026-01-02T03:04:05+00:00",
        name="chat",
        model="org/chat",
        software={"vllm": "0.35.0"},
        hardware=Hardware(cpu="x86", cores=2, memory_bytes=2**30, gpus=[]),
        workload=Workload(
            source="prompts.jsonl",
            prompts=10,
            digest="prompts",
            concurrency=concurrency,
            repeats=3,
            seconds=10,
            max_tokens=None,
            temperature=0,
            raw=False,
            tolerance=0.5,
            sizes=[Size(concurrency=streams, **size) for streams in concurrency],
        ),
        arms=[arm("none", {0: baseline}), *drafters],
    )


def concluded(results):
    results.summary, results.recommendation = summarise(results), conclude(results)
    return results
