"""Whole runs of `tune` against pretend engines, whose speed depends on the config they get."""

import asyncio
import json
import re
from types import SimpleNamespace

import pytest
import yaml

from draftgate.cli.main import main
from draftgate.config.dump import to_data
from draftgate.errors import DraftgateError
from draftgate.measuring.client import Metrics, Output, State, Timing
from draftgate.supervisor.engine.canary import HEADLINE
from draftgate.tuning import sweep
from draftgate.tuning.results import read_results
from tests.unit.checkpoints import TARGET, write

SWEPT = {"a": {1: 150, 2: 200, 4: 120, "auto": 160}, "b": {1: 110, 2: 120, 4: 140, "auto": 120}}
"""Tokens/s by drafter and length. With no drafter it is 100."""
NGRAM = {"method": "ngram", "candidate_lengths": [0, 1, 2, 4]}


class Engine:
    """Takes the place of the client. `speed` is asked for at every timed request."""

    def __init__(self, model, speed):
        self.drafter, self.speed = model.drafter, speed
        declared = model.drafters.get(model.drafter)
        self.length = declared.num_speculative_tokens if declared else 0
        self.candidates = list(declared.candidate_lengths or ()) if declared else []

    async def state(self):
        return State(self.drafter, self.length, self.candidates, {}, "0.35.0", [], None)

    async def assert_undisturbed(self, drafter):
        assert drafter == self.drafter

    async def set_length(self, length):
        assert self.candidates
        self.length = length

    async def metrics(self):
        return Metrics("")

    async def room(self, body):
        return 4096 - len(json.dumps(body))

    async def generate(self, body, *, logprobs):
        return Output(tokens=[1], text="x", finish="length", top_logprobs=[{1: 0.0}])

    async def spell(self, tokens):
        return str(tokens)

    async def time(self, body):
        return Timing(first_token=0.01, end=100 / self.speed(self.length), tokens=100)


@pytest.fixture
def tune(tmp_path, monkeypatch, capsys):
    """`alone` gives each drafter's speed outside the sweep, or a function that does."""
    target, out = write(tmp_path / "target", TARGET), tmp_path / "out"

    def run(alone, *flags, swept=SWEPT, drafter=NGRAM):
        started = []

        def served(config, logs, job):
            model = config.models["m"]
            name, confirming = model.drafter, logs.name == "confirmation"
            started.append((name, to_data(config)["models"]["m"] if confirming else "sweep"))

            def speed(length):
                if confirming:
                    return alone[name]() if callable(alone[name]) else alone[name]
                return 100 if name == "none" else swept[name][length]

            return asyncio.run(job(Engine(model, speed)))

        monkeypatch.setattr(sweep, "served", served)
        model = {"model": str(target), "drafters": dict.fromkeys(alone, drafter)}
        (tmp_path / "mine.yaml").write_text(json.dumps({"models": {"m": model}}))
        words = f"tune --config {tmp_path}/mine.yaml --out {out} --concurrency 1,2 --seconds 0.1"
        status = main([*words.split(), *flags])
        text = (out / "draftgate.yaml").read_text() if (out / "draftgate.yaml").exists() else ""
        printed = capsys.readouterr()
        return SimpleNamespace(
            status=status,
            started=started,
            confirmed=[name for name, config in started if config != "sweep"],
            out=printed.out,
            progress=printed.err,
            results=read_results(out / "results.json"),
            comment=" ".join(re.findall("^# (.*)", text, re.MULTILINE)),
            written=yaml.safe_load(text)["models"]["m"] if text else None,
            folder=out,
        )

    return run


def out_of_memory():
    raise DraftgateError("out of memory")


def test_the_config_that_is_written_is_the_one_that_was_confirmed(tune):
    run = tune({"a": 230, "b": 140})
    assert run.started == [("none", "sweep"), ("a", "sweep"), ("b", "sweep"), ("a", run.written)]
    assert run.written["drafters"] == {
        "a": {"method": "ngram", "num_speculative_tokens": 2},
        "b": NGRAM,
    }


@pytest.mark.parametrize("lasts", [True, False])
def test_the_canarys_warning_is_reported_only_if_it_outlasts_the_prompts(tune, monkeypatch, lasts):
    async def state(engine):
        warnings = [HEADLINE] if lasts or not hasattr(engine, "asked") else []
        engine.asked = True
        return State(engine.drafter, engine.length, engine.candidates, {}, "0.35.0", warnings, None)

    monkeypatch.setattr(Engine, "state", state)
    assert (HEADLINE in tune({"a": 230}).results.arm("a").notes) == lasts


