"""The `vllm:*` series of several engines as one valid exposition."""

import re
from collections.abc import Mapping

_SAMPLE = re.compile(r"([^{ ]+)(?:\{(.*)\})? ([^}]*)")
_HAS_MODEL_NAME = re.compile(r'(?:^|",)model_name="')


def merge(pages: Mapping[str, str]) -> str:
    """`pages` holds each model's `/metrics`. A family may stand only once, all in one place."""
    comments: dict[str, dict[str, str]] = {}
    samples: dict[str, list[str]] = {}
    for model, page in pages.items():
        family = ""
        for line in page.split("\n"):
            if line.startswith(("# HELP ", "# TYPE ")):
                _, kind, family = line.split(" ", 3)[:3]
                comments.setdefault(family, {}).setdefault(kind, line)
            elif line.startswith("vllm:"):
                samples.setdefault(family, []).append(_labelled(line, model))
    return "".join(
        f"{line}\n"
        for family, lines in samples.items()
        for line in (*comments.get(family, {}).values(), *lines)
    )


def _labelled(line: str, model: str) -> str:
    """A few of vLLM's series lack `model_name`, and those of two engines would collide."""
    sample = _SAMPLE.fullmatch(line)
    if not sample or _HAS_MODEL_NAME.search(sample[2] or ""):
        return line
    escaped = model.replace("\\", "\\\\").replace('"', '\\"')
    labels = ",".join(filter(None, [f'model_name="{escaped}"', sample[2]]))
    return f"{sample[1]}{{{labels}}} {sample[3]}"
