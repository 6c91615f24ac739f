"""Renders `report.html`: one file, with no script and nothing to fetch."""

import json
import shlex
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import jinja2

from draftgate.measuring.measurements import Measurement
from draftgate.measuring.progress import duration
from draftgate.tuning import confirmation, ranking
from draftgate.tuning.report import charts, terminal
from draftgate.tuning.results import Results

_TEMPLATES = Path(__file__).parent


@dataclass(frozen=True)
class Spread:
    """Over the repeats."""

    median: float
    low: float
    high: float


def render_report(results: Results, serve_command: str) -> str:
    return render_page(_TEMPLATES / "report.html", results, serve_command, command="tune")


def render_page(template: Path, results: Results, serve_command: str, **more: object) -> str:
    """`template` may extend the report's."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template.parent, _TEMPLATES]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": _figure, "compact": _compact, "quote": shlex.quote}
    return environment.get_template(template.name).render(
        more,
        results=results,
        serve_command=serve_command,
        finalists=confirmation.tried(results),
        charts=charts,
        ranking=ranking,
        terminal=terminal,
        duration=duration,
        latencies=_latencies,
        gpus=Counter(results.hardware.gpus),
    )


def _latencies(measurements: list[Measurement]) -> list[Spread | None]:
    per_token = [m.time_per_output_token for m in measurements if m.time_per_output_token]
    first = [m.time_to_first_token for m in measurements]
    return [
        _spread(m.tokens_per_second for m in measurements),
        _spread(1000 * latency.median for latency in per_token),
        _spread(1000 * latency.p95 for latency in per_token),
        _spread(1000 * latency.median for latency in first),
    ]


def _spread(values: Iterable[float]) -> Spread | None:
    listed = list(values)
    return Spread(median(listed), min(listed), max(listed)) if listed else None


def _figure(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _compact(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
