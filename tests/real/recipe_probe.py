"""Run under a vLLM: reads engines' settings as JSON, and prints what vLLM makes of each."""

import json
import os
import sys
from unittest import mock

from vllm import __version__, envs
from vllm.config import SpeculativeConfig
from vllm.config.speculative import SpeculativeMethod
from vllm.platforms import current_platform
from vllm.reasoning import ReasoningParserManager
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from draftgate.engine.options import check_speculative_keys, parse_options


def probe(model, engine, env, speculative):
    args = parse_options(model, engine)
    if args.attention_backend:
        AttentionBackendEnum[args.attention_backend.upper()]
    if args.reasoning_parser:
        assert args.reasoning_parser in ReasoningParserManager.list_registered()

    check_speculative_keys(speculative)
    assert speculative["method"] in SpeculativeMethod.__args__
    SpeculativeConfig._parse_attention_backend(speculative.get("attention_backend"))
    SpeculativeConfig._validate_moe_backend(speculative.get("moe_backend"))

    with mock.patch.dict(os.environ, env, clear=True):
        current_platform.validate_environ(hard_fail=True)
        for name in env.keys() & envs.environment_variables.keys():
            envs.environment_variables[name]()
    return {key: getattr(args, key) for key in ("tensor_parallel_size", "trust_remote_code")}


def outcome(settings):
    try:
        return probe(**settings)
    except Exception as error:
        return {"refused": repr(error)}


if __name__ == "__main__":
    outcomes = {name: outcome(settings) for name, settings in json.load(sys.stdin).items()}
    print(json.dumps({"version": __version__, "outcomes": outcomes}))
