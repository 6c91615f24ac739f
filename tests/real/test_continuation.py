"""Streams go on exactly, on real vLLM, through crashes, a swap and a move to another replica."""

import contextlib
import functools
import random
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.harness import ROOT, serve, site, wait_for
from tests.real import stream_cases as cases
from tests.real.copying import predicted
from tests.tiny import ENGINE, actor
from tests.tiny.adapters import stuttering_adapter
from tests.tiny.pairs import ONE_THREAD

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.gpu]

SCRIPTED = [actor.REASONING, actor.SPEECH, actor.ARGUMENTS]
IN_REASONING, IN_A_CHARACTER = 3, actor.SCRIPT.index(0xC3) + 1
IN_ARGUMENTS = actor.SCRIPT.index("rt L")
THOUGHT = "</think>"
"""With a reasoning parser, a schema holds only after this."""
CONTEXT = 1000
"""With the drafter. Without it the context is longer."""
PEER = {"DRAFTGATE_PEER_KEY": "a secret of the replicas"}


class Stage:
    """A server of the actor, and the means to lose its engine at chosen tokens."""

    def __init__(self, folder):
        self.folder, self.cuts, self.gateway = folder, folder / "cuts", None
        self.target = actor.build(folder / "actor")
        self.adapter = stuttering_adapter(folder / "adapter")

    def serve(self, vllm, lora=True, **server):
        engine = ENGINE | {
            "dtype": "float32",
            "max_num_seqs": 32,
            "reasoning_parser": "qwen3",
            "enable_auto_tool_choice": True,
            "tool_call_parser": "hermes",
        }
        engine |= {"enable_lora": True, "lora_modules": [f"tuned={self.adapter}"]} if lora else {}
        ngram = {"method": "ngram", "num_speculative_tokens": 2}
        drafters = {"ngram": ngram | {"engine": {"max_model_len": CONTEXT}}}
        model = {"model": str(self.target), "engine": engine, "drafters": drafters}
        model["env"] = ONE_THREAD | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        code = (ROOT / "tests/real/cut_site.py").read_text()
        env = site(self.folder, code) | {"CUTS_FILE": str(self.cuts)}
        return serve({"server": server, "models": {"m": model}}, env=env | PEER, vllm=vllm)

    @contextlib.contextmanager
    def cutting(self, works):
        """Gives the futures of some streams, and a function that waits for that many cuts."""

        def have_come(count):
            for future in futures.values():
                if future.done():
                    future.result()
            return len(set(self.cuts.read_text().split())) >= count

        def wait(count):
            wait_for(lambda: have_come(count), 200)
            wait_for(lambda: not self.gateway.metrics().get("vllm:num_requests_running"), 300)
            self.cuts.write_text("")

        self.cuts.touch()
        with ThreadPoolExecutor(len(works)) as pool:
            futures = {name: pool.submit(work, self.gateway) for name, work in works.items()}
            try:
                yield futures, wait
            except BaseException:
                self.gateway.process.kill()
                raise
        self.cuts.unlink()

    def uninterrupted(self, works):
        with ThreadPoolExecutor(len(works)) as pool:
            return dict(
                zip(works, pool.map(lambda work: work(self.gateway), works.values()), strict=True)
            )

    def total(self, name):
        return self.gateway.metrics().get(f"draftgate_{name}_total")


@pytest.fixture(scope="module")
def stage(tmp_path_factory, vllm):
    stage = Stage(tmp_path_factory.mktemp("stage"))
    with stage.serve(vllm) as stage.gateway:
        yield stage


def cut(*counts):
    return f"cut {' '.join(f'{count:02}' for count in counts)};"


def completion(prompt, **fields):
    return functools.partial(cases.completion, prompt=prompt, **fields)


def to_the_end(prompt):
    """A chat with no `max_tokens` that fills the context. Gives its text, and all its tokens."""

    def work(gateway):
        *chunks, last = gateway.client().chat.completions.create(
            model="m",
            messages=[{"role": "user", "content": prompt}],
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
        )
        return "".join(c.choices[0].delta.content or "" for c in chunks), last.usage.total_tokens

    return work


def batch(gateway):
    """The streams, and how many of their sequences the first engine and the second cut off."""
    dice = random.Random(0)

    def twice():
        first = dice.randint(1, 6)
        return cut(first, first + dice.randint(10, 12))

    plain = cases.completion(gateway, greedy := twice())[0]["text"]
    # A stop string that first ends two tokens after a cut.
    text = cases.completion(gateway, stopping := cut(8), seed=5, temperature=1.5)[0]["text"]
    stop = text[6:10]
    assert text.index(stop) == 6
    penalties = {"presence_penalty": 1.0, "frequency_penalty": 0.7, "repetition_penalty": 1.3}
    schema = {"structured_outputs": {"json": cases.WORDS}, "seed": 3, "temperature": 1}
    ending = {"logit_bias": {actor.tokenizer.EOS: 100}, "min_tokens": 20}
    works = {
        "greedy": completion(greedy, logprobs=2),
        "penalties": completion(greedy, **penalties),
        "adapter": completion(greedy, model="tuned"),
        "schema": completion(THOUGHT + greedy, **schema),
        "prediction": completion(greedy, **predicted(plain)),
        "min_tokens": completion(twice(), **ending),
        "seeded": completion(twice(), seed=1, temperature=1.5, top_k=8, n=2),
        "two prompts": completion([twice(), cut(dice.randint(1, 9))]),
        "stop string": completion(stopping, seed=5, temperature=1.5, stop=[stop]),
        "chat": functools.partial(
            cases.chat, prompt=cut(IN_A_CHARACTER, IN_ARGUMENTS), logprobs=True
        ),
        # The second choice has ended by the cut of the first.
        "choices": functools.partial(cases.chat, prompt=cut(actor.TOKENS - 3), n=2),
        "response": functools.partial(cases.response, prompt=cut(IN_REASONING, IN_ARGUMENTS)),
        "message": functools.partial(cases.message, prompt=cut(IN_REASONING, IN_ARGUMENTS)),
    }
    return works, (15, 12)


