"""The prompts of a run: the user's file, captured traffic, or the built-in set."""

import hashlib
import json
import random
from dataclasses import dataclass, field
from pathlib import Path

from draftgate.config.schema import Model
from draftgate.errors import ConfigError
from draftgate.workloads.captured import Audience, is_captured, load_traffic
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
    notes: list[str] = field(default_factory=list)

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


def audience_of(name: str, model: Model) -> Audience:
    return Audience((name, *model.aliases, model.model), model.adapters, model.env)


def load_sample(
    path: Path | None, audience: Audience | None = None, size: int = SAMPLE_SIZE
) -> Sample:
    """A seeded draw from the whole file, since files are often sorted by topic or by length."""
    if path and is_captured(path):
        traffic = load_traffic(path, audience or Audience(), size)
        return Sample(path.absolute().name, traffic.total, traffic.prompts, traffic.notes)
    prompts = load_prompts(path or BUILT_IN)
    if path is None:
        return Sample(None, len(prompts), prompts)  # Its kinds already alternate.
    drawn = random.Random(0).sample(prompts, min(len(prompts), size))
    return Sample(path.name, len(prompts), drawn)
