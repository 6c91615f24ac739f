"""LoRA adapters in the workers. `engine/adapters.py` is the other half."""

import functools
import logging
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from draftgate.host.files import Stamp, stamp_of
from draftgate.messages.variables import FOLDER_VARIABLE

logger = logging.getLogger("vllm.draftgate")


def lost_mark(adapter_id: int) -> Path:
    """A worker makes this file before it runs a step without that adapter's weights."""
    return Path(os.environ[FOLDER_VARIABLE], f"lost-adapter-{adapter_id}")


def survive_lost_files(module: ModuleType) -> None:
    """vLLM reads an evicted adapter again within a step, where any error kills the engine."""
    kind = module.LRUCacheWorkerLoRAManager
    build, load, activate = kind.__init__, kind._load_adapter, kind._apply_adapters
    stamps: dict[int, Stamp | None] = {}

    def init(self: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        build(self, vllm_config, *args, **kwargs)
        # A mark on another node would not be seen.
        self.draftgate_marks = vllm_config.parallel_config.nnodes == 1 and (
            vllm_config.parallel_config.distributed_executor_backend != "ray"
        )

    def load_unchanged(self: Any, request: Any) -> Any:
        stamp = stamp_of(request.lora_path)
        if stamps.get(request.lora_int_id, stamp) != stamp and self.draftgate_marks:
            raise OSError(f"the files of the adapter {request.lora_name} have changed or gone")
        loaded = load(self, request)
        stamps[request.lora_int_id] = stamp
        return loaded

    def activate_or_mark(self: Any, requests: Any) -> None:
        for request in filter(None, requests if self.draftgate_marks else ()):
            try:
                self.add_adapter(request)
            except Exception as error:
                logger.warning("Its requests will fail: %s", error)
                lost_mark(request.lora_int_id).touch()
                with self.dummy_lora_cache():
                    if len(manager := self._adapter_manager) >= manager.capacity:
                        manager.remove_oldest_adapter()
                    self.add_dummy_lora(request, self.get_dummy_lora_warmup_rank(1))
        activate(self, requests)

    kind.__init__, kind._load_adapter = init, load_unchanged
    kind._apply_adapters = activate_or_mark


def refuse_in_part(module: ModuleType) -> None:
    """By default vLLM leaves out an adapter's embeddings and output layer, and only logs that."""
    kind = module.LoRAModelManager

    @functools.wraps(kind.warn_disabled_embedding_modules)
    def refuse(self: Any, adapter: Any) -> None:
        changed = {name.rpartition(".")[2] for name in adapter.loras}
        if ignored := changed & self.disabled_embedding_modules:
            raise ValueError(
                f"The adapter changes {' and '.join(sorted(ignored))}, which this engine would "
                "ignore. Set `enable_lora_embedding_modules: true` under the model's `engine`."
            )

    kind.warn_disabled_embedding_modules = refuse


def tell_versions_apart(module: ModuleType) -> None:
    """vLLM compares by name, so it would activate only one of an old and a new version."""
    kind = module.LoRARequest

    def key(request: Any) -> tuple[str, int]:
        return request.lora_name, request.lora_int_id

    kind.__eq__ = lambda self, other: isinstance(other, kind) and key(self) == key(other)
    kind.__hash__ = lambda self: hash(key(self))


def share_plain_layers(kind: str) -> Callable[[ModuleType], None]:
    """A head that shares a layer with its target would get the adapters' wrapper around it.

    That expects the target's batch, and fails on the head's.
    """

    def patch(module: ModuleType) -> None:
        load = getattr(module, kind).load_model

        @functools.wraps(load)
        def load_model(self: Any, target: Any) -> None:
            from vllm.lora.layers.base import BaseLayerWithLoRA

            load(self, target)
            for parent in set(self.model.modules()) - set(target.modules()):
                for name, child in list(parent.named_children()):
                    if isinstance(child, BaseLayerWithLoRA):
                        setattr(parent, name, child.base_layer)

        getattr(module, kind).load_model = load_model

    return patch


def mask_base_rows(ops: ModuleType) -> bool:
    """A row with no adapter has the index -1, which picks the last slot's weights."""
    import torch

    one, output = torch.ones(1, 1, device="cpu"), torch.zeros(1, 1, device="cpu")
    ops.bgmv_expand(one, one[None], output, torch.tensor([-1], device="cpu"))
    if not output.any():
        return False

    def masked(expand: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(expand)
        def expand_own(x: Any, weights: Any, y: Any, slots: Any, *args: Any, **kwargs: Any) -> None:
            expand(x.masked_fill((slots == -1)[:, None], 0), weights, y, slots, *args, **kwargs)

        return expand_own

    for name in ("bgmv_expand", "bgmv_expand_slice"):
        setattr(ops, name, masked(getattr(ops, name)))
    return True
