"""Every route in vLLM's source, whichever model or switch it takes to get it."""

import ast
from pathlib import Path

import vllm

_METHODS = ("get", "post", "put", "patch", "delete", "websocket")


def routes() -> list[str]:
    found = set()
    for file in Path(vllm.__file__).with_name("entrypoints").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            calls = getattr(node, "decorator_list", [])
            if isinstance(node, ast.Call) and _name(node) == "add_api_route":
                calls = [node]
            for call in calls:
                found |= _routes(call) if isinstance(call, ast.Call) else set()
    return sorted(found)


def _name(call: ast.Call) -> str:
    return getattr(call.func, "attr", "")


def _routes(call: ast.Call) -> set[str]:
    path = getattr(call.args[0], "value", None) if call.args else None
    if not (isinstance(path, str) and path.startswith("/")):
        return set()
    listed = [ast.literal_eval(each.value) for each in call.keywords if each.arg == "methods"]
    methods = [_name(call).upper()] if _name(call) in _METHODS else (listed or [["GET"]])[0]
    return {f"{method} {path}" for method in methods}
