"""The prompts of a run: the user's file, or the built-in set."""

import hashlib
import json
import random
from dataclasses import dataclass
from pathlib import Path

from draftgate.errors import ConfigError
from draftgate.workloads.prompt_files import read_records
from draftgate.workloads.prompt_records import Prompt, to_prompt

BUILT_IN = Path(__file__).with_name("builtin_prompts.jsonl")
BUILT_IN_WARNING = (
    "These are the built-in prompts. Acceptance depends on the text, so a sample of your real "
    "prompts gives a better answer: pass --prompts FILE."
)
SAMPLE_SIZE = 1024


@dataclass(frozen=True)
class Sample:
    source: str | None
    """The file's name; None for the built-in set."""
    total: int
    prompts: list[Prompt]

    @property
    def digest(self) -> str:
        """The same for the same prompts, however the file was saved."""
        contents = [(prompt.content, prompt.settings, prompt.raw) for prompt in self.prompts]
        return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()[:16]


def load_prompts(path: Path) -> list[Prompt]:
    prompts = []
    try:
        for place, record in read_records(path):
            try:
                prompt = to_prompt(place, record)
            except ValueError as error:
                raise ConfigError(f"{path}, {place}: {error}") from error
            if prompt:
                prompts.append(prompt)
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from error
    if not prompts:
        raise ConfigError(f"{path} holds no prompts. Add some, or leave out --prompts")
    return prompts


def load_sample(path: Path | None) -> Sample:
    """A seeded draw from the whole file, since files are often sorted by topic or by length."""
    prompts = load_prompts(path or BUILT_IN)
    if path is None:
        return Sample(None, len(prompts), prompts)  # Its kinds already alternate.
    drawn = random.Random(0).sample(prompts, min(len(prompts), SAMPLE_SIZE))
    return Sample(path.name, len(prompts), drawn)
