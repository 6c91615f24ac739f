"""Each drafter through the gateway on real vLLM. Expected values come from `tests.tiny.oracle`."""

import contextlib
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from draftgate.config.vllm.versions import NEWEST, OLDEST, Version
from draftgate.engine.patches.table import PATCHES
from tests.harness import Gateway, Metrics, serve, wait_for
from tests.harness.mode import AS_ON_A_GPU, GPU_VLLM, ON_A_GPU
from tests.harness.queue import on
from tests.real import copying, logprobs, verifying
from tests.real.cycle import Cycle, off
from tests.tiny import ENGINE, FIVE, Counts, Pair, checkpoint, expected_counts, greedy_text
from tests.tiny.oracle import SUFFIX_SETTINGS
from tests.tiny.pairs import ONE_THREAD

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

NAME = "tiny"
LENGTH = 3
TOKENS = 32
# The first holds runs of the alphabet that break off, so suffix decoding is right only in part.
PROMPTS = ["ab-cde-fghi-jklmno-pq-rstuv-wxyz z", "hello", "1 + 1 = ", "naïve café", "long " * 60]
LONG = 4000  # tokens: a request that is still running when a test has finished with it

DRAFT_MODEL = Pair("draft_model", "target", "draft_model")
SUFFIX = Pair("suffix", "target")
STEERED = {**FIVE, "draft_model": DRAFT_MODEL, "suffix": SUFFIX}
NO_CACHE = ("gemma4_mtp", "suffix")
FIXED = "eagle3-fixed"
# The newest vLLM's kernels are interpreted, as are DSpark's on the oldest, and each step is dear.
# So there one drafter of each kind gets every test: with a cache, with a block, and with no cache.
QUICK = [method for method in STEERED if method not in ("dspark", "suffix")]
KINDS = ["eagle3", "dflash", "gemma4_mtp"]


def engines(oldest=(), newest=(), gpu=False):
    """Runs a test on those drafters of each vLLM. With `gpu`, a GPU runs it on all five."""
    if AS_ON_A_GPU:
        marks = [pytest.mark.gpu] * gpu
        cases = [on(GPU_VLLM, (GPU_VLLM, name), name=name, marks=marks) for name in FIVE]
    else:
        wanted = [(OLDEST, name) for name in oldest] + [(NEWEST, name) for name in newest]
        cases = [on(vllm, (vllm, name), name=name) for vllm, name in wanted]
    return pytest.mark.parametrize("served", cases, indirect=True)


EVERY = ([*QUICK, "dspark", FIXED], STEERED)


@dataclass
class Served:
    """A gateway, and what its metrics said before and after its first request."""

    gateway: Gateway
    vllm: Version
    method: str
    fresh: Metrics
    after_one: Metrics
    seconds: tuple[float, float]  # since that request, at least and at most
    cycle: Cycle


@pytest.fixture(scope="module")
def served(request, tmp_path_factory):
    vllm, name = request.param
    pair = STEERED[name.removesuffix("-fixed")]
    settings = {"num_speculative_tokens": LENGTH}
    if name != FIXED:
        settings["candidate_lengths"] = [0, 1, 2, 3]
    if pair is SUFFIX:
        settings |= SUFFIX_SETTINGS
    model = pair.model(**settings)
    model["engine"]["max_model_len"] = 4096
    cycle = Cycle(tmp_path_factory.mktemp("cycle"))
    config = {"server": {"metrics_window": 600}, "models": {NAME: model}}
    with serve(config, env=cycle.env, vllm=vllm) as gateway:
        cycle.gateway = gateway
        began = time.monotonic()
        fresh = gateway.metrics()
        with streaming(gateway, PROMPTS[0], TOKENS) as stream:
            stream.join()
        # Long enough for the uncertainty about its start to matter little.
        time.sleep(max(0.1, began + 3 * (name == FIXED) - time.monotonic()))
        asked = time.monotonic()
        after_one = gateway.metrics()
        seconds = (asked - stream.first_text_at, time.monotonic() - began)
        yield Served(gateway, vllm, pair.method, fresh, after_one, seconds, cycle)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """What the target does with no drafter. The other two write the same text."""
    model = {"model": str(checkpoint("target")), "engine": ENGINE, "env": ONE_THREAD}
    with serve({"models": {NAME: model}}) as gateway:
        with ThreadPoolExecutor() as pool:
            texts = list(pool.map(lambda prompt: gateway.text(prompt, TOKENS), PROMPTS))
        folder = tmp_path_factory.mktemp("prompts")
        recordings = {raw: verifying.record(gateway, folder, raw) for raw in (False, True)}
        return SimpleNamespace(texts=texts, metrics=gateway.metrics(), recordings=recordings)


