"""An engine process that misbehaves on request, for testing the gateway's side of a fault.

Its engine options say how it starts, and a request's `act` says what happens to that request.
"""

import asyncio
import hashlib
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import uvloop
from aiohttp import web

launch = json.loads(Path(sys.argv[1]).read_text())
options, speculation = launch["options"], launch["speculation"]
options |= options.pop("additional_config", {})
counters = dict.fromkeys(["output_tokens", "drafts", "draft_tokens", "accepted_tokens"], 0)
state = {"progress": 0, "unfinished_requests": 0, "dead": False, "sleeping": False}
names, stored = [launch["name"]], []


def weights_in(folder):
    """A checkpoint here is a folder with one word in a file."""
    file = Path(folder or "/nowhere", "weights.txt")
    return file.read_text() if file.exists() else folder


modules = (each.split("=") for each in options.get("lora_modules", ()) if "=" in each)
adapters = {name: weights_in(path) for name, path in modules}
loaded = {
    "target": weights_in(launch["model"]),
    "head": speculation and weights_in(speculation["vllm_config"].get("model")),
    "template": "chat_template" in options and Path(options["chat_template"]).read_text(),
    "drafter": launch["drafter"],
}
length = {"setting": 0, "current": 0, "candidates": []}
if speculation:
    length.update(setting=speculation["length"], candidates=speculation["candidates"])


def event(payload):
    return f"data: {json.dumps(payload)}\n\n".encode()


def chunk(text):
    """As large as one of vLLM's."""
    choice = {"index": 0, "text": text, "logprobs": None, "finish_reason": None, "token_ids": None}
    head = {"id": "cmpl-" + "0" * 32, "object": "text_completion", "created": 1700000000}
    return {**head, "model": names[0], "choices": [choice]}


def note(path, word):
    """Append to a file that the test reads, and say how many notes it has."""
    with Path(path).open("a") as file:
        print(word, file=file)
    return len(Path(path).read_text().split())


async def step(delay, accepts=None):
    if delay:
        await asyncio.sleep(delay)
    state["progress"] += 1
    counters["output_tokens"] += 1
    if speculation:
        counters["drafts"] += 1
        counters["draft_tokens"] += 2
        counters["accepted_tokens"] += accepts or options.get("accepts", 1)


async def misbehave(act, seconds):
    end = time.monotonic() + seconds
    if act == "crash":
        os._exit(1)
    if isinstance(act, dict):  # vLLM's server ends well even when it has to.
        print(act.get("exit_saying", ""))
        if "reporting" in act:
            report = json.dumps({"time": time.time(), **act["reporting"]})
            Path(launch["socket"]).with_name("failure-1.json").write_text(report)
        os._exit(0)
    if act == "hang":
        await asyncio.Event().wait()
    while act == "compile" and time.monotonic() < end:
        sum(range(200_000))
        await asyncio.sleep(0)
    while act == "prefill" and time.monotonic() < end:
        state["progress"] += 1
        await asyncio.sleep(0.05)
    state["dead"] |= act == "core_dies"


