"""Every prompt of a file or of captured traffic, in order, read with no model and no config."""

from collections import Counter
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from draftgate.errors import ConfigError
from draftgate.host import installed
from draftgate.prompts import captured
from draftgate.prompts.captured import Audience, Record
from draftgate.prompts.records import Prompt
from draftgate.prompts.sample import Reading

_NEEDS_VLLM = (
    "in the Responses or Anthropic form, which takes vLLM to read: run this where it is installed"
)


@dataclass(frozen=True)
class Group:
    """A file's prompts, or those that were captured for one model."""

    prompts: list[Prompt]
    facts: dict[str, str]


@dataclass(frozen=True)
class Survey:
    format: str
    records: int
    groups: list[Group]
    skipped: Counter[str]
    notes: list[str]


def survey(path: Path, encoding: str | None, model: str | None) -> Survey:
    if captured.is_captured(path):
        return _of_traffic(path, model)
    if model:
        raise ConfigError(f"{path} is no captured traffic: leave out --served-model-name")
    return _of_file(path, encoding)


def _of_file(path: Path, encoding: str | None) -> Survey:
    reading = Reading(path, encoding)
    requests, records = reading.requests, len(reading.requests) + reading.skipped.total()
    if not installed.vllm_version():
        requests = [each for each in requests if isinstance(each, Prompt)]
        reading.skipped += Counter({_NEEDS_VLLM: len(reading.requests) - len(requests)})
    prompts = reading.prompts(requests, Audience())
    facts = {"Read from": reading.source_fields, "Not sent": ", ".join(reading.unsent)}
    is_jsonl = reading.format == "JSON" and prompts[0].place.startswith("line")
    name = "JSONL" if is_jsonl else reading.format
    return Survey(name, records, [Group(prompts, facts)], reading.skipped, reading.notes)


def _of_traffic(path: Path, model: str | None) -> Survey:
    skipped: Counter[str] = Counter()
    if not (records := list(captured.read_captured(path, skipped))):
        raise captured.nothing_captured(path, skipped)
    total, models = len(records) + skipped.total(), sorted({r.served_model for r in records})
    if model and model not in models:
        raise ConfigError(f"{path} holds no requests of {model}. Name one of {', '.join(models)}")
    wanted = [record for record in records if model in (None, record.served_model)]
    usable = [record for record in wanted if installed.vllm_version() or not record.is_foreign]
    skipped += Counter({"of other models": len(records) - len(wanted)})
    skipped += Counter({_NEEDS_VLLM: len(wanted) - len(usable)})
    # As a model that loads every adapter.
    audience = Audience(adapters=tuple(dict.fromkeys(str(record.adapter) for record in usable)))
    replayed = list(zip(usable, captured.replay(usable, audience, skipped), strict=True))
    by_model = ([(r, p) for r, p in replayed if p and r.served_model == name] for name in models)
    if not (groups := [_of_model(each) for each in by_model if each]):
        raise ConfigError(f"no request in {path} can be replayed: {captured.reasons(skipped)}")
    notes = [captured.shortfall(path)]
    if len(models) > 1 and not model:
        notes.append(
            f"These are the requests of {len(models)} models, and a run takes only its own "
            "model's. To see one alone, add --served-model-name NAME."
        )
    return Survey("captured traffic", total, groups, skipped, list(filter(None, notes)))


def _of_model(replayed: list[tuple[Record, list[Prompt]]]) -> Group:
    records = [record for record, _ in replayed]
    facts = {
        "Model": records[0].served_model,
        "Routes": tally([record.route for record in records]),
        "Adapters": tally([record.adapter for record in records if record.adapter]),
        "Tenants": tally([r.owner.tenant for r in records if r.owner and r.owner.tenant]),
    }
    return Group(list(chain.from_iterable(prompts for _, prompts in replayed)), facts)


def tally(names: list[str]) -> str:
    return ", ".join(f"{name} ({count:,})" for name, count in Counter(names).most_common())
