"""However a stream is cut, all of it goes out in whole events, and an error in it is seen."""

from pathlib import Path

from draftgate.gateway.relay.sse import WholeEvents, before_error, error_status
from fuzz import stretch

_CUT = b"|"
SEEDS = [
    b'data: {"text":"a"}\n|\ndata: {"te|xt":"error"}\n\ndata: [DONE]\n\n',
    b'data: {"text":"a"}\n\ndata: {"error":{"code":400}}|\n\n',
    b'event: error\n|data: {"error":{"type":"x"}}\n\n',
    b'event: response.failed\ndata: {"error":~1[~~1]~}\n\n',
]
WORDS = [b"\n\n", b"\r\n", _CUT, b"data: ", b"event: error\n", b'{"error":', b'{"code":', b"true"]


def check(data: bytes, folder: Path) -> None:
    pieces = stretch(data).split(_CUT)
    whole = WholeEvents()
    sent = [events for piece in pieces if (events := whole.feed(piece))]
    assert b"".join(sent) + whole.pending == b"".join(pieces)
    assert b"\n\n" not in whole.pending
    statuses = []
    for events in sent:
        assert events.endswith(b"\n\n")
        if status := error_status(events):
            statuses.append(status)
            assert 400 <= status < 600
            before = before_error(events)
            assert events.startswith(before) and not error_status(before)
            assert not before or before.endswith(b"\n\n")
    assert error_status(b"".join(sent)) == next(iter(statuses), None)
