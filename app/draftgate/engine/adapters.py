"""LoRA adapters in the engine's first process. `patches/answers/lora.py` is the other half."""

import asyncio
import contextlib
import copy
import inspect
import itertools
from collections import Counter
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

from vllm.exceptions import VLLMNotFoundError

from draftgate.engine.continuation.identity import weights_digest
from draftgate.engine.patches.answers.lora import lost_mark
from draftgate.host.files import Stamp, stamp_of

Run = Callable[..., AsyncIterator[Any]]


class AdapterVersions:
    """Each load is a version of its own, so that no answer mixes two sets of weights."""

    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        """Of each name's latest weights."""
        self._digests: dict[int, str] = {}
        self._ids = itertools.count(1)
        self._loads: Counter[tuple[str, str]] = Counter()
        self._origins: dict[int, tuple[str, Stamp | None]] = {}
        self._renewed: dict[int, Any] = {}

    def watch(self, engine: Any) -> None:
        self._add, engine.add_lora = engine.add_lora, self.add
        engine.generate, engine.encode = self.guard(engine.generate), self.guard(engine.encode)

    def digest_of(self, adapter: Any) -> str:
        """One that was not loaded through `add` is known by its path."""
        return self._digests.get(adapter.lora_int_id) or str(adapter.lora_path)

    async def add(self, request: Any) -> Any:
        """Changes `request`, which vLLM then keeps for that adapter's requests."""
        path = request.lora_path
        stamp = await asyncio.to_thread(stamp_of, path)
        # Left on, this would have the files read again in every step.
        request.lora_int_id, request.load_inplace = next(self._ids), False
        if Path(path).is_dir():
            # The prefix cache knows an adapter by its name and by this text.
            request.lora_path += "/." * self._loads[request.lora_name, path]
            self._loads[request.lora_name, path] += 1
        self._origins[request.lora_int_id] = path, stamp
        added = await self._add(request)
        digest = await asyncio.to_thread(weights_digest, path, stamp)
        self.digests[request.lora_name] = self._digests[request.lora_int_id] = digest
        return added

    def guard(self, run: Run) -> Run:
        bind = inspect.signature(run).bind

        def guarded(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
            call = bind(*args, **kwargs)
            return (
                self._run(run, call) if call.arguments.get("lora_request") else run(*args, **kwargs)
            )

        return guarded

    async def _run(self, run: Any, call: inspect.BoundArguments) -> AsyncIterator[Any]:
        adapter = call.arguments["lora_request"] = await self._usable(
            call.arguments["lora_request"]
        )
        mark = lost_mark(adapter.lora_int_id)
        async with contextlib.aclosing(run(*call.args, **call.kwargs)) as outputs:
            async for output in outputs:
                if mark.exists():
                    raise _lost(adapter)
                yield output

    async def _usable(self, adapter: Any) -> Any:
        """One that was lost is loaded again once its files are back as they were."""
        while renewed := self._renewed.get(adapter.lora_int_id):
            adapter = renewed
        if not lost_mark(adapter.lora_int_id).exists():
            return adapter
        path, stamp = self._origins[adapter.lora_int_id]
        if await asyncio.to_thread(stamp_of, path) != stamp:
            raise _lost(adapter)
        renewed = copy.copy(adapter)
        renewed.lora_path = path
        await self.add(renewed)
        self._renewed[adapter.lora_int_id] = renewed
        return renewed


def _lost(adapter: Any) -> Exception:
    error: Exception = VLLMNotFoundError(
        f"The adapter '{adapter.lora_name}' left memory for others, and its files have since "
        "changed or gone. Put them back, load it again, or unload it."
    )
    return error