class Stream(threading.Thread):
    """Reads a greedy completion as it comes."""

    def __init__(self, response):
        super().__init__()
        self.response, self.text, self.first_text_at, self.wanted = response, "", None, True

    def run(self):
        for line in self.response.iter_lines():
            if not self.wanted:
                break
            if line.startswith("data: {"):
                self.text += json.loads(line.removeprefix("data: "))["choices"][0]["text"]
                self.first_text_at = self.first_text_at or time.monotonic()


@contextlib.contextmanager
def streaming(gateway, prompt, max_tokens):
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "stream": True}
    with gateway.http.stream("POST", "/v1/completions", json=body) as response:
        stream = Stream(response.raise_for_status())
        stream.start()
        try:
            yield stream
        finally:
            stream.wanted = False
            stream.join()


def counts(metrics):
    def by_position(name):
        return tuple(int(metrics.get(name, position=at) or 0) for at in range(LENGTH))

    return Counts(
        int(metrics.get("draftgate_drafts_total")),
        by_position("draftgate_position_draft_tokens_total"),
        by_position("draftgate_position_accepted_tokens_total"),
    )


def output_tokens(metrics):
    return int(metrics.get("draftgate_output_tokens_total"))


def undrafted_tokens(metrics):
    """Tokens from steps that verified nothing: every other step gives 1 + those it accepted."""
    seen = counts(metrics)
    return output_tokens(metrics) - seen.drafts - sum(seen.accepted)


def metrics_when(gateway, condition):
    return wait_for(lambda: condition(metrics := gateway.metrics()) and metrics, timeout=120)


def idle_metrics(gateway):
    """Waits for abandoned streams to leave the engine."""
    metrics_when(gateway, lambda m: m.get("vllm:num_requests_running") == 0)
    return gateway.metrics()


def set_length(gateway, length):
    response = gateway.change(NAME, num_speculative_tokens=length)
    assert response.status_code == 200, response.text


def assert_batch_is_exact(served):
    gateway = served.gateway
    before = idle_metrics(gateway)
    # One request, so that vLLM gets the prompts together.
    choices = gateway.complete(PROMPTS, TOKENS)["choices"]
    assert [choice["text"] for choice in choices] == [greedy_text(p, TOKENS) for p in PROMPTS]
    expected = expected_counts(served.method, PROMPTS, TOKENS, LENGTH)
    total = output_tokens(before) + len(PROMPTS) * TOKENS
    after = metrics_when(gateway, lambda metrics: output_tokens(metrics) >= total)
    assert counts(after) == counts(before) + expected


@pytest.fixture
def steered(served):
    """An engine whose length a test may change."""
    yield served
    set_length(served.gateway, LENGTH)


@engines(*EVERY, gpu=True)
def test_the_declared_method_serves_on_the_intended_vllm(served):
    model = served.gateway.model()
    assert (model["method"], model["fallback"]) == (served.method, False)
    assert model["vllm_version"].startswith(served.vllm.name)
    assert not any("next to nothing" in warning.lower() for warning in model["warnings"])


@engines(["eagle3"], ["eagle3"], gpu=True)
def test_it_schedules_asynchronously_and_replays_graphs_only_as_a_gpu_does(served):
    assert served.cycle.read("config") == [{"async": AS_ON_A_GPU, "graphs": ON_A_GPU}]


