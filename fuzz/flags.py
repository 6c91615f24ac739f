"""A command line is refused in our words, or gives a config that can be saved and read back.

Only the config is built: no path or address in a flag is ever opened.
"""

import json
from pathlib import Path

from draftgate.config.dump import to_yaml
from draftgate.config.flags.drafter import DRAFTER_OPTIONS
from draftgate.config.flags.parse import SHORT_FLAGS
from draftgate.config.flags.refused import REFUSED
from draftgate.config.load import load
from draftgate.config.schema import METHODS, MODEL_FLAGS, Drafter, Server
from draftgate.errors import ConfigError
from fuzz import assert_ours, stretch

_LINES = (
    "org/m --drafter ngram --spec-tokens auto --port 0 --api-key a b",
    "--enforce-eager org/m -tp 2 -O3 --no-enable-prefix-caching --max-model-len=8k",
    'm --speculative-config {"method":"ngram","prompt_lookup_max":4,"candidate_lengths":[1,2]}',
    'm -sc {"model":"org/d","engine":{"a.b":1},"env":{"A":true}} --spec-tokens 3',
    'm --drafter {"method":"eagle3","model":"d"} --spec-method eagle3',
    "m -sc.method suffix -sc.num_speculative_tokens 4 -cc.sizes+ 1,2 -cc.limit 1.5k",
    'm --lora-modules a=b {"name":"c"} --served-model-name x y --middleware a --middleware b',
    'm --capture-dir d --capture-share 0.5 --capture-max-bytes 2GiB --allowed-origins ["*"]',
    'm --hf-overrides {"a":~1[~1~1]~} --x~1.a~ ~19~ --stall-timeout 1e3',
)
SEEDS = [line.replace(" ", "\0").encode() for line in _LINES]
_OPTIONS = (*DRAFTER_OPTIONS, *MODEL_FLAGS, *Server.model_fields, *REFUSED)
WORDS = [
    word.encode()
    for word in (
        *(f"\0--{name}\0" for name in _OPTIONS),
        *(f"\0-{name}" for name in SHORT_FLAGS),
        *(f'"{name}":' for name in (*Drafter.model_fields, "subfolder", "name")),
        *METHODS,
        *("none", "null", "true", "NaN", "1e999", "{}", "[]", "\\ud800", "\\u0000", "\0--no-"),
    )
]


def check(data: bytes, folder: Path) -> None:
    words = stretch(data).decode(errors="surrogateescape").split("\0")
    try:
        config = load(words, {}).config
    except ConfigError as error:
        assert_ours(error)
        return
    for model in config.models.values():
        # An engine gets its options as JSON.
        sent = json.loads(model.model_dump_json())["engine"]
        assert sent == model.engine, f"{model.engine} reaches the engine as {sent}"
    file = folder / "config.yaml"
    file.write_text(to_yaml(config), encoding="utf-8")
    again = load([], {}, file).config
    assert again == config, f"{config!r} was read back as {again!r}"
