"""Prints, as JSON, the graphs that a GPU would capture for each case, and which batch takes which.

python -m tests.real.graph_probe < CASES_JSON

A case is an entry of a config's `models`. It goes through `plan_drafter` and `LengthControl`
to vLLM's config, graph planner and dispatcher. Only the device is made up, and nothing is captured.
"""

import json
import os
import pickle
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

from vllm.config import VllmConfig
from vllm.config.compilation import CUDAGraphMode
from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs
from vllm.platforms import Platform, current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.worker.gpu import cudagraph_utils
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

from draftgate.config.schema import Model
from draftgate.drafters.checkpoints.checkpoint import CheckpointCache
from draftgate.drafters.plan import plan_drafter
from draftgate.engine import cpu
from draftgate.engine.length.control import LengthControl
from draftgate.engine.options import parse_options
from draftgate.messages.launch import Launch

# Memory in GiB and compute capability, by which vLLM picks its defaults.
GPUS = {"H100": (80, 90), "L40S": (48, 89), "B200": (180, 100)}
MIXED_TOKENS = 1100
"""Mixed batches are tried up to here, which is past the piecewise graphs of all but a B200."""


def pretend_gpu(name):
    memory, capability = GPUS[name]
    platform, batch_defaults = type(current_platform), EngineArgs.get_batch_defaults

    def gpu_batch_defaults(world_size):
        with patch.multiple(
            platform,
            is_cpu=lambda _: False,
            get_device_total_memory=lambda _: memory * 2**30,
            get_device_name=lambda _: name,
        ):
            return batch_defaults(world_size)

    def record(manager, *args, **kwargs):
        manager.graphs = dict.fromkeys(manager._capture_descs.get(CUDAGraphMode.FULL, ()))
        manager._graphs_captured = True

    def capture_defaults(self, config):
        if capability == 100:
            sys.modules.setdefault("vllm._C_stable_libtorch", SimpleNamespace())
            from vllm.platforms.cuda import CudaPlatformBase

            return CudaPlatformBase.get_cudagraph_capture_defaults(self, config)
        return Platform.get_cudagraph_capture_defaults(self, config)

    rank = SimpleNamespace(is_first_rank=True, is_last_rank=True)
    stack = ExitStack()
    for stand_in in [
        patch.multiple(
            platform,
            support_static_graph_mode=lambda _: True,
            check_and_update_config=lambda *_: None,
            get_global_graph_pool=lambda _: None,
            is_device_capability_family=lambda _, family: family == capability,
            get_cudagraph_capture_defaults=capture_defaults,
        ),
        patch.object(EngineArgs, "get_batch_defaults", staticmethod(gpu_batch_defaults)),
        patch.object(cudagraph_utils, "get_pp_group", lambda: rank),
        patch.object(CudaGraphManager, "capture", record),
    ]:
        stack.enter_context(stand_in)
    return stack


def configure(entry):
    model = Model.model_validate(entry)
    plan = plan_drafter("probed", model, model.drafter, CheckpointCache())
    assert not plan.errors, plan.errors
    speculation = plan.speculation
    args = parse_options(model.model, plan.engine)
    args.speculative_config = speculation and dict(speculation.vllm_config)
    lengths = LengthControl(
        Launch.model_construct(speculation=speculation, per_request_length=False)
    )
    lengths.prepare(args)
    engine_args = AsyncEngineArgs.from_cli_args(args)
    return engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER), speculation


