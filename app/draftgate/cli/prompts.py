"""`draftgate prompts`: show how a prompt file or captured traffic is read."""

import argparse
import io
import json
import sys
from collections.abc import Iterator
from statistics import median_low

from draftgate.measuring.progress import printable, say
from draftgate.measuring.requests import DEFAULT_MAX_TOKENS, as_sent
from draftgate.prompts.captured import reasons
from draftgate.prompts.records import Prompt, as_messages
from draftgate.prompts.sample import SAMPLE_SIZE, quoted, text_of
from draftgate.prompts.survey import Group, Survey, survey, tally
from draftgate.prompts.values import objects
from draftgate.tuning import options

_PROMPTS_SHOWN, _MESSAGES_SHOWN, _SETTING_SHOWN = 3, 6, 60


def run(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    found = survey(args.path, args.encoding, args.served_model_name)
    if not args.json:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # Not every terminal is UTF-8.
        print(printable("\n".join(_report(found, args))))
        return 0
    # Said first, since the reader of the bodies may leave early.
    if found.skipped:
        say(f"Skipped {found.skipped.total():,} of the records: {reasons(found.skipped)}.")
    for note in found.notes:
        say(note)
    for group in found.groups:
        for prompt in group.prompts:
            print(json.dumps(as_sent(prompt, args.raw, args.temperature, args.max_tokens)))
    return 0


def _report(found: Survey, args: argparse.Namespace) -> Iterator[str]:
    yield _row("Format", found.format)
    yield _row("Records", f"{found.records:,}")
    yield _row("Skipped", reasons(found.skipped) or "none")
    yield from (_row("Note", note) for note in found.notes)
    for group in found.groups:
        yield ""
        yield from (_row(name, fact) for name, fact in _facts(group, args).items() if fact)
        for prompt in group.prompts[:_PROMPTS_SHOWN]:
            yield ""
            yield from _prompt(prompt, args)


def _row(name: str, fact: str) -> str:
    return f"{name + ':':12}{fact}"


def _facts(group: Group, args: argparse.Namespace) -> dict[str, str]:
    prompts = group.prompts
    chats = [objects(as_messages(prompt.content)) for prompt in prompts]
    bodies = (as_sent(prompt, args.raw, args.temperature, args.max_tokens) for prompt in prompts)
    drawn = f", of which `tune` draws {SAMPLE_SIZE:,}" * (len(prompts) > SAMPLE_SIZE)
    return group.facts | {
        "Prompts": f"{len(prompts):,}{drawn}",
        "Characters": _spread([sum(map(len, map(text_of, chat))) for chat in chats]),
        "Messages": _spread(list(map(len, chats))),
        "Max tokens": _spread([body["max_tokens"] for body in bodies]),
        "Settings": tally([name for prompt in prompts for name in _settings(prompt)]),
    }


def _spread(numbers: list[int]) -> str:
    least, most = min(numbers), max(numbers)
    if least == most:
        return f"{least:,}"
    return f"{least:,} to {most:,}, median {median_low(numbers):,}"


def _settings(prompt: Prompt) -> dict[str, str]:
    written = {
        name: json.dumps(value, ensure_ascii=False)
        for name, value in prompt.settings.items()
        if value is not None
    }
    return {
        name: text[:_SETTING_SHOWN] + "…" * (len(text) > _SETTING_SHOWN)
        for name, text in written.items()
    }


def _prompt(prompt: Prompt, args: argparse.Namespace) -> Iterator[str]:
    yield prompt.place
    body = as_sent(prompt, args.raw, args.temperature, args.max_tokens)
    messages = objects(body.get("messages")) or [{"role": "raw text", "content": body["prompt"]}]
    if earlier := len(messages[:-_MESSAGES_SHOWN]):
        yield f"  ({earlier:,} more before these)"
    for message in messages[-_MESSAGES_SHOWN:]:
        calls = " and a call of a tool" * bool(message.get("tool_calls"))
        yield f"  {message.get('role')}: {quoted(text_of(message))}{calls}"
    yield from (f"  {name} = {text}" for name, text in _settings(prompt).items())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "draftgate prompts",
        description="Show how `tune`, `verify` and `train` read a prompt file or captured traffic. "
        "It starts no engine, so it takes the model to have a chat template, and cannot tell "
        "whether a prompt fits the context.",
    )
    add = parser.add_argument
    add("path", type=options.path, metavar="FILE|DIR", help="What you would give as --prompts.")
    add("--json", action="store_true", help="Print each prompt as the body that `tune` sends.")
    add(
        "--served-model-name",
        "--only",
        metavar="NAME",
        help="Of captured traffic, only this model's. Default: each model's in turn.",
    )
    add(
        "--encoding",
        type=options.encoding,
        metavar="NAME",
        help="The prompt file's, such as cp1252. Default: detected.",
    )
    add("--raw", action="store_true", help="Continue text prompts with no chat template.")
    add(
        "--max-tokens",
        type=options.number(int, 2),
        metavar="N",
        help=f"The longest answer (default: each prompt's own or {DEFAULT_MAX_TOKENS}).",
    )
    add(
        "--temperature",
        type=options.number(float, 0),
        default=0,
        metavar="T",
        help="For prompts that give none (default: 0).",
    )
    return parser
