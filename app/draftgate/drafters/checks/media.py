"""Whether a target's images and video can be served."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from draftgate.config.fields import as_mapping
from draftgate.config.vllm.facts import target_vllm
from draftgate.drafters.checkpoints.checkpoint import Checkpoint, Settings
from draftgate.drafters.checks.vllm_support import refuse
from draftgate.drafters.findings import Report


def takes_media(options: Mapping[str, Any], kinds: Iterable[str]) -> bool:
    """Whether an engine with these options takes any of these kinds of media."""
    limits = Settings(as_mapping(options.get("limit_mm_per_prompt")) or {})
    counts = (limits.section(kind).values.get("count", limits.get(kind)) for kind in kinds)
    return not options.get("language_model_only") and any(count != 0 for count in counts)


def check_front_end(
    target: Checkpoint, options: Mapping[str, Any], env: Mapping[str, str], report: Report
) -> None:
    vllm = target_vllm(env)
    kinds = vllm.facts.rust_only.get(target.architecture, ())
    if not takes_media(options, kinds) or options.get("model_impl") == "transformers":
        return
    message = (
        f"in {vllm.name}, only the Rust front end reads the {' and '.join(kinds)} input of "
        f"{target.architecture}, and draftgate runs the Python one. To serve text, add "
        "--language-model-only. For media, use `vllm serve`."
    )
    # vLLM's own advice. It lets the engine start, but each request with media then fails.
    if env.get("VLLM_USE_RUST_FRONTEND", os.environ.get("VLLM_USE_RUST_FRONTEND")) == "1":
        report.warning(message)
    else:
        refuse(vllm, report, message, "model")