def managers(config):
    """The target's graph manager, and those that the drafter's own class makes."""
    config.__post_init__()  # as vLLM's EngineCore does
    mode = config.compilation_config.cudagraph_mode
    query_lens = config.get_decode_cudagraph_query_lens(config.uniform_decode_query_len)
    found = {"target": CudaGraphManager(config, "cpu", mode, query_lens)}
    found["target"].capture()
    if not (drafter := config.speculative_config):
        return found
    speculator = SimpleNamespace()
    kind = resolve_obj_by_qualname(drafter.speculator_config.speculator_class)
    if hasattr(kind, "load_model") and drafter.draft_model_config is not config.model_config:
        speculator = object.__new__(kind)
        vars(speculator).update(
            vllm_config=config,
            device="cpu",
            max_num_reqs=config.scheduler_config.max_num_seqs,
            num_speculative_steps=config.num_speculative_tokens,
            num_query_per_req=getattr(drafter.speculator_config, "num_query_tokens", None),
            enable_adaptive_verification=False,
            context_kv_only=False,
            _replicated_pcp_draft=False,
            attn_cg_support=SimpleNamespace(min_cg_support=AttentionCGSupport.ALWAYS),
        )
        speculator.init_cudagraph_manager(mode)
    for part, name in [("first", "prefill"), ("steps", "decode"), ("block", "query")]:
        manager = getattr(speculator, f"{name}_cudagraph_manager", None)
        if manager is None or (part == "steps" and config.num_speculative_tokens == 1):
            continue
        found[part] = manager
        if part == "steps":
            # The dearer case: a backend that fuses the steps needs a graph for each number of them.
            varies = drafter.uses_dynamic_speculative_decoding()
            manager.capture(*[None] * 6, specialize_spec_tokens=varies)
        else:
            CudaGraphManager.capture(manager)
    return found


def decode_batches(part, manager, length, spare):
    """For each batch size from 1, whether it gets a full graph, and the requests it pads to."""
    width = length + spare if part in ("target", "first") else manager.decode_query_len
    rows = []
    for requests in range(1, manager.max_num_reqs + 1):
        graph = manager.dispatch(requests, requests * width, width, 0)
        if part == "steps":
            graph = manager.specialize_spec_tokens(graph, length)
        rows.append((graph.cg_mode == CUDAGraphMode.FULL, graph.num_tokens / width))
    return rows


def describe(config, lengths):
    found, longest = managers(config), config.num_speculative_tokens
    shortest = {"target": 0, "first": 1, "block": 1, "steps": 2}  # the length that runs each part
    target = found["target"]
    mixed = (target.dispatch(1, tokens, None, 0) for tokens in range(1, MIXED_TOKENS))
    return {
        "max_num_seqs": target.max_num_reqs,
        "graphs": {part: len(manager.graphs) for part, manager in found.items()},
        "piecewise": len(target._capture_descs.get(CUDAGraphMode.PIECEWISE, ())),
        "widest": max((graph.num_tokens for graph in target.graphs), default=0),
        "mixed": [graph.num_tokens if graph.cg_mode else None for graph in mixed],
        "decode": {
            length: {
                part: decode_batches(part, manager, length, manager.decode_query_len - longest)
                for part, manager in found.items()
                if length >= shortest[part]
            }
            for length in lengths
        },
    }


def in_worker(config, lengths, gpu):
    """The description by a fresh process, which has only the config and the environment."""
    run = subprocess.run(
        [sys.executable, "-m", __spec__.name, "worker"],
        input=pickle.dumps((config, lengths, gpu)),
        env=os.environ | {"TEST_COLD_START": "1"},
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(run.stdout.splitlines()[-1])


def probe(entry, gpu="H100", worker=False, unbounded=False):
    """`auto`, and each of its lengths fixed. Length 0 is an engine with no drafter."""
    with pretend_gpu(gpu):
        with patch.dict(os.environ):
            config, speculation = configure(entry)
            lengths = sorted({*speculation.candidates, speculation.lookup_length})
            found = {"auto": describe(config, lengths), "default": speculation.default_length}
            if worker:
                found["worker"] = in_worker(config, lengths, gpu)
        if unbounded:
            names = ("_set_cudagraph_sizes", "get_decode_cudagraph_query_lens")
            own = {name: getattr(VllmConfig, name).__wrapped__ for name in names}
            with patch.dict(os.environ), patch.multiple(VllmConfig, **own):
                found["unbounded"] = describe(configure(entry)[0], lengths)
        found["fixed"] = {}
        for length in lengths:
            drafter = entry["drafter"] | {"num_speculative_tokens": length}
            drafter.pop("candidate_lengths", None)
            config, _ = configure(entry | {"drafter": drafter if length else "none"})
            found["fixed"][length] = describe(config, [length])
        return found


if __name__ == "__main__":
    cpu.inspect_models_in_place()
    if sys.argv[1:] == ["worker"]:
        config, lengths, gpu = pickle.load(sys.stdin.buffer)
        with pretend_gpu(gpu):
            print(json.dumps(describe(config, lengths)))
    else:
        print(json.dumps({name: probe(**case) for name, case in json.load(sys.stdin).items()}))
