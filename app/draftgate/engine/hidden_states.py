"""The KV connector that stores hidden states for `train`, on a CPU and a GPU alike.

vLLM's example copies through pinned memory on a CUDA stream, which a CPU engine lacks.
"""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from vllm.distributed.kv_transfer.kv_connector.v1 import example_hidden_states_connector as example

from draftgate.messages.training import SAMPLE, Extraction, Outcome

_NUMBER = re.compile(rf"-{SAMPLE}-(\d+)-")


class _Copied:
    """Stands for the CUDA event of a copy that is over."""

    def query(self) -> bool:
        return True


class SampleConnector(example.ExampleHiddenStatesConnector):  # type: ignore[misc]
    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        settings = self._kv_transfer_config.kv_connector_extra_config
        self._extraction = Extraction.model_validate(settings)
        self._room = self._extraction.room
        self.use_lock = False

    def request_finished(self, request: Any, block_ids: list[int]) -> Any:
        """In the scheduler. Only the file's name reaches the worker, so it carries the facts."""
        outcome = super().request_finished(request, block_ids)
        if pending := self._pending_saves.get(request.request_id):
            number = _NUMBER.search(request.request_id)
            tokens = len(pending.token_ids)
            # One that was dropped while it waited has nothing in the cache.
            cached = request.num_computed_tokens >= tokens
            answer = tokens - request.num_prompt_tokens if cached else 0
            pending.filename = f"{number[1]} {answer}" if number else ""
        return outcome

    def _submit_async_write(self, pending: Any) -> None:
        if not self._is_tp_rank_zero:
            return
        self._req_copy_events[pending.req_id] = _Copied()
        if not pending.filename:
            return  # The canary's.
        number, answer = map(int, pending.filename.split())
        outcome, data = self._sample(pending, answer)
        if number < self._extraction.prompts:
            outcome, data = ("full", b"") if len(data) > self._room else (outcome, data)
            self._room -= len(data)
        draft = Path(self._extraction.folder, f".{number}")
        draft.write_bytes(data)
        draft.replace(draft.with_name(f"{number}.{outcome}"))

    def _sample(self, pending: Any, answer_tokens: int) -> tuple[Outcome, bytes]:
        if answer_tokens < 2:
            return "empty", b""
        places = torch.arange(len(pending.token_ids))[-self._extraction.window :]
        blocks = torch.tensor(pending.block_ids)[places // self._block_size]
        slots = (blocks * self._block_size + places % self._block_size).to(self._kv_cache.device)
        states = example.extract_from_kv_cache(self._kv_cache, slots, len(slots))
        states = states[:, self._extraction.columns].to("cpu", torch.bfloat16)
        # Some hybrid models have given zeros, on which a head trains well and never drafts well.
        if not (states.isfinite().all() and states[-1].any(dim=-1).all()):
            return "unsound", b""
        tensors = {
            "hidden_states": states.contiguous(),
            "token_ids": pending.token_ids[places].long(),
            "loss_mask": places >= len(pending.token_ids) - answer_tokens,
        }
        return "safetensors", save(tensors)
