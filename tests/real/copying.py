"""What a lookup and a prediction must do on any engine with a tiny target."""

import json

from draftgate.measuring.client import Metrics
from tests.harness import wait_for
from tests.tiny import expected_counts, greedy_text
from tests.tiny.oracle import ALPHABET

COPIED = f"{ALPHABET}{ALPHABET[:10]}"
"""Its whole answer stands in it."""


def predicted(text):
    return {"prediction": {"type": "content", "content": text}}


def counters(gateway):
    """Once the counts by source, which come another way, have caught up with vLLM's."""

    def read():
        counts = Metrics(gateway.http.get("/metrics").text).counters
        by_source = sum(counts.source_draft_tokens), sum(counts.source_accepted_tokens)
        return by_source == (counts.draft_tokens, counts.accepted_tokens) and counts

    return wait_for(read)


def counted(gateway, work):
    before = counters(gateway)
    answer = work()
    return answer, counters(gateway) - before


def assert_copies_its_own_text(gateway, tokens=80):
    """Beside a request that has nothing to copy, and whose answer the other holds."""
    prompts = [COPIED, "1 + 1 = a"]
    answer, counts = counted(gateway, lambda: gateway.complete(prompts, 24))
    assert [c["text"] for c in answer["choices"]] == [greedy_text(p, 24) for p in prompts]
    text, more = counted(gateway, lambda: gateway.text(COPIED, tokens))
    assert text == greedy_text(COPIED, tokens)
    copies = (counts + more).by_source["lookup"]
    assert copies.accepted_tokens == copies.draft_tokens > tokens / 2
    return more


def assert_copies_nothing_of_another_request(gateway):
    gateway.text(COPIED, 8)
    text, counts = counted(gateway, lambda: gateway.text("1 + 1 = a", 20))
    assert text == greedy_text("a", 20)
    assert counts.by_source["lookup"].draft_tokens == 0


def assert_drafter_goes_on_after_a_prediction(gateway, method, length):
    """At a fixed length. DFlash reads what it cached in the steps that the prediction drafted."""
    prompt, tokens = "1 + 1 = x", 26
    body = predicted(greedy_text(prompt, 2 * length + 2))
    answer, counts = counted(gateway, lambda: gateway.complete(prompt, tokens, **body))
    assert answer["choices"][0]["text"] == greedy_text(prompt, tokens)
    assert answer["usage"]["prompt_tokens"] == len(prompt)
    details, copies = answer["usage"]["completion_tokens_details"], counts.by_source["prediction"]
    assert details["accepted_prediction_tokens"] == copies.accepted_tokens == 2 * length
    assert (details["rejected_prediction_tokens"], copies.drafts) == (0, 2)
    done = 2 * (length + 1)
    rest = expected_counts(method, prompt + greedy_text(prompt, done), tokens - done, length)
    own = counts.of_drafter
    assert (own.drafts, own.accepted_tokens) == (rest.drafts, sum(rest.accepted))


def assert_a_wrong_prediction_changes_nothing(gateway):
    # Long enough to find its place again with hints that are two steps behind.
    truth = greedy_text("hello", 48)
    edited = f"{truth[:6]}+++{truth[6:12]}{truth[15:]}"
    answer = gateway.complete("hello", 48, **predicted(edited))
    assert answer["choices"][0]["text"] == truth
    details = answer["usage"]["completion_tokens_details"]
    assert details["rejected_prediction_tokens"] > 0
    assert details["accepted_prediction_tokens"] > 12
    schema = {"type": "array", "items": {"enum": ["pqrs"]}, "minItems": 2, "maxItems": 2}
    fields = {"structured_outputs": {"json": schema}, **predicted('["pqrstuv", "pqrs"]')}
    assert json.loads(gateway.text("hello", 40, **fields)) == ["pqrs", "pqrs"]