async def answer(request, body):
    act, delay = body.get("act"), body.get("delay", 0)
    if (model := body.get("model") or names[0]) not in (*adapters, *names):
        return web.json_response({"error": {"message": "no such model", "code": 404}}, status=404)
    who = loaded | {"adapter": adapters.get(model), "model": names[0], "length": length["setting"]}
    if "tries" in body and note(body["tries"], "try") > body.get("times", 99):
        act = None
    while "until" in body and not Path(body["until"]).exists():
        await step(0.02)
    while state["sleeping"]:
        await asyncio.sleep(0.02)
    await misbehave(act or options.get("always"), body.get("seconds", 0))
    failed = state["dead"] or act == "error"
    error = {"error": {"message": "EngineCore encountered an issue", "code": 500}}
    if not body.get("stream"):
        if failed:
            return web.json_response(error, status=500)
        for _ in range(body.get("max_tokens", 1)):
            await step(delay, body.get("accepts"))
        if act == "who":
            return web.json_response(who)
        headers = {name.lower(): value for name, value in request.headers.items()}
        seen = {"body": body, "headers": headers, "options": options}
        if "size" in body:
            return web.json_response(chunk("x" * body["size"]))
        return web.json_response(chunk("done") | (seen | {"env": dict(os.environ)} if act else {}))
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    if "noted" in body:
        return await noted_stream(request, body, response)
    await response.prepare(request)
    token = event(chunk("x" * body.get("size", 4)))
    given = [each.encode() for each in body.get("events", ())]
    for each in given or itertools.repeat(token, 0 if failed else body.get("max_tokens", 3)):
        await step(delay)
        await response.write(each)
    if act == "crash_midway":
        await response.write(token[:20])
        await asyncio.sleep(0.2)
        os._exit(1)
    await misbehave("hang" if act == "hang_midway" else None, 0)
    if act in ("error_midway", "core_dies_midway"):
        await asyncio.sleep(0.2)
        failed, state["dead"] = True, act == "core_dies_midway"
    await response.write((event(error) if failed else b"") + b"data: [DONE]\n\n")
    return response


async def noted_stream(request, body, response):
    """One that another engine can continue. Its tokens are the numbers from 0."""
    weights = f"{digest(loaded['target'])} {adapters.get(body.get('model'))}"
    start, done = f"{json.dumps(['start', weights])}\n", 0
    if notes := request.get("notes"):
        if not notes.startswith(start):
            return web.json_response({"error": {"message": "it had other weights"}}, status=409)
        done = int(request.headers["x-draftgate-resume"].split()[1])
        assert notes.count("\n") == done + 1
    await response.prepare(request)
    first = b"" if notes else b":draftgate " + start.encode()
    head, tail = event(chunk("TEXT")).split(b"TEXT")
    for number in range(done, body["max_tokens"]):
        if number in (body.get("kills_at"), done + body.get("kills_after", 1e9)):
            await asyncio.sleep(0.1)
            os._exit(1)
        await step(body.get("delay", 0))
        noted = b'[["o",0,[[0,[%d],"%d",null,null,null]],null]]' % (number, number)
        noted = b"end" if number == body.get("ends_notes_at") else noted
        text = b"%d" % number + b" " * body.get("size", 0)
        await response.write(b"%s:draftgate %s\n%s%s%s" % (first, noted, head, text, tail))
        first = b""
    await response.write(b"data: [DONE]\n\n")
    return response


def digest(weights):
    return hashlib.sha256(weights.encode()).hexdigest()[:16]


async def generate(request):
    if request.content_type == "multipart/form-data":
        return described(request, type=request.content_type, size=len(await request.read()))
    data, size = (
        await request.read(),
        int(request.headers.get("x-draftgate-resume", "0").split()[0]),
    )
    request["notes"], body = data[:size].decode(), json.loads(data[size:])
    if request.path == "/v1/responses" and "request_id" in body:
        adapter = body["model"] if body["model"] in adapters else ""
        data = b"x" * body.get("stored_size", 1)
        stored.append((stored_id(request, body["request_id"]), data, adapter))
    # As in vLLM, an answer that only waits for its reader is finished.
    holds = "size" not in body
    state["unfinished_requests"] += holds
    try:
        return await answer(request, body)
    finally:
        state["unfinished_requests"] -= holds


def stored_id(request, response_id):
    return f"{request.headers.get('x-draftgate-tenant', '')} {response_id}"


def described(request, **more):
    ours = {k: v for k, v in request.headers.items() if k.startswith("x-draftgate-")}
    return web.json_response(
        {"model": names[0], "target": request.raw_path, "headers": ours} | more
    )


async def abilities(request):
    routes = options.get("routes") or json.loads(os.environ["STAND_IN_ROUTES"])
    return web.json_response(
        {"tasks": options.get("tasks", ["generate"]), "routes": routes, "stores_responses": True}
        | {"weights": digest(loaded["target"]), "max_model_len": options.get("max_model_len", 99)}
    )


