"""Published models, for the tests that need real weights."""

from pathlib import Path

import huggingface_hub


def download(repo):
    """Its folder. File by file, since a mirror may serve a branch but not list its commit."""
    names = huggingface_hub.list_repo_files(repo)
    wanted = [n for n in names if n.endswith((".json", ".txt")) or n == "model.safetensors"]
    files = {n: huggingface_hub.hf_hub_download(repo, n) for n in wanted if "onnx" not in n}
    return str(Path(files["config.json"]).parent)
