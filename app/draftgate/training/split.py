"""Sets prompts aside for judging, with no duplicate or other turn of theirs left in the rest."""

import hashlib
import json
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from draftgate.messages.training import validation_count
from draftgate.prompts.captured import TooFew
from draftgate.prompts.records import Prompt, as_messages

FEWEST_PROMPTS = 50
_ASIDE_BELOW, _MOST_ASIDE = 2**256 // 10, 512
# An opening that so many different conversations share is a template, such as a few examples.
_TEMPLATE_USES = 40
_INSTRUCTIONS = ("system", "developer")

Turns = tuple[str, ...]
"""A conversation's first question, its instructions, and each later question."""


@dataclass(frozen=True)
class Split:
    aside: list[Prompt]
    training: list[Prompt]
    """The first are whole conversations, for the trainer to check itself on."""
    duplicates: int


def split(prompts: list[Prompt], shortfall: str = "") -> Split:
    """A conversation's opening decides its side, however a capture folder grows or shrinks.

    Otherwise a head that is continued on that folder would be judged on what it has learned.
    `shortfall` says why there are no more prompts.
    """
    distinct = list({question(prompt): prompt for prompt in prompts}.values())
    advice = shortfall or "Serve with --capture-dir for longer, or give a larger file"
    if len(distinct) < FEWEST_PROMPTS:
        raise TooFew(
            f"there are {len(distinct)} different prompts, and training needs at least "
            f"{FEWEST_PROMPTS}; a useful head takes thousands. {advice}"
        )
    lots = draw_lots(distinct)
    ranked = sorted(range(len(distinct)), key=lots.__getitem__)
    drawn = sum(lot < _ASIDE_BELOW for lot in lots)
    if not drawn or len(distinct) - drawn < FEWEST_PROMPTS // 2:
        raise TooFew(
            f"the {len(distinct)} prompts are from {len(set(lots))} conversations, which is too "
            f"few to train on some and to judge on others. {advice}"
        )
    checked = drawn + validation_count(len(distinct) - drawn)
    # One turn of many conversations says more than all the turns of a few.
    aside = sorted(ranked[:drawn])[:_MOST_ASIDE]
    return Split(
        aside=[distinct[n] for n in aside],
        training=[distinct[n] for n in (*ranked[drawn:checked], *sorted(ranked[checked:]))],
        duplicates=len(prompts) - len(distinct),
    )


def draw_lots(prompts: list[Prompt]) -> list[int]:
    """For each prompt, a hash that all the turns of its conversation share."""
    turns = list(map(_turns, prompts))
    lots = {each: _digest(" ".join(opening)) for each, opening in _openings(set(turns))}
    return [int.from_bytes(lots[each]) for each in turns]


def _openings(everything: set[Turns]) -> Iterator[tuple[Turns, Turns]]:
    """Each with its shortest beginning that is no template."""
    waiting = [(everything, 1)]
    for among, length in waiting:
        groups: dict[Turns, set[Turns]] = defaultdict(set)
        for turns in among:
            groups[turns[:length]].add(turns)
        for opening, group in groups.items():
            ordered = sorted(group)  # An earlier turn then stands just before a later one.
            pairs = zip(ordered, [*ordered[1:], ()], strict=True)
            if sum(later[: len(turns)] != turns for turns, later in pairs) >= _TEMPLATE_USES:
                waiting.append((group, length + 1))
            else:
                yield from ((turns, opening) for turns in group)


def _turns(prompt: Prompt) -> Turns:
    """The instructions come second, since clients put the time and other news into them."""
    messages = [(m.get("role"), _text(m.get("content"))) for m in as_messages(prompt.content)]
    first, *later = [text for role, text in messages if role == "user"] or [""]
    instructions = next((text for role, text in messages[:1] if role in _INSTRUCTIONS), "")
    return first, instructions, *later


def question(prompt: Prompt) -> bytes:
    """The same for prompts that differ only in settings, form, letter case or spacing."""
    return _digest(" ".join(_text(m.get("content")) for m in as_messages(prompt.content)))


def _digest(text: str) -> bytes:
    words = unicodedata.normalize("NFKC", text).casefold().split()
    return hashlib.sha256(json.dumps(words).encode()).digest()


def _text(content: Any) -> str:
    if isinstance(content, list):
        return " ".join(map(_text, content))
    if isinstance(content, dict) and "text" in content:
        return _text(content["text"])
    return content if isinstance(content, str) else json.dumps(content, sort_keys=True)
