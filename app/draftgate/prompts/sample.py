"""The prompts of a run: the user's file, captured traffic, or the built-in set."""

import hashlib
import json
import random
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from draftgate.capture.records import Owner
from draftgate.config.schema import Model
from draftgate.errors import ConfigError
from draftgate.prompts.captured import (
    REFUSED,
    Audience,
    as_chats,
    is_captured,
    load_traffic,
    reasons,
    shortfall,
)
from draftgate.prompts.files import read_records
from draftgate.prompts.records import Foreign, Prompt, Skipped, as_messages, read_record
from draftgate.prompts.values import MAX_DEPTH, Object

BUILT_IN = Path(__file__).with_name("builtin.jsonl")
BUILT_IN_WARNING = (
    "These are the built-in prompts. Acceptance depends on the text, so a sample of your real "
    "prompts gives a better answer: pass --prompts FILE."
)
SAMPLE_SIZE = 1024
_SHOWN = 200
_CONVERTED = ("messages", "tools", "tool_choice", "response_format", "reasoning_effort")
# Fields that are likely to be part of the prompt, with what to do where one is not sent.
_OF_THE_PROMPT = {
    "history": 'It is read beside a text prompt, from JSON like [["question", "answer"]]',
    **dict.fromkeys(
        ("system", "instruction", "input", "context", "choices"),
        "If the prompt needs it, join the two in one field",
    ),
    **dict.fromkeys(
        ("image", "images", "audio", "audios", "video", "videos"),
        "To send such files, give their URLs as parts of a message",
    ),
}
_JSON_TEXT = re.compile(r'\s*(\[\s*)*\{\s*["\'].*[]}]\s*', re.DOTALL)


@dataclass(frozen=True)
class Sample:
    source: str | None
    """The file's name; None for the built-in set."""
    total: int
    prompts: list[Prompt]
    notes: list[str] = field(default_factory=list)
    summary: str = ""
    """What was read. It quotes a prompt, so it is shown and never stored."""
    owners: frozenset[Owner] = frozenset()
    """Of captured requests."""
    shortfall: str = ""
    """What capture left out."""

    @property
    def digest(self) -> str:
        """The same for the same prompts, however the file was saved."""
        contents = [(prompt.content, prompt.settings, prompt.raw) for prompt in self.prompts]
        return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()[:16]


