"""The client against a server that fails in the ways that a real one does."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from draftgate.errors import DraftgateError
from draftgate.measuring.client import Refused, connect
from draftgate.measuring.load import Streams, send
from draftgate.measuring.requests import Request

TOKEN = b'data: {"choices": [{"text": "a"}]}\n\n'
REQUESTS = [Request("line 7", {"prompt": "a"}, 99)] * 3


@asynccontextmanager
async def answering(body, status=200):
    async def answer(request):
        return web.Response(body=body, status=status, content_type="application/json")

    async with handled_by(answer) as client:
        yield client


@asynccontextmanager
async def handled_by(answer):
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    async with TestServer(app) as server, connect(str(server.make_url("")), "key", "m") as client:
        yield client


async def test_tokens_are_counted_from_the_usage_since_a_chunk_may_hold_several():
    usage = b'data: {"choices": [], "usage": {"completion_tokens": 5000}}\n\ndata: [DONE]\n\n'
    async with answering(TOKEN * 2000 + usage) as client:
        assert [timing.tokens for timing in await send(client, REQUESTS, 2)] == [5000] * 3


async def test_streams_stay_busy_and_count_the_tokens_of_running_requests():
    ends = asyncio.Semaphore(0)

    def usage(tokens):
        return b'data: {"usage": {"completion_tokens": %d}}\n\n' % tokens

    async def answer(request):
        assert (await request.json())["stream_options"]["continuous_usage_stats"]
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(usage(1) + usage(3))
        await ends.acquire()
        await response.write(usage(10) + b"data: [DONE]\n\n")
        return response

    async def settles_at(tokens):
        async with asyncio.timeout(30):
            while streams.tokens < tokens:
                await asyncio.sleep(0.01)
        return streams.tokens == tokens

    async with handled_by(answer) as client, Streams(client, 2, live=True) as streams:
        feeding = asyncio.create_task(streams.feed(REQUESTS))
        assert await settles_at(3 + 3)
        ends.release()
        assert await settles_at(10 + 3 + 3) and not feeding.done()
        ends.release()
        await feeding
        assert streams.tokens == 10 + 10 + 3
        ends.release()
        assert [timing.tokens for timing in await streams.drain()] == [10] * 3


@pytest.mark.parametrize(
    ("body", "status", "kind", "message"),
    [
        (TOKEN + b'data: {"error": {"message": "died"}}\n\n', 200, DraftgateError, "early: died"),
        (TOKEN, 200, DraftgateError, "ended early"),
        (b"", 200, DraftgateError, "nothing was sent"),
        (b'{"error": {"message": "no min_p"}}', 400, Refused, "400: no min_p"),
        (b"busy", 503, DraftgateError, "503: busy"),
    ],
)
async def test_a_failed_request_is_never_a_measurement(body, status, kind, message):
    async with answering(body, status) as client:
        with pytest.raises(DraftgateError, match=f"line 7: .*{message}") as raised:
            await send(client, REQUESTS, 2)
    assert raised.type is kind


@pytest.mark.parametrize(("drafter", "restarts"), [("none", 0), ("eagle", 1)])
async def test_a_restart_or_a_fallback_spoils_the_measurement(drafter, restarts):
    entry = {"drafter": drafter, "restarts": {"crash": restarts}, "last_error": "out of memory"}
    entry |= {"num_speculative_tokens": 0, "candidate_lengths": [], "warnings": []}
    body = json.dumps({"models": [entry | {"vllm_version": None}]}).encode()
    async with answering(body) as client:
        with pytest.raises(DraftgateError, match="restarted: out of memory"):
            await client.assert_undisturbed("eagle")
