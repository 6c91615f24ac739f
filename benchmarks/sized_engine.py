"""A stand-in engine that parses nothing, and answers with as many bytes as a header asks for.

`python -m benchmarks.sized_engine serve ...` is `draftgate serve` before this engine.
"""

import json
import sys
from pathlib import Path

from aiohttp import web

COMMAND = (sys.executable, "-m", "benchmarks.sized_engine")
WHOLE, EVENT = "x-whole-bytes", "x-event-bytes"
_PIECE = 2**16


async def generate(request: web.Request) -> web.StreamResponse:
    async for _ in request.content.iter_any():
        pass
    size = int(request.headers.get(EVENT) or request.headers.get(WHOLE, 0))
    answer = b'{"choices":[{"index":0,"text":"%s"}]}' % (b"x" * size)
    if EVENT not in request.headers:
        return web.Response(body=answer, content_type="application/json")
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    events = b"data: %s\n\ndata: [DONE]\n\n" % answer
    for start in range(0, len(events), _PIECE):
        await response.write(events[start : start + _PIECE])
    return response


async def stats(_: web.Request) -> web.Response:
    idle = {"counters": {}, "length": {}, "progress": 0, "unfinished_requests": 0, "dead": False}
    return web.json_response({"vllm_version": "0.32.0", **idle})


async def abilities(_: web.Request) -> web.Response:
    routes = ["POST /v1/completions", "POST /v1/chat/completions"]
    return web.json_response({"tasks": ["generate"], "routes": routes})


def run_engine(launch: Path) -> None:
    app = web.Application()
    app.router.add_get("/draftgate/stats", stats)
    app.router.add_get("/draftgate/abilities", abilities)
    app.router.add_post("/{route:.*}", generate)
    web.run_app(app, path=json.loads(launch.read_text())["socket"], access_log=None, print=None)


def run_gateway(arguments: list[str]) -> None:
    from draftgate.cli import serve
    from draftgate.supervisor.policy import Policy

    serve.run(arguments, Policy(command=COMMAND))


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        run_gateway(sys.argv[2:])
    else:
        run_engine(Path(sys.argv[1]))
