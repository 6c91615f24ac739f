"""Loads each head beside a target with vLLM's own loader, and prints the class that it made."""

import json
import sys
import tempfile

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model


def loaded(target, method, head, is_first):
    drafter = {"method": method, "model": head, "num_speculative_tokens": 3}
    options = {"dtype": "float32", "enforce_eager": True, "max_model_len": 256}
    config = EngineArgs(target, speculative_config=drafter, **options).create_engine_config()
    with set_current_vllm_config(config):
        if is_first:
            init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
            initialize_model_parallel(1, 1)
        draft = config.speculative_config.draft_model_config
        assert not draft.uses_mrope
        return type(get_model(vllm_config=config, model_config=draft)).__name__


if __name__ == "__main__":
    torch.accelerator.empty_cache = lambda: None  # As its CPU worker has it.
    cases = json.load(sys.stdin)
    print(json.dumps([loaded(*case, number == 0) for number, case in enumerate(cases)]))