async def set_names(request):
    names[:] = await request.json()
    return web.Response(status=204)


async def responses(request):
    if request.method == "PUT":
        stored.extend(msgspec.msgpack.decode(await request.read()))
        return web.json_response(len(stored))
    changes = {"version": len(stored), "records": stored[int(request.query["since"]) :]}
    return web.Response(body=msgspec.msgpack.encode(changes))


async def control(request):
    if request.path in ("/sleep", "/wake_up"):
        state["sleeping"] = request.path == "/sleep"
    return described(request, adapters=adapters)


async def change_adapter(request):
    body = await request.json()
    if body["lora_name"] in names:
        raise web.HTTPBadRequest
    if "lora_path" not in body and body["lora_name"] in adapters:
        del adapters[body["lora_name"]]
    elif "lora_path" in body and Path(body["lora_path"]).exists():
        adapters[body["lora_name"]] = weights_in(body["lora_path"])
    else:
        raise web.HTTPNotFound
    return web.Response(text="Success")


async def find_response(request):
    if stored_id(request, request.match_info["id"]) not in [each[0] for each in stored]:
        raise web.HTTPNotFound
    return described(request)


async def stats(request):
    version = options.get("version", "0.32.0")
    return web.json_response(
        {"vllm_version": version, "counters": counters, "length": length, **state}
        | {"adapters": {name: digest(weights) for name, weights in adapters.items()}}
    )


async def set_length(request):
    length["setting"] = (await request.json())["length"]
    return web.Response(status=204)


async def metrics(request):
    labels = f'engine="0",model_name={json.dumps(launch["name"], ensure_ascii=False)}'
    running = f"vllm:num_requests_running{{{labels}}} {state['unfinished_requests']}\n"
    return web.Response(text="# TYPE vllm:num_requests_running gauge\n" + running)


def start():
    if options.get("ignore_term"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if options.get("child"):
        subprocess.Popen(["sleep", "600"])
    if "journal" in options:
        note(options["journal"], "begin")
    if "holds_open" in options:
        os.open(options["holds_open"], os.O_RDONLY)
    time.sleep(options.get("load_seconds", 0))
    while "wait_for" in options and not Path(options["wait_for"]).exists():
        time.sleep(0.02)
    if "journal" in options:
        note(options["journal"], "end")
    for line in options.get("prints", ()):
        print(line)
    for _ in range(options.get("chatter", 0)):
        print("x" * 99)
    if "broken" in (*loaded.values(), *adapters.values()):
        sys.exit("ValueError: bad weights")
    if "fail_if" in options and Path(options["fail_if"]).exists():
        cause = options.get("fail_with", "ValueError: bad weights")
        sys.exit(f"(EngineCore pid=7) ERROR 01-01 00:00:00 [core.py:1] {cause}")


start()
app = web.Application(client_max_size=2**30)
app.router.add_get("/draftgate/stats", stats)
app.router.add_put("/draftgate/length", set_length)
app.router.add_put("/draftgate/names", set_names)
app.router.add_route("*", "/draftgate/responses", responses)
app.router.add_get("/metrics", metrics)
app.router.add_get("/draftgate/abilities", abilities)
app.router.add_route("*", "/{_:load|sleep|wake_up|reset_prefix_cache}", control)
app.router.add_post("/v1/{_:(un)?load}_lora_adapter", change_adapter)
app.router.add_route("*", "/v1/responses/{id:(?!render)[^/]+}{_:(/cancel)?}", find_response)
app.router.add_post("/{route:.*}", generate)
app.router.add_get("/{route:(?!v1/models).*}", control)
web.run_app(
    app,
    path=launch["socket"],
    loop=uvloop.new_event_loop(),
    handle_signals=False,
    handler_cancellation=True,
    access_log=None,
    backlog=2048,
    print=None,
)
