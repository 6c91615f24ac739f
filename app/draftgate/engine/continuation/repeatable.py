"""Makes a stream's ids and times follow from its journal, so that a replay gives the same ones."""

import hashlib
import importlib
import random
import sys
import time
import uuid
from types import SimpleNamespace
from typing import Any

from draftgate.engine.continuation.journal import current

_CLOCKS = (
    "vllm.entrypoints.openai.chat_completion.serving",
    "vllm.entrypoints.openai.completion.serving",
    "vllm.entrypoints.openai.responses.serving",
)


def make_repeatable(engine: Any) -> None:
    random_uuid, assign = uuid.uuid4, engine.input_processor.assign_request_id

    def uuid4() -> uuid.UUID:
        if not (journal := current.get()):
            return random_uuid()
        # Counted by caller, so that an id which only one of the two engines makes shifts no other.
        caller = sys._getframe(1)
        place = f"{caller.f_code.co_name} {caller.f_back and caller.f_back.f_code.co_name}"
        journal.ids[place] += 1
        seed = f"{journal.start.secret} {place} {journal.ids[place]}"
        return uuid.UUID(bytes=hashlib.sha256(seed.encode()).digest()[:16], version=4)

    def assign_request_id(request: Any) -> None:
        # The engine's own id must differ from that of an earlier try, which it may still hold.
        token = current.set(None)
        try:
            assign(request)
        finally:
            current.reset(token)

    def now() -> float:
        return journal.start.time if (journal := current.get()) else time.time()

    modules = [importlib.import_module(name) for name in _CLOCKS]
    clock = SimpleNamespace(**vars(time) | {"time": now})
    for module in (each for each in modules if each.time):
        module.time = clock  # type: ignore[attr-defined]
    uuid.uuid4, engine.input_processor.assign_request_id = uuid4, assign_request_id
    if mistral := sys.modules.get("vllm.parser.mistral"):
        mistral.choices = _choices  # type: ignore[attr-defined]


def _choices(*args: Any, **kwargs: Any) -> Any:
    """Mistral's tool calls have ids of nine random letters."""
    return random.Random(uuid.uuid4().int).choices(*args, **kwargs)
