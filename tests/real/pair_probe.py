"""Run under a vLLM: reads `vllm serve` lines as JSON, and prints why it refuses each, or null."""

import json
import sys

from huggingface_hub import constants
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from draftgate.engine import cpu
from draftgate.engine.vllm_api import cli_args


def refusal(parser, words):
    try:
        args = parser.parse_args(words)
        args.model, args.skip_tokenizer_init = args.model_tag, True
        AsyncEngineArgs.from_cli_args(args).create_engine_config()
    except (Exception, SystemExit) as error:
        return repr(error)[:600]
    return None


if __name__ == "__main__":
    constants.HF_HUB_OFFLINE = True
    cpu.inspect_models_in_place()
    parser = cli_args.make_arg_parser(FlexibleArgumentParser())
    print(
        json.dumps({name: refusal(parser, words) for name, words in json.load(sys.stdin).items()})
    )