@pytest.mark.latest
def test_every_kind_of_stream_goes_on_through_two_crashes_as_if_nothing_had_happened(stage):
    works, sequences = batch(stage.gateway)
    expected = stage.uninterrupted(works)
    texts = [expected[name][0]["text"] for name in ("greedy", "penalties", "adapter", "schema")]
    assert len(set(texts)) == 4 and texts[-1].startswith("[")
    assert len(expected["min_tokens"][0]["ids"]) == 21
    assert expected["seeded"][0] != expected["seeded"][1] and expected["prediction"]["usage"][2]
    assert expected["stop string"][0]["ends"] == ["stop"]
    assert all(expected[name][:3] == SCRIPTED for name in ("chat", "response", "message"))

    unseeded = {"sampled": completion(cut(4, 15), temperature=1.5, ignore_eos=True)}
    with stage.cutting(works | unseeded) as (futures, wait):
        wait(sequences[0] + 1)
        stage.gateway.engine_core().kill()
        wait(sequences[1] + 1)
        for name in (cut_once := ("stop string", "choices")):
            futures[name].result(30)
        stage.gateway.engine_core().kill()
        found = {name: future.result() for name, future in futures.items()}
    sampled = found.pop("sampled")
    assert len(sampled[0]["text"]) == len(sampled[0]["ids"]) == sampled["usage"][1] == cases.TOKENS
    assert found == expected
    assert stage.total("streams_continued") == 2 * (len(works) + 1) - len(cut_once)
    assert stage.gateway.model()["restarts"]["crash"] == 2
    assert "EngineCore died" in stage.gateway.model()["last_error"]
    logs = "".join(log.read_text() for log in stage.gateway.log_path.parent.glob("logs/*"))
    assert "draftgate_earlier" not in logs


def test_a_swap_continues_a_seeded_stream_but_none_that_cannot_be_exact(stage):
    works = {
        "seeded": completion(cut(9), seed=2, temperature=1.5, n=2),
        "schema": completion(THOUGHT + cut(5), structured_outputs={"json": cases.WORDS}),
        "no limit": to_the_end(cut(5).ljust(CONTEXT - 50)),
    }
    expected = stage.uninterrupted(works)
    assert expected["no limit"][1] == CONTEXT
    with stage.cutting(works | {"adapter": completion(cut(9), model="tuned")}) as (futures, wait):
        wait(5)
        other = stuttering_adapter(stage.folder / "other", after="f")
        load = {"lora_name": "tuned", "lora_path": str(other), "load_inplace": True}
        stage.gateway.admin("/v1/load_lora_adapter", json=load).raise_for_status()
        stage.gateway.change("m", drafter="none").raise_for_status()
        with pytest.raises(openai.APIError, match="its adapter"):
            futures.pop("adapter").result()
        assert {name: future.result() for name, future in futures.items()} == expected
    answer = stage.gateway.complete("abc", 4, **predicted("abc"))
    assert answer["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] == 0


def test_a_shorter_context_ends_only_the_streams_that_need_more_and_says_so(stage):
    stage.gateway.change("m", drafter="none").raise_for_status()
    works = {
        "fits": functools.partial(cases.chat, prompt=cut(5)),
        "too long": to_the_end(cut(5).ljust(CONTEXT - 50)),
    }
    expected = works["fits"](stage.gateway)
    with stage.cutting(works) as (futures, wait):
        wait(2)
        stage.gateway.change("m", drafter="ngram").raise_for_status()
        assert futures["fits"].result() == expected
        with pytest.raises(openai.APIError, match="context is now too short"):
            futures["too long"].result()


def test_streams_go_on_at_a_replica_with_the_same_weights_and_never_on_others(
    stage, tmp_path, vllm
):
    works = {
        "seeded": completion(cut(9), seed=2, temperature=1.5),
        "chat": functools.partial(cases.chat, prompt=cut(IN_ARGUMENTS)),
        "response": functools.partial(cases.response, prompt=cut(IN_A_CHARACTER)),
        "message": functools.partial(cases.message, prompt=cut(IN_REASONING)),
    }
    expected, own = stage.uninterrupted(works), Stage(tmp_path)
    # With LoRA on a CPU, prompt logprobs beside other requests kill vLLM's engine.
    server = {"failover_url": stage.gateway.url, "max_rollback_bytes": 0}
    with own.serve(vllm, lora=False, **server) as own.gateway:
        stuck = {"prompt logprobs": completion(cut(5), echo=True, logprobs=1)}
        with own.cutting(works | stuck) as (futures, wait):
            wait(5)
            own.target.rename(tmp_path / "first")
            actor.build(own.target, seed=1)
            own.gateway.engine_core().kill()
            with pytest.raises(openai.APIError, match="incomplete"):
                futures.pop("prompt logprobs").result()
            assert {name: future.result() for name, future in futures.items()} == expected
        assert own.total("requests_handed_on") == len(works)
        wait_for(lambda: own.gateway.model()["state"] == "ready", 300)

        # It now serves other weights than its replica, and is given others again.
        with own.cutting({"seeded": works["seeded"]}) as (futures, wait):
            wait(1)
            own.target.rename(tmp_path / "second")
            (tmp_path / "first").rename(own.target)
            own.gateway.engine_core().kill()
            with pytest.raises(openai.APIError, match="other weights"):
                futures["seeded"].result()
        assert own.total("requests_handed_on") == len(works)