@engines([*QUICK, "dspark"], STEERED, gpu=True)
def test_the_patches_that_auto_needs_are_applied_and_none_has_failed(served):
    states = served.gateway.model()["patches"]
    assert list(states) == [patch.name for patch in PATCHES]
    assert [name for name, state in states.items() if state == "failed"] == []
    assert {states[name] for name in ("control_routes", "length_control")} == {"applied"}
    assert states["cache_holes"] == ("not needed" if served.method in NO_CACHE else "applied")
    assert states["graph_sizes"] == ("not needed" if served.vllm.name == "0.32" else "applied")


@engines(["dspark", FIXED], ["eagle3"])
def test_the_interpreter_comes_with_a_warning_that_it_is_slow(served):
    interpreted = served.vllm != OLDEST or served.method == "dspark"
    warnings = served.gateway.model()["warnings"]
    assert any("interpreter" in w and "slow" in w for w in warnings) == interpreted


@engines([FIXED], ["eagle3"])
def test_canary_traffic_reaches_vllm_but_not_the_draftgate_series(served):
    assert served.fresh.get("vllm:spec_decode_num_drafts_total") > 0
    assert output_tokens(served.fresh) == 0
    assert counts(served.fresh) == Counts(0, (0,) * LENGTH, (0,) * LENGTH)
    assert served.fresh.get("draftgate_acceptance_rate") is None
    assert served.fresh.get("draftgate_output_tokens_per_second") == 0


@engines(*EVERY, gpu=True)
def test_acceptance_figures_equal_the_construction(served):
    expected = expected_counts(served.method, PROMPTS[0], TOKENS, LENGTH)
    assert 0 < expected.acceptance_rate < 1 and len(set(expected.position_rates)) > 1

    def figure(name, **labels):
        return served.after_one.get(name, model_name=NAME, method=served.method, **labels)

    assert counts(served.after_one) == expected
    assert figure("draftgate_acceptance_rate") == pytest.approx(expected.acceptance_rate)
    assert figure("draftgate_mean_accepted_length") == pytest.approx(expected.mean_accepted_length)
    rates = [figure("draftgate_position_acceptance_rate", position=at) for at in range(LENGTH)]
    assert rates == pytest.approx(expected.position_rates)


@engines([FIXED])
def test_tokens_per_second_agrees_with_the_clients_clock(served):
    at_least, at_most = served.seconds
    sampling = 0.25  # the gateway keeps a sample of the counters this often
    assert output_tokens(served.after_one) == TOKENS
    speed = served.after_one.get("draftgate_output_tokens_per_second")
    assert TOKENS / (at_most + sampling) <= speed <= TOKENS / at_least


@engines([*QUICK, FIXED])
def test_greedy_text_is_the_targets_own_singly(served):
    assert served.gateway.text(PROMPTS[1], TOKENS) == greedy_text(PROMPTS[1], TOKENS)


@engines(*EVERY, gpu=True)
def test_text_and_acceptance_are_exact_in_a_batch(served):
    assert_batch_is_exact(served)


@engines([*QUICK, FIXED], [*KINDS, "dspark"], gpu=True)
def test_top_k_and_a_json_schema_work_beside_the_drafter(served):
    text = served.gateway.text("hello", 8, temperature=0.8, top_k=5, top_p=0.9)
    assert text == greedy_text("hello", 8)  # the runner-up has a probability below 1e-15
    schema = {"type": "array", "items": {"enum": ["pqrs"]}, "minItems": 1, "maxItems": 1}
    text = served.gateway.text("hello", structured_outputs={"json": schema})
    assert json.loads(text) == ["pqrs"]


@engines([*QUICK, "dspark", FIXED], ["eagle3"])
def test_named_tokens_get_their_logprobs_and_a_bystander_keeps_its_own(served):
    with logprobs.bystander(served.gateway, NAME, "hello", top=2) as beside:
        found = logprobs.named(served.gateway, NAME, "abc", "ejz")
    assert [set(values) for _, values in found] == [{t, *"ejz"} for t in greedy_text("abc", 8)]
    assert [token for token, _ in beside] == list(greedy_text("hello", len(beside)))
    assert all(len(values) == 2 for _, values in beside)
    for token, values in found + beside:
        assert values.pop(token) == pytest.approx(0, abs=1e-3)
        assert all(-100 < value < -10 for value in values.values())