def test_a_drafter_that_changes_the_output_is_ruled_out_however_fast_it_is(tune, monkeypatch):
    async def generate(engine, body, *, logprobs):
        token = 1 if engine.drafter == "none" else 2
        return Output(tokens=[token], text="x", finish="length", top_logprobs=[{1: 0.0, 2: -9.0}])

    monkeypatch.setattr(Engine, "generate", generate)
    run = tune({"a": 230})
    assert run.status == 0 and "a failed the output check" in run.out
    assert run.results.recommendation.drafter == run.written["drafter"] == "none"


def test_auto_is_confirmed_with_only_the_candidates_that_won(tune):
    run = tune({"a": 230}, swept={"a": SWEPT["a"] | {"auto": 210}})
    assert run.started[-1] == ("a", run.written)
    assert run.written["drafters"]["a"] == {"method": "ngram", "candidate_lengths": [0, 2]}


def test_every_headline_is_the_confirmed_figure_and_the_tables_keep_the_sweeps(tune):
    run = tune({"a": 230})
    report, winner = (run.folder / "report.html").read_text(), run.results.recommendation
    assert (winner.speedup.value, winner.confirmed) == (pytest.approx(2.3), True)
    for text in (run.out, run.comment, report):
        assert "a at length 2 runs at 2.30×" in text
    assert "<span>2.30×</span>" in report
    assert "<b>2.00×</b>" in report
    assert re.findall(r"^a +2 +(\S+)", run.out, re.MULTILINE) == ["2.00×", "2.30×"]


@pytest.mark.parametrize(
    ("alone", "says", "status"),
    [
        (102, "runs at 1.02× (1.02–1.02) in an engine of its own: a tie", 0),
        (80, "runs at 0.80× (0.80–0.80) in an engine of its own: slower", 0),
        (out_of_memory, "failed in an engine of its own", 1),
    ],
)
def test_a_config_that_does_not_hold_is_not_recommended(tune, alone, says, status):
    run = tune({"a": alone})
    assert (run.status, run.written["drafter"]) == (status, "none")
    assert run.results.recommendation.speedup is None
    for text in (run.out, run.comment, (run.folder / "report.html").read_text()):
        assert f"ran at 2.00× (2.00–2.00) in the sweep, but its config {says}" in text


def test_the_next_drafter_gets_its_turn_when_the_first_does_not_hold(tune):
    run = tune({"a": out_of_memory, "b": 135})
    assert (run.status, run.confirmed, run.written["drafter"]) == (0, ["a", "b"], "b")
    for text in (run.out, (run.folder / "report.html").read_text()):
        assert re.search("a: the prompt at .*: out of memory", text)
        assert "b at length 4 runs at 1.35×" in text


def test_none_as_the_winner_needs_no_second_engine(tune):
    run = tune({"a": 230}, swept={"a": dict.fromkeys(SWEPT["a"], 90)})
    assert (run.confirmed, run.written["drafter"]) == ([], "none")


@pytest.mark.parametrize("alone", [230, 100])
def test_a_finished_run_starts_no_engine_and_says_the_same(tune, alone):
    first, second = tune({"a": alone}), tune({"a": alone})
    assert (second.started, second.out) == ([], first.out)


def test_an_interrupted_confirmation_resumes_where_it_stopped(tune, tmp_path):
    def until_two_are_saved():
        saved = read_results(tmp_path / "out" / "results.json").confirmations
        if saved and len(saved[0].measurements) == 2:
            raise KeyboardInterrupt
        return 250

    first = tune({"a": until_two_are_saved})
    assert (first.status, first.results.recommendation, first.written) == (130, None, None)
    second = tune({"a": 230})
    assert second.started == [("a", second.written)]
    speeds = [
        m.tokens_per_second / m.concurrency for m in second.results.confirmations[0].measurements
    ]
    assert speeds == pytest.approx([250] * 2 + [230] * 4)


@pytest.mark.parametrize("drafter", [NGRAM, NGRAM | {"engine": {"max_num_seqs": 4}}])
def test_a_confirmation_that_failed_is_tried_again_mended_or_not(tune, drafter):
    tune({"a": out_of_memory})
    run = tune({"a": 230}, drafter=drafter)
    assert (run.confirmed, run.written["drafter"]) == (["a"], "a")
    assert len(run.results.confirmations) == 1