class Reading:
    """A prompt file's requests, and what there is to say about them."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path = path
        self.requests: list[Prompt | Foreign] = []
        self.notes: list[str] = []
        self.fields: Counter[str] = Counter()
        self.unsent: Counter[str] = Counter()
        self.skipped: Counter[str] = Counter()
        try:
            self.format, records = read_records(path, encoding, self.notes)
            for place, record in records:
                self._add(place, record)
        except ValueError as error:
            raise ConfigError(f"{path}: {error}") from error
        self.notes += self._doubts()

    def _add(self, place: str, record: object) -> None:
        try:
            request, name, unsent = read_record(place, record)
        except Skipped as reason:
            self.skipped[str(reason)] += 1
        except RecursionError:
            fault = f"it is nested more than {MAX_DEPTH} levels deep. Mend or remove it"
            raise ConfigError(f"{self._path}, {place}: {fault}") from None
        except ValueError as error:
            raise ConfigError(f"{self._path}, {place}: {error}") from error
        else:
            self.requests.append(request)
            self.fields[name if isinstance(record, dict) else ""] += 1
            self.unsent.update(key for key in unsent if unsent[key] not in (None, "", "[]", [], {}))

    def _doubts(self) -> list[str]:
        doubts = [
            f"`{name}` is not sent, and {self.unsent[name]:,} of the records have it. {remedy}."
            for name, remedy in _OF_THE_PROMPT.items()
            if self.unsent[name]
        ]
        texts = [r for r in self.requests if isinstance(r, Prompt) and isinstance(r.content, str)]
        if like_json := [each for each in texts if _JSON_TEXT.fullmatch(str(each.content))]:
            doubts.append(
                f"{len(like_json):,} of the prompts look like JSON and are sent as text, such as "
                f"{like_json[0].place}. A chat is read from valid JSON in a field named `messages`."
            )
        return doubts

    @property
    def source_fields(self) -> str:
        return " and ".join(f"`{name}`" for name, _ in self.fields.most_common() if name)

    def prompts(self, requests: list[Prompt | Foreign], audience: Audience) -> list[Prompt]:
        foreign = [(each.route, each.body) for each in requests if isinstance(each, Foreign)]
        chats = iter(as_chats(foreign, audience) if foreign else ())
        found = [_from_chat(r, next(chats)) if isinstance(r, Foreign) else r for r in requests]
        self.skipped += Counter({REFUSED: found.count(None)})
        if not (prompts := list(filter(None, found))):
            but = f" (skipped: {reasons(self.skipped)})" if self.skipped else ""
            raise ConfigError(f"{self._path} holds no prompts{but}. Add some, or name another file")
        return prompts


def _from_chat(request: Foreign, chat: Object | None) -> Prompt | None:
    shaping = {key: value for key, value in (chat or {}).items() if key in _CONVERTED}
    try:
        prompt, _, _ = read_record(request.place, shaping)
    except (Skipped, ValueError, RecursionError):
        return None
    if isinstance(prompt, Foreign):
        return None
    return replace(prompt, settings=prompt.settings | request.settings)


def load_prompts(path: Path, encoding: str | None = None) -> list[Prompt]:
    reading = Reading(path, encoding)
    return reading.prompts(reading.requests, Audience())


def audience_of(name: str, model: Model, *, takes_others: bool = True) -> Audience:
    names = (name, *model.aliases, model.model)
    return Audience(names, model.adapters, model.env, takes_others, model.model, model.engine)


def load_sample(
    path: Path | None,
    audience: Audience | None = None,
    size: int = SAMPLE_SIZE,
    encoding: str | None = None,
) -> Sample:
    """A seeded draw from the whole file, since files are often sorted by topic or by length."""
    audience = audience or Audience()
    if path is None:
        prompts = load_prompts(BUILT_IN)
        return Sample(None, len(prompts), prompts)  # Its kinds already alternate.
    if is_captured(path):
        traffic = load_traffic(path, audience, size)
        summary = f"Read {traffic.total:,} captured requests in {path}."
        return Sample(
            path.absolute().name,
            traffic.total,
            traffic.prompts,
            traffic.notes,
            summary,
            traffic.owners,
            shortfall(path),
        )
    reading = Reading(path, encoding)
    requests, notes = reading.requests, reading.notes
    drawn = random.Random(0).sample(requests, min(len(requests), size))
    prompts = reading.prompts(drawn, audience)
    total = len(requests) - reading.skipped[REFUSED]
    if skipped := reading.skipped.total():
        notes.append(f"Skipped {skipped:,} of the records: {reasons(reading.skipped)}.")
    fields = reading.source_fields
    first = requests[0] if isinstance(requests[0], Prompt) else _earliest(prompts, requests)
    summary = (
        f"Read {total:,} prompt{'s' * (total != 1)} in {path}{f', from {fields}' * bool(fields)}. "
        f"The first, at {first.place}: {_shown(first)}"
    )
    return Sample(path.name, total, prompts, notes, summary)


def _earliest(prompts: list[Prompt], requests: list[Prompt | Foreign]) -> Prompt:
    by_place = {prompt.place: prompt for prompt in prompts}
    return next(by_place[each.place] for each in requests if each.place in by_place)


def text_of(message: Object) -> str:
    if isinstance(content := message.get("content") or "", list):
        return " ".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return str(content)


def quoted(text: str) -> str:
    return json.dumps(text[:_SHOWN] + "…" * (len(text) > _SHOWN), ensure_ascii=False)


def _shown(prompt: Prompt) -> str:
    *before, last = as_messages(prompt.content)
    after = f", after {len(before)} message{'s' * (len(before) > 1)}"
    return quoted(text_of(last)) + after * bool(before)
