import asyncio

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from draftgate.supervisor.engine import canary


@pytest.mark.parametrize("status", [200, 400, 500])
def test_the_canary_asks_for_logprobs_but_a_model_can_start_without_them(status):
    bodies = []

    async def answer(request):
        bodies.append(body := await request.json())
        return web.json_response({}, status=status if "logprobs" in body else 200)

    async def run():
        app = web.Application()
        app.router.add_post("/{route:.*}", answer)
        async with TestServer(app) as engine, aiohttp.ClientSession(engine.make_url("")) as session:
            await canary.run(session, ("generate",))

    asyncio.run(run())
    assert sum("logprobs" in body for body in bodies) == 1
    assert sum("messages" in body for body in bodies) == len(canary.PROMPTS)
