"""Prints, as JSON, the vLLM config that `LengthControl` leads to for each case. Loads no weights.

python -m tests.real.auto_probe < CASES_JSON
"""

import asyncio
import json
import sys
from types import SimpleNamespace
from unittest.mock import patch

from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.core_client import AsyncMPClient
from vllm.v1.spec_decode.dynamic.utils import build_dynamic_sd_schedule_lookup

from draftgate.engine import cpu
from draftgate.engine.length.control import LengthControl
from draftgate.engine.options import parse_options
from draftgate.messages.launch import Launch, Speculation


def probe(
    model,
    options,
    speculation,
    per_request=False,
    older_client=False,
    configure=True,
    gpu=False,
    older_planner=False,
):
    launch = Launch.model_construct(
        speculation=speculation and Speculation(**speculation),
        per_request_length=per_request,
        metrics_window=60,
    )
    args = parse_options(model, options)
    args.speculative_config = speculation and dict(speculation["vllm_config"])
    lengths = LengthControl(launch)
    if older_client:
        del AsyncMPClient.call_utility_all_async
    if older_planner and hasattr(VllmConfig, "get_decode_cudagraph_query_lens"):
        del VllmConfig.get_decode_cudagraph_query_lens
    with patch.object(type(current_platform), "support_static_graph_mode", lambda _: gpu):
        lengths.prepare(args)
    found = {"scheduler": args.scheduler_cls, "asked": dict(args.speculative_config or {})}
    config = SimpleNamespace(speculative_config=SimpleNamespace(**found["asked"]))
    if configure:
        engine_args = AsyncEngineArgs.from_cli_args(args)
        config = engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER)
        drafter, largest = config.speculative_config, config.scheduler_config.max_num_seqs
        if table := drafter and drafter.num_speculative_tokens_per_batch_size:
            lookup = build_dynamic_sd_schedule_lookup(table, largest, config.num_speculative_tokens)
            found["by batch"] = lookup[1:]
    asyncio.run(lengths.attach(SimpleNamespace(vllm_config=config, engine_core=None)))
    return found | asyncio.run(lengths.read())[0].model_dump()


if __name__ == "__main__":
    cpu.inspect_models_in_place()
    print(json.dumps({name: probe(**case) for name, case in json.load(sys.stdin).items()}))
