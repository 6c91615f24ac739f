"""Sets prompts aside for judging, with no duplicate of theirs left in the rest."""

import hashlib
import json
import unicodedata
from dataclasses import dataclass
from typing import Any

from draftgate.errors import ConfigError
from draftgate.prompts.records import Prompt, as_messages

FEWEST_PROMPTS = 50
_ASIDE_SHARE, _FEWEST_ASIDE, _MOST_ASIDE = 0.1, 16, 512


@dataclass(frozen=True)
class Split:
    aside: list[Prompt]
    training: list[Prompt]
    duplicates: int


def split(prompts: list[Prompt]) -> Split:
    """A prompt's text decides its side, so it stays there as a capture folder grows.

    Otherwise a head that is continued on that folder would be judged on what it has learned.
    """
    distinct = {question(prompt): prompt for prompt in prompts}
    if len(distinct) < FEWEST_PROMPTS:
        raise ConfigError(
            f"there are {len(distinct)} different prompts, and training needs at least "
            f"{FEWEST_PROMPTS}; a useful head takes thousands. Serve with --capture-dir for "
            "longer, or give a larger file"
        )
    drawn = sum(int.from_bytes(digest) < _ASIDE_SHARE * 2**256 for digest in distinct)
    aside = set(sorted(distinct)[: min(max(drawn, _FEWEST_ASIDE), _MOST_ASIDE)])
    return Split(
        aside=[prompt for digest, prompt in distinct.items() if digest in aside],
        training=[prompt for digest, prompt in distinct.items() if digest not in aside],
        duplicates=len(prompts) - len(distinct),
    )


def question(prompt: Prompt) -> bytes:
    """The same for prompts that differ only in settings, form, letter case or spacing."""
    text = " ".join(_text(message.get("content")) for message in as_messages(prompt.content))
    words = unicodedata.normalize("NFKC", text).casefold().split()
    return hashlib.sha256(json.dumps(words).encode()).digest()


def _text(content: Any) -> str:
    if isinstance(content, list):
        return " ".join(map(_text, content))
    if isinstance(content, dict) and "text" in content:
        return _text(content["text"])
    return content if isinstance(content, str) else json.dumps(content, sort_keys=True)
