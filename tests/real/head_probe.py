"""Loads each head beside a target with vLLM's own loader, and prints the class that it made."""

import json
import sys
import tempfile

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model


def load(target, method, head, is_first):
    torch.accelerator.empty_cache = lambda: None  # As its CPU worker has it.
    drafter = {"method": method, "model": head, "num_speculative_tokens": 3}
    options = {"dtype": "float32", "enforce_eager": True, "max_model_len": 256}
    config = EngineArgs(target, speculative_config=drafter, **options).create_engine_config()
    with set_current_vllm_config(config):
        if is_first:
            init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
            initialize_model_parallel(1, 1)
        draft = config.speculative_config.draft_model_config
        assert not draft.uses_mrope
        return config, get_model(vllm_config=config, model_config=draft)


if __name__ == "__main__":
    cases = json.load(sys.stdin)
    heads = (load(*case, number == 0)[1] for number, case in enumerate(cases))
    print(json.dumps([type(head).__name__ for head in heads]))
