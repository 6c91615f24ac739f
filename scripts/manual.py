"""`make manual`: rewrites the manual's tables of commands, settings and metrics from the code."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from prometheus_client import Metric
from pydantic.fields import FieldInfo

from draftgate.cli.main import COMMANDS
from draftgate.config import schema
from draftgate.gateway.api.metrics import Series, TenantSeries
from draftgate.gateway.relay.tally import Tally

ROOT = Path(__file__).parents[1]
_PAGES = ("docs/configuration.md", "docs/monitoring.md")
_PART = re.compile(r"^<!-- (\w+) -->\n.*?^<!-- end -->$", re.MULTILINE | re.DOTALL)
_SECTIONS = (schema.Model, schema.Drafter, schema.CaptureSettings, schema.Server, schema.Tenant)


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *lines = (f"| {' | '.join(row)} |\n" for row in (heads, *rows))
    return f"{head}{'|---' * len(heads)}|\n{''.join(lines)}"


def _default(name: str, field: FieldInfo) -> str:
    value = field.default
    if field.is_required():
        return "required"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int) and name.endswith(("_bytes", "_size")):
        return f"{value >> 30} GiB" if value >= 2**30 else f"{value >> 20} MiB"
    if isinstance(value, int | float):
        return f"{value}"
    # The description says what stands in for an empty one.
    words = (
        [] if not value or value == schema.NONE else [value] if isinstance(value, str) else value
    )
    return ", ".join(f"`{word}`" for word in words)


def _settings(section: type[schema.Section]) -> str:
    fields = section.model_fields.items()
    rows = [(f"`{name}`", _default(name, field), str(field.description)) for name, field in fields]
    return _table(("Key", "Default", "Meaning"), rows)


def _series(families: Iterable[Metric], known: Sequence[str]) -> str:
    """`known` are the labels that the page gives for all of them."""
    rows = []
    for family in families:
        labels = ",".join(name for name in vars(family)["_labelnames"] if name not in known)
        name = family.name + "_total" * (family.type == "counter") + f"{{{labels}}}" * bool(labels)
        rows.append((f"`{name}`", family.documentation))
    return _table(("Series", "Meaning"), rows)


def _parts() -> dict[str, str]:
    nothing: Any = SimpleNamespace(models={}, held=0, worked=True)
    tally = Tally(nothing)
    families = list(Series(nothing, tally, {}, nothing, nothing).collect())
    drafting = [each for each in families if "method" in vars(each)["_labelnames"]]
    return {
        "commands": "".join(f"- `{name}`: {summary}\n" for name, summary in COMMANDS.items()),
        **{section.__name__: _settings(section) for section in _SECTIONS},
        "drafting": _series(drafting, ("model_name", "drafter", "method")),
        "service": _series((each for each in families if each not in drafting), ()),
        "tenants": _series(TenantSeries(nothing, tally).collect(), ()),
    }


def rewritten() -> dict[Path, str]:
    parts = _parts()

    def filled(part: re.Match[str]) -> str:
        return f"<!-- {part[1]} -->\n{parts[part[1]]}\n<!-- end -->"

    return {ROOT / page: _PART.sub(filled, (ROOT / page).read_text("utf-8")) for page in _PAGES}


if __name__ == "__main__":
    for file, text in rewritten().items():
        file.write_text(text, "utf-8")
