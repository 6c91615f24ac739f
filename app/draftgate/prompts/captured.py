"""Reads captured traffic back as prompts. A record that cannot be used is skipped and counted."""

import json
import random
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from draftgate.capture import unstored
from draftgate.capture.records import (
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    ROUTES,
    SETTINGS,
    VERSION,
    VERSION_KEY,
    Owner,
    head_of,
)
from draftgate.errors import ConfigError, DraftgateError
from draftgate.host import installed
from draftgate.processes.job import run_module
from draftgate.prompts.records import Prompt
from draftgate.prompts.values import shallow

REFUSED = "that continue a stored response, or that this vLLM refuses"
_CUT_OFF = "cut off or damaged"
_COMPLETION_TOKENS = 16  # The API's default.


class TooFew(ConfigError):
    """More traffic would mend it."""


@dataclass(frozen=True)
class Audience:
    """The model that the requests are replayed on."""

    names: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    takes_others: bool = True
    """Whether another model's requests will do, if they are the only ones."""
    model: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """With `model`, what decides how vLLM turns another API's request into a chat."""
    scratch: Path | None = None
    """Where users' text may lie for a moment. By default the temporary folder."""


@dataclass(frozen=True)
class Traffic:
    total: int
    prompts: list[Prompt]
    notes: list[str]
    owners: frozenset[Owner]
    latest: float = 0
    """The time of the last of the `total`."""


@dataclass(frozen=True)
class Record:
    place: str
    served_model: str
    adapter: str | None
    route: str
    body: dict[str, Any]
    owner: Owner | None
    time: float
    """0 in format 1."""

    @property
    def is_foreign(self) -> bool:
        return self.route in (RESPONSES, MESSAGES)


def is_captured(path: Path) -> bool:
    try:
        if not path.is_file():
            return path.is_dir()  # A look into a pipe would take its first prompts.
        with path.open("rb") as file:
            return f'"{VERSION_KEY}"'.encode() in file.read(64)
    except OSError:
        return False


def load_traffic(
    path: Path,
    audience: Audience,
    limit: int,
    when: Callable[[float], bool] = lambda _: True,
    seed: float = 0,
) -> Traffic:
    """A seeded draw of up to `limit` records from those times. No more are held in memory."""
    skipped: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    pools: dict[str, list[Record]] = defaultdict(list)
    dice, latest = random.Random(seed), defaultdict[str, float](float)
    for record in read_captured(path, skipped):
        counts[record.served_model] += 0
        if not when(record.time):
            continue
        latest[record.served_model] = max(latest[record.served_model], record.time)
        counts[record.served_model] += 1
        if len(pool := pools[record.served_model]) < limit:
            pool.append(record)
        elif (slot := dice.randrange(counts[record.served_model])) < limit:
            pool[slot] = record
    model = _choose_model(path, list(counts), audience, skipped)
    drawn = random.Random(0).sample(pools[model], len(pools[model]))
    usable = replay(drawn, audience, skipped)
    prompts, unusable = list(chain.from_iterable(usable)), usable.count([])
    if not drawn:
        raise TooFew(". ".join(filter(None, [f"{path} holds no new requests", shortfall(path)])))
    if not prompts:
        raise TooFew(f"no request in {path} can be replayed: {reasons(skipped)}")
    notes = [f"Skipped {skipped.total()} of the captured records: {reasons(skipped)}."]
    if audience.names and model not in audience.names:
        notes.append(f"These requests were captured for another model, {model}.")
    owners = frozenset(record.owner for record in drawn if record.owner)
    return Traffic(
        counts[model] - unusable, prompts[:limit], notes[not skipped :], owners, latest[model]
    )


def replay(records: list[Record], audience: Audience, skipped: Counter[str]) -> list[list[Prompt]]:
    """Each record's prompts. One that has none is counted in `skipped`."""
    found: list[list[Prompt]] = []
    for record, body in zip(records, _in_replay_form(records, audience), strict=True):
        try:
            found.append(_prompts(record, body, audience))
        except ValueError as reason:
            skipped[str(reason)] += 1
            found.append([])
    return found


def shortfall(path: Path) -> str:
    """What capture left out that its user may have expected. Empty if nothing."""
    return unstored.notice(path if path.is_dir() else path.parent)


def nothing_captured(path: Path, skipped: Counter[str]) -> TooFew:
    but = f" (skipped: {reasons(skipped)})" if skipped else ""
    advice = shortfall(path) or "Serve with --capture-dir and send some, or name a prompt file"
    return TooFew(f"{path} holds no captured requests{but}. {advice}")


def reasons(skipped: Counter[str]) -> str:
    return "; ".join(f"{count:,} {reason}" for reason, count in skipped.most_common())


