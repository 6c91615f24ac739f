"""What the nodes of a model must agree on."""

import contextlib
import json
from collections.abc import Iterable
from typing import Any

from draftgate import __version__
from draftgate.config.dump import digest
from draftgate.config.schema import Model
from draftgate.config.vllm.facts import target_vllm
from draftgate.messages.nodes import ConfigDigest
from draftgate.supervisor.setup import Choice

_PER_NODE = ("node_rank", "headless", "master_addr", "device_ids", "download_dir", "hf_token")


def digest_of(model: Model, choice: Choice) -> ConfigDigest:
    drafter, plan = choice.drafter, choice.plan
    parts: dict[str, Any] = {
        "draftgate's version": __version__,
        "vLLM's version": target_vllm(plan.env).installed,
        "the model": model.model,
        "per_request_length": model.per_request_length,
    }
    if speculation := plan.speculation:
        # Where the length can vary, the leader says which to start with.
        lengths = speculation.candidates or speculation.length
        parts["the drafter"] = speculation.vllm_config
        parts["the lengths"] = [lengths, speculation.default_length]
    # With the model's own value, so that nodes which agree on a drafter also agree on `none`.
    for key in sorted((model.engine | plan.engine).keys() - {*_PER_NODE}):
        parts[f"engine.{key}"] = [_plain(model.engine.get(key)), _plain(plan.engine.get(key))]
    return ConfigDigest(drafter=drafter, parts={name: digest(part) for name, part in parts.items()})


def disagreement(rank: int, wanted: ConfigDigest, offers: Iterable[ConfigDigest]) -> str | None:
    """None if the node can start what the leader wants."""
    offers = list(offers)
    if any(not wanted.differences(offer) for offer in offers):
        return None
    namesakes = [offer for offer in offers if offer.drafter == wanted.drafter]
    if not namesakes and len(offers) != 1:
        return f"node {rank} does not declare the drafter {wanted.drafter!r}"
    theirs = (namesakes or offers)[-1]
    who = f"node 0, with the drafter {wanted.drafter!r}, and node {rank}, with {theirs.drafter!r},"
    who = f"nodes 0 and {rank}" if namesakes else who
    return f"{who} differ in {', '.join(wanted.differences(theirs))}"


def _plain(value: Any) -> Any:
    """A flag's 0.90 is a file's 0.9."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value
