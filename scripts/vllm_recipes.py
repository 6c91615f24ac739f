"""Takes the facts about drafters from the recipes in vLLM's source package.

Unpack the package (`pip download --no-deps --no-binary :all: vllm==0.35.0`), and name its folder.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from draftgate.config.flags.misspellings import key_fault, option_fault
from draftgate.config.flags.parse import OWN_OPTIONS, parse_flags
from draftgate.config.flags.refused import REFUSED
from draftgate.config.vllm.facts import TargetVllm, known
from draftgate.drafters.methods import canonical
from draftgate.drafters.recipes.catalog import GENERATED, WITHHELD

JUDGE = TargetVllm(known()[-1], None)
# They change the output, or only serve a benchmark.
_LOSSY = ("rejection_sample_method", "synthetic_acceptance_length", "synthetic_acceptance_rates")
_METHOD_WORDS = ("eagle3", "dflash", "dspark")


def recipes_in(source: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """One for each checkpoint that has drafters of its own."""
    model, base = source["model"], source["model"]["model_id"]
    variants = {k: v.get("model_id", base) for k, v in (source.get("variants") or {}).items()}
    feature = (source.get("features") or {}).get("spec_decoding") or {}
    by_target: dict[str, dict[str, Any]] = {}
    for mode in (feature.get("modes") or {"": feature}).values():
        targets = [variants[name] for name in mode.get("variants", ()) if name in variants]
        target = base if base in targets or not targets else targets[0]
        if drafter := _drafter(mode, target):
            by_target.setdefault(target, {}).setdefault(drafter["method"], drafter)
    amd = _amd(source)
    options = _options([*(model.get("base_args") or ()), *(amd.get("extra_args") or ())])
    env = (model.get("base_env") or {}) | (amd.get("extra_env") or {})
    for target, drafters in by_target.items():
        copies = sorted(set(variants.values()) - {base, *by_target}) if target == base else []
        yield {
            "target": target,
            "copies": copies,
            "engine": {key: value for key, value in options.items() if key not in WITHHELD},
            "env": {name: str(value) for name, value in env.items()},
            "withheld": {key: value for key, value in options.items() if key in WITHHELD},
            "drafters": list(drafters.values()),
        }


def _amd(section: dict[str, Any]) -> dict[str, Any]:
    return (section.get("hardware_overrides") or {}).get("amd") or {}


def _drafter(mode: dict[str, Any], target: str) -> dict[str, Any] | None:
    hardware = mode.get("hardware") or {}
    if "unsupported" in (hardware.get("amd"), hardware.get("mi355x")):
        return None
    flags = parse_flags(
        list(map(str, _amd(mode).get("args") or mode.get("args") or ())), model_known=True
    )
    keys = dict(flags.pop("speculative_config", None) or {})
    checkpoint = keys.pop("model", None) or flags.get("spec_model")
    checkpoint = None if checkpoint == target else checkpoint
    named = str(checkpoint).lower()
    method = keys.pop("method", None) or flags.get("spec_method")
    method = method or next((word for word in _METHOD_WORDS if word in named), None)
    method = method or ("mtp" if "assistant" in named else None)
    length = keys.pop("num_speculative_tokens", None) or flags.get("spec_tokens")
    is_local = checkpoint and (checkpoint.count("/") != 1 or checkpoint[0] in "./$<")
    if not method or canonical(method) not in JUDGE.facts.methods or is_local:
        return None
    is_assistant = "gemma-4" in named and canonical(method) == "mtp"
    return {
        "method": "gemma4_mtp" if is_assistant else canonical(method),
        "model": checkpoint,
        "length": length,
        "keys": {k: v for k, v in keys.items() if k not in _LOSSY and not key_fault(JUDGE, k, v)},
        "engine": {key: value for key, value in _usable(flags).items() if key not in WITHHELD},
    }


def _options(words: list[Any]) -> dict[str, Any]:
    return _usable(parse_flags(list(map(str, words)), model_known=True))


def _usable(options: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in options.items()
        if name not in (*REFUSED, *OWN_OPTIONS) and not option_fault(JUDGE, name, value)
    }


def generate(folder: Path) -> str:
    files = sorted((folder / "recipes" / "models").rglob("*.yaml"))
    if not files:
        raise SystemExit(f"{folder} has no recipes/models. Name the unpacked source package.")
    found: dict[str, Any] = {}
    for file in files:
        for recipe in recipes_in(yaml.safe_load(file.read_bytes())):
            found.setdefault(recipe["target"], recipe)
    credit = (
        f"the recipes in the source of vLLM {JUDGE.facts.version} (Apache-2.0), recipes.vllm.ai"
    )
    lines = ",\n".join(json.dumps(recipe) for recipe in found.values())
    return f'{{"credit": {json.dumps(credit)}, "recipes": [\n{lines}\n]}}\n'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="vLLM's unpacked source package")
    GENERATED.write_text(generate(parser.parse_args().folder))
    print(f"Wrote {GENERATED}")


if __name__ == "__main__":
    main()
