"""The flags that `tune` and `verify` share, and the defaults that depend on the machine."""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from draftgate.tuning.comparison import DEFAULT_TOLERANCE
from draftgate.tuning.results import Hardware

Number = TypeVar("Number", int, float)


@dataclass(frozen=True)
class Effort:
    concurrency: tuple[int, ...]
    seconds: float
    """Of one measurement with no drafter."""
    check_tokens: int
    """The longest answer in the output check."""


ON_GPU = Effort(concurrency=(1, 8, 32), seconds=20, check_tokens=128)
ON_CPU = Effort(concurrency=(1, 4), seconds=4, check_tokens=24)


def effort_for(hardware: Hardware) -> Effort:
    return ON_GPU if hardware.gpus else ON_CPU


def number(kind: type[Number], least: float, most: float = math.inf) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        try:
            if least <= (value := kind(text)) <= most and math.isfinite(value):
                return value
        except (ValueError, OverflowError):
            pass
        whole = "whole " * (kind is int)
        limit = f" to {most:g}" * (most < math.inf)
        raise argparse.ArgumentTypeError(f"{text!r}: give a {whole}number from {least:g}{limit}")

    return parse


def numbers(least: int, most: int) -> Callable[[str], tuple[int, ...]]:
    def parse(text: str) -> tuple[int, ...]:
        words = text.replace(",", " ").split() or [text]
        return tuple(sorted(set(map(number(int, least, most), words))))

    return parse


def add_shared_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--prompts",
        type=lambda text: Path(text).expanduser(),
        metavar="FILE",
        help="JSONL, JSON, an OpenAI batch, ShareGPT, CSV, or one prompt a line. "
        "Default: a small built-in set.",
    )
    add("--raw", action="store_true", help="Continue text prompts with no chat template.")
    add(
        "--tolerance",
        type=number(float, 0),
        default=DEFAULT_TOLERANCE,
        metavar="LOGPROB",
        help="The largest margin at which another token is a numeric tie (default: %(default)s).",
    )