def read_captured(path: Path, skipped: Counter[str]) -> Iterator[Record]:
    try:
        files = sorted(f for f in path.iterdir() if f.is_file()) if path.is_dir() else [path]
        for file in (f for f in files if f == path or f.suffix.lower() == ".jsonl"):
            yield from _file_records(file, skipped)
    except OSError as error:
        raise ConfigError(
            f"cannot read {error.filename}: {error.strerror}. Captured files are private: run "
            "this as the server's user"
        ) from error


def _file_records(file: Path, skipped: Counter[str]) -> Iterator[Record]:
    try:
        lines = file.open("rb")
    except FileNotFoundError:
        return  # A running server has rotated it away.
    with lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                try:
                    yield _record(f"{file.name}, line {number}", line)
                except ValueError as reason:
                    skipped[str(reason)] += 1


def _record(place: str, line: bytes) -> Record:
    try:
        data = shallow(json.loads(line))
    except (ValueError, RecursionError):
        raise ValueError(_CUT_OFF) from None
    if not isinstance(data, dict) or not isinstance(version := data.get(VERSION_KEY), int):
        raise ValueError("not written by capture")
    if version > VERSION:
        raise ValueError("in a newer format, for which draftgate needs an upgrade")
    if data.get("url") not in ROUTES or not isinstance(data.get("body"), dict):
        raise ValueError(_CUT_OFF)
    served_model, head = str(data.get("served_model")), head_of(line)
    return Record(
        place,
        served_model,
        data.get("adapter"),
        data["url"],
        data["body"],
        head.owner if head else None,
        head.time if head else 0,
    )


def _choose_model(path: Path, found: list[str], audience: Audience, skipped: Counter[str]) -> str:
    """The audience's own, or else the only one there: a fine-tune takes its forerunner's."""
    if not found:
        raise nothing_captured(path, skipped)
    if own := [name for name in audience.names if name in found]:
        return own[0]
    if len(found) > 1 or not audience.takes_others:
        raise ConfigError(
            f"{path} holds no requests of this model, only those of {', '.join(found)}. Name "
            "another folder, or to use theirs give this model that name with --served-model-name"
            + (f". {left_out}" if (left_out := shortfall(path)) else "")
        )
    return found[0]


def _in_replay_form(records: list[Record], audience: Audience) -> list[dict[str, Any] | None]:
    """Chats and completions, the two routes that give token ids and logprobs."""
    foreign = [(r.route, r.body) for r in records if r.is_foreign]
    converted = iter(as_chats(foreign, audience) if foreign else ())
    return [next(converted) if r.is_foreign else r.body for r in records]


def as_chats(requests: list[tuple[str, dict[str, Any]]], audience: Audience) -> list[Any]:
    """Each route and body in vLLM's own chat form, or None where it refuses one."""
    if "PYTHONPATH" not in audience.env:
        installed.require_vllm()
    with tempfile.TemporaryDirectory(prefix="draftgate-", dir=audience.scratch) as folder:
        source, sink, log = (Path(folder, name) for name in ("in.json", "out.json", "log"))
        source.write_text(json.dumps([requests, audience.model, dict(audience.options)]))
        try:
            run_module(["draftgate.engine.as_chat", str(source), str(sink)], audience.env, log)
        except DraftgateError as error:
            message = f"vLLM could not read the Responses and Anthropic requests: {error}"
            raise DraftgateError(message) from error
        return list(json.loads(sink.read_bytes()))


def _prompts(record: Record, body: dict[str, Any] | None, audience: Audience) -> list[Prompt]:
    if body is None:
        raise ValueError(REFUSED)
    if record.adapter and record.adapter not in audience.adapters:
        raise ValueError("for a LoRA adapter that this model does not load")
    # A null temperature is the model's own, as the client got it.
    settings: dict[str, Any] = {"temperature": None}
    if record.route == COMPLETIONS and "max_tokens" not in body:
        settings["max_tokens"] = _COMPLETION_TOKENS
    settings |= {key: body[key] for key in SETTINGS if body.get(key) is not None}
    if (limit := body.get("max_completion_tokens") or settings.get("max_tokens")) is not None:
        settings["max_tokens"] = _whole(limit)
    if record.adapter:
        settings["model"] = record.adapter
    if record.route != COMPLETIONS:
        messages = body.get("messages")
        if not (messages and isinstance(messages, list) and isinstance(messages[0], dict)):
            raise ValueError(_CUT_OFF)
        return [Prompt(record.place, messages, settings)]
    texts: list[Any] = prompt if isinstance(prompt := body.get("prompt"), list) else [prompt]
    if not (texts and all(isinstance(text, str) for text in texts)):
        raise ValueError("with token ids or embeddings for a prompt")
    return [Prompt(record.place, text, settings, raw=True) for text in texts]


def _whole(number: Any) -> int:
    """vLLM takes "200" and 200.0 for 200."""
    try:
        return int(float(number))
    except (TypeError, ValueError, OverflowError):
        raise ValueError(_CUT_OFF) from None
