"""The CPU time that `auto` adds to a scheduler step: python benchmarks/controller.py

It runs the scheduler's hooks on made-up steps, without vLLM. `controller` is the choosing and
learning; `hooks` adds the counting of each request's tokens. The last line of output is JSON.
"""

import argparse
import json
import random
import statistics
import time
from collections import Counter
from types import SimpleNamespace

from draftgate.engine.length.steering import Steering
from draftgate.messages.steering import IdsWithReport, LengthSettings, WorkerReport
from draftgate.speculation.controller import Controller
from draftgate.speculation.step import Step

CANDIDATES = (0, 1, 2, 3, 5, 7, 11, 15)
ACCEPTANCE = 0.8


def draw(rng: random.Random, length: int, requests: int) -> tuple[list[int], float]:
    """The tokens that each request gains, and the step's time."""
    chances = [1 - ACCEPTANCE**size for size in range(1, length + 1)] + [1.0]
    sizes = rng.choices(range(1, length + 2), cum_weights=chances, k=requests)
    return sizes, 0.02 * (1 + 0.12 * length) * rng.lognormvariate(0, 0.1)


def time_controller(requests: int, steps: int) -> list[float]:
    rng, controller, length, times = random.Random(0), Controller(CANDIDATES, 3), 3, []
    for _ in range(steps):
        sizes, seconds = draw(rng, length, requests)
        emitted = Counter(sizes)
        began = time.thread_time()
        chosen = controller.choose(requests)
        controller.observe(Step(length, {length: requests}, emitted, seconds, chosen == length))
        times.append(time.thread_time() - began)
        length = chosen
    return times


def time_hooks(requests: int, steps: int) -> list[float]:
    ids = IdsWithReport(f"cmpl-{index:032x}" for index in range(requests))
    ids.report = WorkerReport(cached=False, timing=None)
    config = SimpleNamespace(
        use_v2_model_runner=True,
        speculative_config=None,
        parallel_config=SimpleNamespace(pipeline_parallel_size=1),
    )
    scheduler = SimpleNamespace(
        vllm_config=config, num_spec_tokens=15, dynamic_sd_lookup=[], requests=dict.fromkeys(ids)
    )
    rng, length, now, times = random.Random(0), 3, 0.0, []
    steering = Steering(
        scheduler, LengthSettings(candidates=CANDIDATES, start=3, auto=True), lambda: now
    )
    for _ in range(steps):
        sizes, seconds = draw(rng, length, requests)
        now += seconds
        result = SimpleNamespace(req_ids=ids, sampled_token_ids=[[0] * size for size in sizes])
        output = SimpleNamespace(
            num_scheduled_tokens=dict.fromkeys(ids, 1 + length),
            scheduled_spec_decode_tokens=dict.fromkeys(ids if length else (), [-1] * length),
            total_num_scheduled_tokens=(1 + length) * requests,
            scheduled_new_reqs=[],
            scheduled_cached_reqs=SimpleNamespace(
                req_ids=ids, resumed_req_ids=set(), num_output_tokens=[1] * requests
            ),
        )
        began = time.thread_time()
        steering.cut_drafts()
        length = steering[requests]
        steering.scheduled(output)
        steering.ended(output, steering.decoding(output, result), result)
        times.append(time.thread_time() - began)
    if fault := steering.report().fault:
        raise SystemExit(f"the hooks failed: {fault}")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--steps", type=int, default=10_000)
    args = parser.parse_args()
    means = {}
    for name, run in (("controller", time_controller), ("hooks", time_hooks)):
        micros = [seconds * 1e6 for seconds in run(args.requests, args.steps)]
        means[f"{name}_us"] = round(statistics.fmean(micros), 1)
        median, top = statistics.median(micros), statistics.quantiles(micros, n=100)[-1]
        print(f"{name}: mean {means[f'{name}_us']} µs, median {median:.0f}, 99th centile {top:.0f}")
    print(json.dumps({"requests": args.requests, **means}))


if __name__ == "__main__":
    main()