@engines(QUICK, STEERED)
def test_drafts_are_exact_from_the_first_step_after_length_zero(steered):
    """DFlash reads the cache entries written at length 0, so it shows any that are missing."""
    gateway, prompt = steered.gateway, PROMPTS[0]
    start = output_tokens(idle_metrics(gateway))
    with streaming(gateway, prompt, LONG) as stream:
        for length in (3, 1, 2):
            set_length(gateway, 0)
            enough = undrafted_tokens(gateway.metrics()) + 5
            off = metrics_when(gateway, lambda m, n=enough: undrafted_tokens(m) >= n)
            set_length(gateway, length)
            enough = counts(off).drafts + 5
            on = metrics_when(gateway, lambda m, n=enough: counts(m).drafts >= n)

            resumed = output_tokens(off) - start + undrafted_tokens(on) - undrafted_tokens(off)
            so_far = prompt + greedy_text(prompt, resumed - 1)
            drafted_span = output_tokens(on) - start - resumed
            expected = expected_counts(steered.method, so_far, drafted_span + 1, length)
            assert sum(expected.accepted) > 0
            assert counts(on) == counts(off) + expected
    assert stream.text and stream.text == greedy_text(prompt, len(stream.text))


@engines(QUICK, KINDS[:2], gpu=True)
def test_a_batch_keeps_its_text_while_the_length_cycles_and_acceptance_recovers(steered):
    gateway = steered.gateway
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(streaming(gateway, p, LONG)) for p in PROMPTS[:3]]
        for length in (0, 2, "auto", 0, 1, 0, 3):
            set_length(gateway, length)
            assert gateway.model()["num_speculative_tokens"] == length
            for stream, enough in [(stream, len(stream.text) + 6) for stream in streams]:
                wait_for(lambda s=stream, n=enough: len(s.text) >= n, timeout=120)
    for prompt, stream in zip(PROMPTS, streams, strict=False):
        assert stream.text == greedy_text(prompt, len(stream.text))
    assert_batch_is_exact(steered)
    assert not any(gateway.model()["restarts"].values())


@engines([*QUICK, "dspark"], STEERED, gpu=True)
def test_length_0_skips_the_drafter_at_once_only_if_it_keeps_no_cache(steered):
    cycle = steered.cycle
    idle_metrics(steered.gateway)
    cycle.select(0)
    steps, runs = cycle.watch(lambda: cycle.suited(tokens=6))
    assert len(runs) == (0 if steered.method in NO_CACHE else len(steps))
    assert not [w for w in steered.gateway.model()["warnings"] if "even at length 0" in w]
    if steered.method == "gemma4_mtp":
        cycle.assert_skipped_steps_sample_alike()


@engines(QUICK, KINDS, gpu=True)
def test_auto_skips_the_drafter_on_unsuited_traffic_and_drafts_again_on_suited(steered):
    cycle, gateway = steered.cycle, steered.gateway
    idle_metrics(gateway)
    with cycle.switch("settles"), cycle.switch("no-lookup"):
        cycle.select("auto")
        cycle.until(cycle.drafting, cycle.suited)

        def mostly_off(steps):
            # A drafter with no cache is watched with single steps, and the others are not.
            return off(steps[1:] if steered.method in NO_CACHE else steps)

        steps, runs = cycle.until(mostly_off, cycle.unsuited)
        assert len(runs) == sum(step["action"] != "skip" for step in steps) <= 1
        assert gateway.model()["current_length"] == 0

        cycle.until(cycle.drafting, cycle.suited)
        cycle.select("auto")  # Starts a new window.
        cycle.suited(tokens=2 * TOKENS)
        assert wait_for(lambda: gateway.metrics().get("draftgate_proposal_gain_ratio")) > 1
    cycle.select(LENGTH)
    assert_batch_is_exact(steered)
    assert gateway.metrics().get("vllm:num_preemptions_total") == 0
    assert not any(gateway.model()["restarts"].values())


