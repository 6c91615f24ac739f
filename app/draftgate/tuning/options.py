"""The flags of `tune`, `verify` and `train`, and the defaults that depend on the machine."""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from draftgate.config.fields import MAX_LENGTH
from draftgate.host.hardware import Hardware
from draftgate.measuring.comparison import DEFAULT_TOLERANCE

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


def path(text: str) -> Path:
    return Path(text).expanduser()


def encoding(name: str) -> str:
    try:
        b"\xff".decode(name, "replace")
    except (LookupError, ValueError):
        message = f"{name!r} is no encoding of text: give one such as utf-8 or cp1252"
        raise argparse.ArgumentTypeError(message) from None
    return name


def add_shared_flags(parser: argparse.ArgumentParser, *, prompts_required: bool = False) -> None:
    add = parser.add_argument
    add(
        "--prompts",
        type=path,
        required=prompts_required,
        metavar="FILE|DIR",
        help="A folder of captured traffic, JSONL, JSON, CSV, Parquet, or one prompt a line."
        + " Default: a small built-in set." * (not prompts_required),
    )
    add(
        "--encoding",
        type=encoding,
        metavar="NAME",
        help="The prompt file's, such as cp1252. Default: detected.",
    )
    add("--raw", action="store_true", help="Continue text prompts with no chat template.")
    add(
        "--tolerance",
        type=number(float, 0),
        default=DEFAULT_TOLERANCE,
        metavar="LOGPROB",
        help="The largest margin at which another token is a numeric tie (default: %(default)s).",
    )


def add_sweep_flags(
    parser: argparse.ArgumentParser, usual_tokens: str = "256, less if time is short"
) -> None:
    add = parser.add_argument
    on_gpu, on_cpu = (",".join(map(str, effort.concurrency)) for effort in (ON_GPU, ON_CPU))
    add(
        "--concurrency",
        type=numbers(1, 2048),
        metavar="N,N",
        help=f"Numbers of streams (default: {on_gpu}; with no GPU, {on_cpu}).",
    )
    add(
        "--lengths",
        type=numbers(1, MAX_LENGTH),
        metavar="N,N",
        help="Proposal lengths (default: each drafter's candidate lengths).",
    )
    add("--repeats", type=number(int, 2, 1000), default=3, metavar="N", help="Default: 3.")
    add(
        "--seconds",
        type=number(float, 0.1),
        metavar="S",
        help="About how long one measurement takes with no drafter "
        f"(default: {ON_GPU.seconds}; with no GPU, {ON_CPU.seconds}).",
    )
    add(
        "--max-tokens",
        type=number(int, 2),
        metavar="N",
        help=f"The longest answer (default: each prompt's own or {usual_tokens}).",
    )
    add(
        "--temperature",
        type=number(float, 0),
        default=0,
        metavar="T",
        help="For prompts that give none (default: 0).",
    )
