"""The hub's files and listings on loopback, with its status codes and error headers."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from tests.unit.checkpoints import header

WEIGHTS = b"\0" * 100_000
COMMIT = "c0" * 20


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}  # by repository, revision and name
        self.tokens = {}  # of the gated repositories
        self.requests = []
        self.sent = 0
        self.honours_ranges = True
        self.status = None
        self.busy = 0  # so many requests get a 429
        self.answering = threading.Event()
        self.answering.set()
        self.finishing = threading.Event()  # whole weights stop halfway until it is set
        self.finishing.set()

    def publish(self, repo, config, tensors=None, revision="main", folder=""):
        files = self.files.setdefault(repo, {}).setdefault(revision, {})
        files[f"{folder}config.json"] = json.dumps(config).encode()
        if tensors is not None:
            files[f"{folder}model.safetensors"] = header(tensors) + WEIGHTS
        return files

    def handle_error(self, request, client_address):
        """A client that hangs up once it has a header is doing as it should."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.answering.wait(30)
        if listing := re.match("/api/models/([^/]+/[^/?]+)(/tree/)?", self.path):
            return self.describe(*listing.groups())
        repo, revision, name = map(
            unquote, re.match("/(.+)/resolve/(.+?)/(.+)", self.path).groups()
        )
        revision = "main" if revision == COMMIT else revision
        hub.requests.append((repo, name))
        if hub.busy > 0:
            hub.busy -= 1
            return self.answer(429, **{"Retry-After": "1"})
        if hub.status:
            return self.answer(hub.status)
        if repo not in hub.files:
            return self.answer(401, **{"X-Error-Message": "Invalid username or password."})
        if repo in hub.tokens and self.headers["Authorization"] != f"Bearer {hub.tokens[repo]}":
            return self.answer(401, **{"X-Error-Code": "GatedRepo"})
        if revision not in hub.files[repo]:
            return self.answer(404, **{"X-Error-Code": "RevisionNotFound"})
        if (data := hub.files[repo][revision].get(name)) is None:
            return self.answer(404, **{"X-Error-Code": "EntryNotFound"})
        if hub.honours_ranges and self.headers["Range"]:
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            return self.answer(206, data[first : last + 1])
        stamps = {"ETag": hashlib.sha1(data).hexdigest(), "X-Repo-Commit": COMMIT}
        return self.answer(200, data, **stamps)

    do_HEAD = do_GET

    def describe(self, repo, tree):
        if repo not in self.server.files:
            return self.answer(401)
        files = self.server.files[repo]["main"]
        entries = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        about = {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        return self.answer(200, json.dumps(entries if tree else about).encode())

    def answer(self, status, body=b"", **headers):
        self.server.sent += len(body)
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2])
            if status == 200 and self.path.endswith(".safetensors"):
                self.server.finishing.wait(300)
            self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *_):
        pass


@contextmanager
def serving(monkeypatch, home):
    """A hub that the environment points at, with an empty cache and no token."""
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("draftgate.drafters.checkpoints.hub.PAUSES", (0, 0))
    with Hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(home))
        monkeypatch.setenv("HF_HUB_CACHE", str(home / "hub"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.answering.set()
            hub.finishing.set()
            hub.shutdown()