@engines([*QUICK, "dspark"], [*FIVE, "draft_model"], gpu=True)
def test_auto_copies_from_a_requests_own_text_and_further_than_a_head_that_can(steered):
    gateway = steered.gateway
    idle_metrics(gateway)
    assert "length is fixed" in gateway.model()["lookup"]["reason"]
    set_length(gateway, "auto")
    counts = copying.assert_copies_its_own_text(gateway, 120)
    furthest = sum(map(bool, counts.position_accepted_tokens))
    assert furthest == (LENGTH if steered.method in ("dflash", "dspark") else 15)
    state = gateway.model()["lookup"]
    assert state["on"] and state["reason"] is None and state["shortest_match"] >= 2
    copying.assert_copies_nothing_of_another_request(gateway)


@engines(["eagle3", "dflash"], ["eagle3", "dflash"])
def test_only_a_head_with_a_sliding_window_needs_to_be_given_the_targets_block_table(served):
    state = served.gateway.model()["patches"]["one_block_table"]
    assert state == ("applied" if served.method == "eagle3" else "not needed")


@engines(*EVERY, gpu=True)
def test_a_prediction_drafts_at_a_fixed_length_and_the_drafter_goes_on_after_it(served):
    idle_metrics(served.gateway)
    if served.method != "suffix":
        copying.assert_drafter_goes_on_after_a_prediction(served.gateway, served.method, LENGTH)
    copying.assert_a_wrong_prediction_changes_nothing(served.gateway)


@engines(["eagle3"], ["eagle3"], gpu=True)
def test_lookup_goes_on_alone_while_the_head_rests(steered):
    cycle, gateway = steered.cycle, steered.gateway
    idle_metrics(gateway)
    with cycle.switch("settles"):
        cycle.select("auto")
        with cycle.switch("no-lookup"):
            cycle.until(off, cycle.unsuited)
        texts = []
        for _ in range(10):
            before = copying.counters(gateway)
            steps, runs = cycle.watch(lambda: texts.append(gateway.text(copying.COPIED, 60)))
            if off(steps):
                break
        copies = (copying.counters(gateway) - before).by_source["lookup"]
        assert not runs and len(steps) < 20 and copies.accepted_tokens > 40
        assert set(texts) == {greedy_text(copying.COPIED, 60)}


@engines(FIVE)
def test_verify_passes_every_scenario_while_it_drafts(steered, alone):
    # Completions and chat report logprobs differently, so the methods share them out.
    raw = steered.method in ("mtp", "dspark")
    recordings = alone.recordings[raw]
    idle_metrics(steered.gateway)
    set_length(steered.gateway, "auto")
    verifying.assert_passed_while_drafting(verifying.replay(steered.gateway, recordings))
    assert steered.gateway.model()["drafter"] == steered.method


def test_the_target_alone_writes_the_expected_text(alone):
    assert alone.texts == [greedy_text(prompt, TOKENS) for prompt in PROMPTS]
    assert alone.metrics.get("draftgate_acceptance_rate") is None


def test_a_drafter_that_predicts_nothing_serves_with_a_warning():
    model = Pair("eagle3", "target", "useless").model(num_speculative_tokens=LENGTH)
    with serve({"models": {NAME: model}}) as gateway:
        [warning] = [w for w in gateway.model()["warnings"] if "next to nothing" in w.lower()]
        assert "took 0 of" in warning and "another target" in warning
        wait_for(lambda: warning in gateway.log)
        assert gateway.text("hello", 8) == greedy_text("hello", 8)
        assert gateway.metrics().get("draftgate_acceptance_rate") == 0


def test_dspark_without_the_interpreter_is_refused_with_the_reason():
    model = FIVE["dspark"].model() | {"env": {}}
    with serve({"models": {NAME: model}}, wait=None) as gateway:
        assert gateway.process.wait(timeout=300) == 1
        assert "DSpark needs vLLM's Model Runner V2" in gateway.log
        assert "DRAFTGATE_TRITON_INTERPRETER=1" in gateway.log
