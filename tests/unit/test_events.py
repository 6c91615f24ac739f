import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.gateway.relay.sse import WholeEvents, before_error, error_status

TOKEN = b'data: {"text": "a"}\n\n'


@given(st.lists(st.text("a\n", max_size=5).map(str.encode)))
def test_only_whole_events_go_out_and_none_waits(pieces):
    whole, sent, read = WholeEvents(), b"", b""
    for piece in pieces:
        read, sent = read + piece, sent + whole.feed(piece)
        assert sent + whole.pending == read
        assert not sent or sent.endswith(b"\n\n")
        assert b"\n\n" not in whole.pending


@pytest.mark.parametrize(
    ("event", "status"),
    [
        (b'data: {"error": {"message": "died", "code": 500}}', 500),
        (b'data:{"error":{"message":"too long","code":400}}', 400),
        (b'data: {"error": {"code": 200}}', 500),
        (b'data: {"error": "text"}', 500),
        (b'event: error\ndata: {"type": "error", "error": {"type": "internal_error"}}', 500),
        (b'event: response.failed\ndata: {"response": {"status": "failed"}}', 500),
    ],
)
def test_an_error_is_found_among_tokens_on_every_route(event, status):
    stream = TOKEN * 2 + event + b"\n\ndata: [DONE]\n\n"
    assert (error_status(stream), before_error(stream)) == (status, TOKEN * 2)


@pytest.mark.parametrize("text", ["error", '\n\ndata: {"error": {}}\n\n', "\nevent: error\ndata:"])
def test_generated_text_is_never_an_error(text):
    assert error_status(f"data: {json.dumps({'text': text, 'error': None})}\n\n".encode()) is None
