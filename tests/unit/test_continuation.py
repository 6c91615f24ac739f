"""A stream's notes and position, the digest of weights, and the settings of failover."""

import json
import random

import pytest

from draftgate.config.schema import Model, Server
from draftgate.engine.continuation.journal import CannotContinue, Delta, Journal, Output
from draftgate.gateway.relay import sse
from draftgate.gateway.relay.continuation import split
from draftgate.host import files
from draftgate.messages.continuation import NOTE, Position
from draftgate.supervisor.admission.gate import Gate

PIECES = ["\n", "\n\n", "\r", NOTE.decode(), "end", ":", "é", '"usage":{', "data: ", "\u2028"]


def event(text, **more):
    return b"data: %s\n\n" % json.dumps({"text": text, **more}, separators=(",", ":")).encode()


@pytest.mark.parametrize("seed", range(100))
def test_however_a_stream_is_cut_its_events_and_its_notes_come_apart_whole(seed):
    dice, journal = random.Random(seed), Journal("w")
    texts = ["".join(dice.choices(PIECES, k=dice.randrange(6))) for _ in range(12)]
    outputs = [Output(0, [Delta(0, [number], text)]) for number, text in enumerate(texts)]
    sent = b""
    for output, text in zip(outputs, texts, strict=True):
        journal.add(output)
        sent += journal.take() + event(text)
    whole, position, seen, kept = sse.WholeEvents(), Position(), b"", b""
    while sent:
        size = dice.choice([1, 7, 90, 400])
        events, notes = split(whole.feed(sent[:size]))
        position.advance(events)
        sent, seen, kept = sent[size:], seen + events, kept + notes
    assert seen == b"".join(map(event, texts))
    assert Journal("w", kept).earlier == outputs
    one_by_one = Position()
    for text in texts:
        one_by_one.advance(event(text))
    assert position == one_by_one and position.events == len(texts)


def test_a_position_goes_by_the_text_and_not_by_comments_or_counts():
    def after(events):
        (position := Position()).advance(events)
        return position

    counted = after(event("a", usage={"cached": 0}))
    assert counted == after(b": keep-alive\n\n" + event("a", usage={"cached": 9}))
    assert counted != after(event("b", usage={"cached": 0}))


@pytest.mark.parametrize(
    ("notes", "reason"),
    [
        (b'[["s",1,"other","x",0]]\n', "other weights"),
        (b'[["s",2,"w","x",0]]\n', "another release"),
        (b'[["z"]]\n', "another release"),
        (b"\xff\n", "another release"),
        (b"", "another release"),
    ],
)
def test_notes_of_another_engine_or_release_are_refused(notes, reason):
    with pytest.raises(CannotContinue, match=reason):
        Journal("w", notes)


def test_weights_are_known_by_their_content_wherever_they_lie(tmp_path):
    def digest(name, weights):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_bytes(weights)
        return files.digest_of_weights(str(tmp_path / name))

    weights = random.Random(0).randbytes(100_000)
    changed = weights[:77_777] + bytes([weights[77_777] ^ 1]) + weights[77_778:]
    assert digest("a", weights) == digest("b", weights) != digest("c", changed)


@pytest.mark.parametrize(
    ("given", "start", "held"), [(None, 20, 600), (None, 1800, 5400), (45, 1800, 45)]
)
def test_a_request_is_held_for_three_starts_unless_the_config_says_otherwise(given, start, held):
    gate = Gate("m", Model(model="x", hold_timeout=given), lambda: False)
    gate.start_seconds = start
    assert gate.hold_timeout == held


@pytest.mark.parametrize(
    ("given", "url"),
    [
        (" http://llm:8000/v1/ ", "http://llm:8000"),
        ("https://[::1]/proxy/", "https://[::1]/proxy"),
        ("off", None),
        ("", None),
    ],
)
def test_a_failover_url_is_taken_as_people_write_it(given, url):
    assert Server(failover_url=given).failover_url == url


@pytest.mark.parametrize("given", ["llm:8000", "ftp://llm", "http://u:p@llm", "http://llm:x", True])
def test_any_other_is_refused_with_an_example(given):
    with pytest.raises(ValueError, match="such as http://"):
        Server(failover_url=given)
