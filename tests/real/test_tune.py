"""One real `draftgate tune` on tiny checkpoints, interrupted, resumed and confirmed."""

import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from statistics import geometric_mean
from types import SimpleNamespace

import pytest
import yaml

from draftgate.config.vllm.versions import OLDEST
from draftgate.tuning.results import read_results
from tests.harness import environment, serve, wait_for
from tests.tiny import FIVE, checkpoint, expected_counts, greedy_text

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

PROMPTS = ["one a", "two g", "three n", "four t"]
TOO_LONG = "x" * 2000
MAX_TOKENS = 24


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tune")
    drafters = {
        # The fit check lets it pass, and vLLM refuses it.
        "broken": {"method": "ngram", "engine": {"attention_config": {"no_such_option": 1}}},
        "eagle": FIVE["eagle3"].drafter(engine={"max_num_seqs": 8}, lookup_length=0),
    }
    model = FIVE["eagle3"].model() | {"drafter": "broken", "drafters": drafters}
    model["engine"] = model["engine"] | {"override_generation_config": {"min_p": 0.1}}
    config = {"models": {"team/tiny": model, "other": {"model": str(checkpoint("soft_target"))}}}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    (folder / "config.yaml").chmod(0o600)
    # Unpatched, vLLM 0.32 refuses these beside a drafter.
    rows = ({"prompt": text, "min_p": 0.1, "logit_bias": {"0": 1}} for text in [*PROMPTS, TOO_LONG])
    (folder / "prompts.txt").write_text("\n".join(map(json.dumps, rows)))
    words = (
        "-m draftgate tune --config config.yaml --only team/tiny --prompts prompts.txt --raw "
        f"--out out --lengths 1,3 --concurrency 1,2 --repeats 2 --max-tokens {MAX_TOKENS} "
        "--seconds 1000"
    )
    command = [sys.executable, *words.split()]
    settings = {"cwd": folder, "env": environment(), "text": True}
    results = folder / "out" / "results.json"

    progress = []
    with subprocess.Popen(command, stderr=subprocess.PIPE, **settings) as first:
        for line in first.stderr:
            progress.append(line)
            if line.startswith("[7/"):
                first.send_signal(signal.SIGINT)
    assert first.returncode == 130, "".join(progress)
    interrupted = read_results(results)
    second = subprocess.run(command, capture_output=True, **settings)
    assert second.returncode == 0, second.stderr
    return SimpleNamespace(
        command=command,
        out=folder / "out",
        progress="".join(progress),
        interrupted=interrupted,
        second=second,
        results=read_results(results),
    )


@pytest.fixture(scope="module")
def confirmed(run, tmp_path_factory):
    """That run, resumed with speeds that make `auto` and length 1 win: real ones are noise here."""
    folder = tmp_path_factory.mktemp("confirm")
    shutil.copytree(run.out.parent, folder, dirs_exist_ok=True)
    config = yaml.safe_load((folder / "config.yaml").read_text())
    model = config["models"]["team/tiny"]
    del model["drafter"], model["drafters"]["broken"]
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    results = folder / "out" / "results.json"
    stored = json.loads(results.read_text())
    del stored["confirmations"]
    for arm in stored["arms"]:
        for m in arm["measurements"]:
            m["tokens_per_second"] = {0: 0.01, 1: 0.03, 3: 0.02, "auto": 0.04}[m["length"]]
    results.write_text(json.dumps(stored))

    settings = {"cwd": folder, "env": environment(), "text": True, "capture_output": True}
    first, again = (subprocess.run(run.command, **settings) for _ in range(2))
    assert (first.returncode, again.returncode) == (0, 0), first.stderr + again.stderr
    return SimpleNamespace(
        out=folder / "out", first=first, again=again, results=read_results(results)
    )


@pytest.mark.parametrize("length", [1, 3])
def test_the_acceptance_is_what_the_checkpoints_were_built_to_give(run, length):
    # Every measurement goes round the four prompts a whole number of times.
    known = expected_counts("eagle3", PROMPTS, MAX_TOKENS, length)
    (row,) = (row for row in run.results.summary if row.length == length)
    assert row.acceptance_rate == pytest.approx(known.acceptance_rate)
    assert row.mean_accepted_length == pytest.approx(known.mean_accepted_length)
    assert row.position_acceptance_rates == pytest.approx(known.position_rates)


def test_every_length_and_auto_is_measured_once_per_concurrency_and_repeat(run):
    measured = [(m.length, m.concurrency, m.repeat) for m in run.results.arm("eagle").measurements]
    wanted = [(k, streams, r) for k in (1, 3, "auto") for streams in (1, 2) for r in (0, 1)]
    assert sorted(measured, key=str) == sorted(wanted, key=str)


