"""Where vLLM fetches a request's media from, and whose media a client's id names."""

import base64
import contextlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO

import huggingface_hub
import pytest
from PIL import Image

from tests.harness import key_file, key_of, probe, serve
from tests.tiny import ENGINE
from tests.tiny.pairs import ONE_THREAD

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.latest]

REPO = "HuggingFaceTB/SmolVLM-256M-Instruct"
REFUSED = "public addresses only"


def picture():
    Image.new("RGB", (16, 16), "red").save(file := BytesIO(), "PNG")
    return file.getvalue()


@contextlib.contextmanager
def mock():
    """Its port, and the paths that it was asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("Location", f"http://127.0.0.1:{self.server.server_port}/inner")
            self.end_headers()
            self.wfile.write(picture())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port, asked
        server.shutdown()


def small_model(folder):
    """SmolVLM's processor and template, before one narrow layer of random weights."""
    for name in huggingface_hub.list_repo_files(REPO):
        if name.endswith((".json", ".txt")) and "/" not in name:
            shutil.copy(huggingface_hub.hf_hub_download(REPO, name), folder)
    config = json.loads((folder / "config.json").read_text())
    small = {"num_hidden_layers": 1, "intermediate_size": 64}
    config["text_config"] |= small
    config["vision_config"] |= small | {"hidden_size": 64, "num_attention_heads": 1}
    (folder / "config.json").write_text(json.dumps(config))
    engine = ENGINE | {"load_format": "dummy", "limit_mm_per_prompt": {"image": 1}}
    engine["mm_processor_kwargs"] = {"size": {"longest_edge": 512}}
    return {"model": str(folder), "engine": engine, "env": ONE_THREAD}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, vllm):
    config = {"models": {"m": small_model(tmp_path_factory.mktemp("model"))}}
    env = key_file(tmp_path_factory.mktemp("keys"), "search", "ads")
    with serve(config, env=env, vllm=vllm) as gateway:
        yield gateway


def show(gateway, tenant, url, **part):
    content = [{"type": "image_url", "image_url": url and {"url": url}, **part}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
    return gateway.http.post("/v1/chat/completions", json=body, headers=key_of(tenant))


def test_an_image_on_loopback_is_not_fetched_by_address_or_by_name(gateway):
    with mock() as (port, asked):
        for host in ("127.0.0.1", "localhost", "[::ffff:127.0.0.1]"):
            refused = show(gateway, "ads", f"http://{host}:{port}/a.png")
            assert refused.is_client_error and REFUSED in refused.text, refused.text
        assert asked == []


def test_an_id_names_the_tenants_own_image_alone(gateway):
    url = f"data:image/png;base64,{base64.b64encode(picture()).decode()}"
    assert show(gateway, "search", url, uuid="scan").is_success
    assert show(gateway, "search", None, uuid="scan").is_success
    theirs, unknown = (show(gateway, "ads", None, uuid=name) for name in ("scan", "none"))
    assert theirs.is_client_error and theirs.text == unknown.text


def test_a_listed_host_may_be_private_but_not_lead_to_another_that_is(vllm):
    with mock() as (port, asked):
        urls = [f"http://localhost:{port}/{path}" for path in ("listed", "moved")]
        blocking, awaited = probe("media_probe", vllm, {"allowed": ["localhost"], "urls": urls})
    for fetched, redirected in (blocking, awaited):
        assert fetched == "16" and REFUSED in redirected
    assert asked == ["/listed", "/moved"] * 2
