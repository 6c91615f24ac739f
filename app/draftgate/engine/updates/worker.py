"""Runs in each worker: reads revisions beside the engine's steps, and switches between them."""

import threading
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from vllm.config import set_current_vllm_config

from draftgate.engine.updates.weights import LARGEST, Head, Snapshot, Tensors
from draftgate.messages.updates import BASE, HeadOrder, HeadReport

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Revisions:
    def __init__(self, head: Head, vocabulary: int) -> None:
        self._head, self._vocabulary = head, vocabulary
        self._loaded = BASE
        self._held: dict[str, Snapshot] = {}
        self._reading: tuple[str, Future[Tensors]] | None = None

    def read(self, name: str, files: tuple[str, ...]) -> bool:
        """Whether it is ready to be loaded. Raises what is wrong with it."""
        if name == BASE or name in self._held:
            return True
        if not self._reading or self._reading[0] != name:
            self._reading = name, Future()
            # A daemon, since a hung mount must hold up neither the steps nor the engine's end.
            threading.Thread(target=self._fill, args=(self._reading[1], files), daemon=True).start()
        if not (future := self._reading[1]).done():
            return False
        if error := future.exception():
            self._reading = None
            raise error
        return True

    def switch(self, name: str, *, for_good: bool) -> None:
        if name != self._loaded:
            if not self._held:
                self._held[BASE] = self._head.snapshot()
            if name in self._held:
                self._head.restore(self._held[name])
            else:
                self._load(name)
            self._loaded = name
        if for_good:
            self._reading = None
            self._held = {key: each for key, each in self._held.items() if key in (BASE, name)}

    def _load(self, name: str) -> None:
        reading, self._reading = self._reading, None
        if not reading or reading[0] != name:
            raise LookupError("it has not been read")
        try:
            self._head.load(reading[1].result(0))
            self._held[name] = self._head.snapshot()
        except Exception:
            self._head.restore(self._held[self._loaded])
            raise

    def _fill(self, future: Future[Tensors], files: tuple[str, ...]) -> None:
        try:
            # Not mapped: a file that is cut short meanwhile would kill the process.
            shards = (load(Path(file).read_bytes()).items() for file in files)
            tensors = {
                name: each for shard in shards for name, each in shard if self._head.takes(name)
            }
            for name, tensor in tensors.items():
                self._check(name, tensor)
            future.set_result(tensors)
        except SafetensorError as error:
            future.set_exception(ValueError(f"a file of it is cut short or damaged ({error})"))
        except Exception as error:
            future.set_exception(error)

    def _check(self, name: str, tensor: Any) -> None:
        wanted = (torch.int32, torch.int64) if "d2t" in name else _FLOATS
        if tensor.dtype not in wanted and "t2d" not in name:
            raise ValueError(
                f"its tensor {name} is of {tensor.dtype}, which the head does not take"
            )
        if "d2t" in name:
            # An index past the vocabulary would kill the engine at its first draft.
            tokens = torch.arange(len(tensor)) + tensor
            if not (tokens.min() >= 0 and tokens.max() < self._vocabulary):
                raise ValueError("its d2t names tokens that the target does not have")
        elif tensor.is_floating_point() and not tensor.abs().max() < LARGEST:
            raise ValueError(f"its tensor {name} holds NaN, or values too large to be trained")


def handle(worker: Any, order: HeadOrder) -> HeadReport:
    """For `collective_rpc`. It raises nothing, since vLLM may take that for the worker's death."""
    runner, config, began = worker.model_runner, worker.vllm_config, time.perf_counter()
    try:
        if (model := runner.get_draft_model()) is None:  # An earlier stage of a pipeline.
            return HeadReport()
        if not hasattr(runner, "draftgate_revisions"):
            head = Head(model, runner.get_model(), runner.device)
            if obstacle := _obstacle(head, runner.device, config):
                return HeadReport(obstacle=obstacle)
            runner.draftgate_revisions = Revisions(head, config.model_config.get_vocab_size())
    except Exception as error:
        return HeadReport(obstacle=f"draftgate cannot reach the head in this vLLM ({error!r})")
    try:
        if order.verb == "read":
            return HeadReport(
                waits=not runner.draftgate_revisions.read(order.revision, order.files)
            )
        with torch.inference_mode(), set_current_vllm_config(config):
            runner.draftgate_revisions.switch(order.revision, for_good=order.verb == "serve")
    except Exception as error:
        return HeadReport(error=str(error)[:400] or repr(error))
    return HeadReport(seconds=time.perf_counter() - began)


def _obstacle(head: Head, device: Any, config: Any) -> str | None:
    if head.is_quantised:
        return "the head is quantised"
    if device.type == "cpu" and not config.model_config.enforce_eager:
        return "on a CPU, compiled code holds on to the old weights. Set enforce_eager"
    return None