def test_the_baseline_does_the_same_work_and_drafts_nothing(run):
    for arm in run.results.arms:
        for m in arm.measurements:
            assert m.output_tokens == m.counters.output_tokens == 4 * m.concurrency * MAX_TOKENS
    assert [m.counters.draft_tokens for m in run.results.baseline.measurements] == [0] * 4


def test_a_resumed_run_keeps_every_finished_measurement(run):
    assert sum(len(arm.measurements) for arm in run.interrupted.arms) >= 7
    assert run.interrupted.recommendation is None
    for arm in run.interrupted.arms:
        assert run.results.arm(arm.name).measurements[: len(arm.measurements)] == arm.measurements
    assert "the same command resumes" in run.progress
    assert "none: starting" not in run.second.stderr


def test_progress_gives_the_time_left(run):
    assert " left\n" in run.progress


def test_a_drafter_that_cannot_start_is_reported_and_the_rest_go_on(run):
    assert "no-such-option" in run.results.arm("broken").error.replace("_", "-")
    assert "broken failed to start" in run.second.stdout
    assert run.results.arm("eagle").verification.passed


def test_a_prompt_that_does_not_fit_is_left_out_by_name(run):
    assert "1 of 5 prompts are left out, such as line 5" in run.second.stdout


def test_it_says_what_it_has_read(run):
    assert "Read 5 prompts in prompts.txt, from `prompt`. The first, at line 1" in run.progress


def test_the_results_name_the_software_and_the_options_that_differ(run):
    stored = json.loads((run.out / "results.json").read_text())
    assert stored["format_version"] == 1
    assert stored["software"]["vllm"] == f"{OLDEST.release}+cpu"
    assert stored["software"]["torch"] == metadata.version("torch")
    change = {"option": "engine.max_num_seqs", "baseline": 16, "value": 8}
    assert change in stored["arms"][2]["changes"]
    assert "engine.max_num_seqs: 8" in (run.out / "report.html").read_text()


def test_the_prompts_and_a_private_config_stay_private(run):
    for name in ("reference.json", "draftgate.yaml"):
        assert (run.out / name).stat().st_mode & 0o777 == 0o600
    for name in ("results.json", "report.html"):
        assert PROMPTS[2] not in (run.out / name).read_text()


def test_the_winner_is_measured_again_in_an_engine_with_only_the_lengths_that_won(confirmed):
    def positions(arm):
        return {len(m.counters.position_draft_tokens) for m in arm.measurements}

    # An engine counts as many positions as its longest length has.
    (own,) = confirmed.results.confirmations
    assert (positions(confirmed.results.arm("eagle")), positions(own)) == ({3}, {1})
    assert [m.output_tokens / m.concurrency for m in own.measurements] == [4 * MAX_TOKENS] * 4
    assert confirmed.first.stderr.count("starting the engine") == 1
    for log in ("eagle.log", "confirmation/eagle.log"):
        assert "Listening on" in (confirmed.out / "logs" / log).read_text()


def test_the_reported_speed_up_is_that_of_the_confirming_engine(confirmed):
    (own,) = confirmed.results.confirmations
    gain = geometric_mean(m.tokens_per_second for m in own.measurements) / 0.01
    assert confirmed.results.recommendation.speedup.value == pytest.approx(gain)
    files = [(confirmed.out / name).read_text() for name in ("report.html", "draftgate.yaml")]
    for text in (confirmed.first.stdout, *files):
        assert f"{gain:.2f}×" in text


def test_a_confirmed_run_starts_no_engine_again(confirmed):
    assert "starting the engine" not in confirmed.again.stderr
    assert confirmed.again.stdout == confirmed.first.stdout


def test_the_written_config_is_reloaded_under_traffic_and_keeps_the_other_models(confirmed):
    written = (confirmed.out / "draftgate.yaml").read_text()
    assert set(yaml.safe_load(written)["models"]) == {"team/tiny", "other"}
    before = {"models": {"team/tiny": FIVE["eagle3"].model() | {"drafter": "none"}}}

    def traffic(_):
        served_by = []
        while "eagle" not in served_by:
            body = {"prompt": "abc", "max_tokens": 20, "temperature": 0}
            response = gateway.http.post("/v1/completions", json=body)
            assert response.json()["choices"][0]["text"] == greedy_text("abc", 20)
            served_by.append(response.headers["x-draftgate-drafter"])
            assert gateway.metrics().get("draftgate_last_reload_successful")
        return served_by[0]

    with serve(before, "--only", "team/tiny") as gateway, ThreadPoolExecutor(3) as pool:
        clients = pool.map(traffic, range(3))
        wait_for(lambda: (gateway.metrics().get("draftgate_requests_total") or 0) > 6)
        gateway.rewrite(written)
        gateway.process.send_signal(signal.SIGHUP)
        assert list(clients) == ["none"] * 3
        entry = gateway.model()
        assert (entry["num_speculative_tokens"], entry["candidate_lengths"]) == ("auto", [0, 1])