@pytest.mark.parametrize(("speed", "confirmed", "winner"), [(140, [], "a"), (300, ["b"], "b")])
def test_a_new_drafter_brings_a_new_confirmation_only_if_it_wins(tune, speed, confirmed, winner):
    tune({"a": 230})
    run = tune({"a": 230, "b": 300}, swept=SWEPT | {"b": SWEPT["b"] | {4: speed}})
    assert (run.confirmed, run.written["drafter"]) == (confirmed, winner)


def test_more_repeats_extend_the_confirmation_of_the_same_winner(tune):
    (before,) = tune({"a": 230}).results.confirmations
    (after,) = tune({"a": 230}, "--repeats", "4").results.confirmations
    assert after.measurements[:6] == before.measurements
    assert [m.repeat for m in after.measurements[6:]] == [3, 3]


def test_more_repeats_that_change_a_candidate_confirm_the_new_config_in_full(tune):
    tune({"a": 230}, swept={"a": {1: 199, 2: 200, 4: 120, "auto": 210}})
    run = tune({"a": 250}, "--repeats", "4", swept={"a": {1: 205, 2: 200, 4: 120, "auto": 210}})
    assert run.written["drafters"]["a"]["candidate_lengths"] == [0, 1]
    assert run.results.recommendation.speedup.value == pytest.approx(2.5)


@pytest.mark.parametrize(("lost", "engines"), [(False, ["a"]), (True, ["none", "a"])])
def test_a_folder_from_before_confirmations_needs_only_that_run(tune, lost, engines):
    first = tune({"a": 230})
    stored = json.loads((first.folder / "results.json").read_text())
    del stored["confirmations"]
    del stored["recommendation"]["confirmed"], stored["recommendation"]["candidate_lengths"]
    for arm in stored["arms"]:
        del arm["needs_longer"]
    (first.folder / "results.json").write_text(json.dumps(stored))
    if lost:
        (first.folder / "reference.json").unlink()
    run = tune({"a": 250})
    assert [name for name, _ in run.started] == engines
    assert run.results.arms == first.results.arms
    assert "runs at 2.50×" in run.comment


def test_progress_counts_the_confirmation_from_the_start(tune):
    # Three repeats at two concurrencies: the baseline, four settings and the confirmation.
    counts = re.findall(r"^\[(\d+)/(\d+)\]", tune({"a": 230}).progress, re.MULTILINE)
    assert counts == [(str(done), "36") for done in range(1, 37)]


def test_the_time_left_counts_the_confirmation(tune):
    # Six measurements are left after the sweep, and the trial expects each to take this long.
    run = tune({"a": 230}, "--seconds", "30")
    expected = 3 * sum(size.expected_seconds for size in run.results.workload.sizes)
    (minutes,) = re.findall(r"^\[30/36\].* about (\d+) min left", run.progress, re.MULTILINE)
    assert int(minutes) == pytest.approx(expected / 60, abs=1)


def test_with_no_prompt_to_spare_suffix_has_no_memory_and_the_file_says_so(tune, tmp_path):
    (tmp_path / "p.txt").write_text("one\ntwo\n")
    run = tune({"a": 230}, "--prompts", f"{tmp_path}/p.txt", drafter=NGRAM | {"method": "suffix"})
    written = {"method": "suffix", "num_speculative_tokens": 2}
    assert run.written["drafters"]["a"] == written
    confirmed = run.started[-1][1]["drafters"]["a"]
    assert confirmed == written | {"suffix_decoding_max_cached_requests": 0}
    assert "without drafts from other requests' outputs" in run.comment


def test_suffix_is_warmed_on_prompts_that_are_never_measured(tune, tmp_path, monkeypatch):
    sent, time = [], Engine.time
    monkeypatch.setattr(Engine, "time", lambda self, body: sent.append(body) or time(self, body))
    (tmp_path / "p.txt").write_text("".join(f"prompt {n % 40}\n" for n in range(80)))
    run = tune({"a": 230}, "--prompts", f"{tmp_path}/p.txt", drafter=NGRAM | {"method": "suffix"})
    warm, others = (
        [body["messages"][0]["content"] for body in sent if ("request_id" in body) == marked]
        for marked in (True, False)
    )
    assert warm[:20] == warm[20:] and not set(warm) & set(others)  # the sweep, the confirmation
    assert run.started[-1][1]["drafters"]["a"]["env"] == {"DRAFTGATE_SUFFIX_SELECTIVE": "1"}
    assert run.written["drafters"]["a"] == {"method": "suffix", "num_speculative_tokens": 2}
    assert "had answered 20 other prompts" in run.comment
