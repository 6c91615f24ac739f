"""The `draftgate_*` series, and the `vllm:*` series of several engines as one exposition."""

import re
from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from draftgate.capture.recorder import Recorders
from draftgate.gateway.api import revisions
from draftgate.gateway.api.figures import figures
from draftgate.gateway.buffers import Buffers
from draftgate.gateway.relay.tally import Tally
from draftgate.host.log_queue import dropped_lines
from draftgate.speculation.lookup.matches import SOURCES
from draftgate.supervisor.fleet import Fleet
from draftgate.supervisor.reload.reloader import Reloader

_SAMPLE = re.compile(r"([^{ ]+)(?:\{(.*)\})? ([^}]*)")
_HAS_MODEL_NAME = re.compile(r'(?:^|",)model_name="')

_LABELS = ("model_name", "drafter", "method")
# Named after the fields of `Counters` and `Figures`.
_COUNTERS = {
    "output_tokens": "Tokens generated.",
    "drafts": "Proposals verified.",
    "draft_tokens": "Draft tokens verified.",
    "accepted_tokens": "Draft tokens accepted.",
    "position_draft_tokens": "Draft tokens verified, by position in the proposal.",
    "position_accepted_tokens": "Draft tokens accepted, by position in the proposal.",
    "source_drafts": "Proposals verified, by where they came from.",
    "source_draft_tokens": "Draft tokens verified, by where they came from.",
    "source_accepted_tokens": "Draft tokens accepted, by where they came from.",
    "decode_steps": "Decode steps, summed over requests.",
    "decode_tokens": "Tokens that decode steps gave.",
    "allowed_draft_tokens": "Proposal lengths allowed, summed over decode steps.",
}
_GAUGES = {
    "proposal_gain_ratio": "Tokens/s over tokens/s with drafting off under the same load.",
    "acceptance_rate": "Accepted tokens per draft token, over the recent window.",
    "mean_accepted_length": "One plus accepted tokens per proposal, over the recent window.",
    "output_tokens_per_second": "Tokens generated per second; 0 when idle.",
    "position_acceptance_rate": "Accepted tokens per draft token at each position.",
    "tokens_per_step": "Tokens per decode step, steps with no draft included.",
    "proposal_length": "Mean proposal length allowed, over the recent window.",
}
_EVENTS = {
    "continued": ("streams_continued", "Times that a stream went on in another engine."),
    "cut_short": ("streams_cut_short", "Streams that the gateway had to end with an error."),
    "handed_on": ("requests_handed_on", "Requests that another replica took."),
}


def merge(pages: Mapping[tuple[str, str], str]) -> str:
    """Each model's `/metrics`, by its name now and at its engine's launch.

    A family may stand only once, all in one place.
    """
    comments: dict[str, dict[str, str]] = {}
    samples: dict[str, list[str]] = {}
    for (model, launched_as), page in pages.items():
        family, page = "", page.replace(_label(launched_as), _label(model))
        for line in page.split("\n"):
            if line.startswith(("# HELP ", "# TYPE ")):
                _, kind, family = line.split(" ", 3)[:3]
                comments.setdefault(family, {}).setdefault(kind, line)
            elif line.startswith("vllm:"):
                samples.setdefault(family, []).append(_labelled(line, model))
    return "".join(
        f"{line}\n"
        for family, lines in samples.items()
        for line in (*comments.get(family, {}).values(), *lines)
    )


def _labelled(line: str, model: str) -> str:
    """A few of vLLM's series lack `model_name`, and those of two engines would collide."""
    sample = _SAMPLE.fullmatch(line)
    if not sample or _HAS_MODEL_NAME.search(sample[2] or ""):
        return line
    labels = ",".join(filter(None, [_label(model), sample[2]]))
    return f"{sample[1]}{{{labels}}} {sample[3]}"


def _label(model: str) -> str:
    return f'model_name="{escaped(model)}"'


def escaped(value: str) -> str:
    return value.replace("\\", "\\\\").replace('"', '\\"')


class Series(Collector):
    def __init__(
        self,
        fleet: Fleet,
        requests: Tally,
        recorders: Recorders,
        buffers: Buffers,
        reloader: Reloader,
    ) -> None:
        self._fleet, self._requests, self._recorders = fleet, requests, recorders
        self._buffers, self._reloader = buffers, reloader

    def collect(self) -> Iterator[Metric]:
        totals = [
            ((name, labels.drafter, labels.method), counts)
            for name, supervisor in self._fleet.models.items()
            for labels, counts in supervisor.ledger.totals.items()
        ]
        recent = [
            ((name, labels.drafter, labels.method), figures(supervisor))
            for name, supervisor in self._fleet.models.items()
            if (labels := supervisor.ledger.current)
        ]
        for field, text in _COUNTERS.items():
            yield _family(CounterMetricFamily, field, text, dict(totals))
        for field, text in _GAUGES.items():
            yield _family(GaugeMetricFamily, field, text, dict(recent))
        yield from self._service()
        yield from self._events()
        yield from self._capture()
        yield from revisions.series(self._fleet.models)
        yield _dropped_lines()
        text = "Bytes of bodies and answers that count against max_buffered_bytes."
        yield GaugeMetricFamily("draftgate_buffered_bytes", text, self._buffers.held)
        text = "0 if the last reload of the config failed."
        yield GaugeMetricFamily("draftgate_last_reload_successful", text, self._reloader.worked)

    def _events(self) -> Iterator[Metric]:
        for event, (name, text) in _EVENTS.items():
            family = CounterMetricFamily(f"draftgate_{name}", text, labels=["model_name"])
            for model in self._fleet.models:
                family.add_metric([model], self._requests.events[model, event])
            yield family

    def _capture(self) -> Iterator[Metric]:
        kept = CounterMetricFamily(
            "draftgate_captured_requests", "Requests that capture kept.", labels=["model_name"]
        )
        dropped = CounterMetricFamily(
            "draftgate_capture_dropped",
            "Samples not kept: slow_disk, disk_error, too_large or unreadable.",
            labels=["model_name", "reason"],
        )
        unstored = CounterMetricFamily(
            "draftgate_capture_unstored",
            "Requests not kept since they said store: false.",
            labels=["model_name"],
        )
        for name, recorder in self._recorders.items():
            unstored.add_metric([name], recorder.unstored)
            kept.add_metric([name], recorder.captured)
            for reason, count in recorder.dropped.items():
                dropped.add_metric([name, reason], count)
        yield from (kept, dropped, unstored)

    def _service(self) -> Iterator[Metric]:
        def gauge(name: str, text: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"draftgate_{name}", text, labels=["model_name"])

        up = gauge("engine_up", "Whether the model has a working engine.")
        fallback = gauge("drafter_fallback", "Whether failures made the model drop its drafter.")
        in_flight = gauge("requests_in_flight", "Requests being answered or held.")
        restarts = CounterMetricFamily(
            "draftgate_engine_restarts",
            "Engine restarts: crash, stall or swap.",
            labels=["model_name", "reason"],
        )
        for name, supervisor in self._fleet.models.items():
            up.add_metric([name], supervisor.status.is_up)
            fallback.add_metric([name], supervisor.status.fallen_back)
            in_flight.add_metric([name], supervisor.gate.in_flight)
            for reason, count in supervisor.status.restarts.items():
                restarts.add_metric([name, reason], count)
        requests = CounterMetricFamily(
            "draftgate_requests", "Requests ended.", labels=["model_name", "route", "status"]
        )
        for (name, route, status), count in self._requests.ended.items():
            requests.add_metric([name, route, str(status)], count)
        yield from (up, fallback, in_flight, restarts, requests)


class TenantSeries(Collector):
    def __init__(self, fleet: Fleet, tally: Tally) -> None:
        self._fleet, self._tally = fleet, tally

    def collect(self) -> Iterator[Metric]:
        def counter(name: str, text: str, *more: str) -> CounterMetricFamily:
            labels = ["tenant", "model_name", *more]
            return CounterMetricFamily(f"draftgate_tenant_{name}", text, labels=labels)

        requests = counter("requests", "Requests ended.", "status")
        prompts = counter("prompt_tokens", "Tokens of prompts.")
        outputs = counter("output_tokens", "Tokens generated.")
        in_flight = GaugeMetricFamily(
            "draftgate_tenant_requests_in_flight", "Requests under way.", labels=["tenant"]
        )
        for (tenant, model, status), count in self._tally.by_tenant.items():
            requests.add_metric([tenant, model, str(status)], count)
        for name, supervisor in self._fleet.models.items():
            for tenant, usage in supervisor.ledger.by_tenant.items():
                prompts.add_metric([tenant, name], usage.prompt_tokens)
                outputs.add_metric([tenant, name], usage.output_tokens)
        for tenant in filter(None, self._tally.in_flight):
            in_flight.add_metric([tenant], self._tally.under_way(tenant))
        yield from (requests, prompts, outputs, in_flight)


def _dropped_lines() -> Metric:
    family = CounterMetricFamily(
        "draftgate_log_lines_dropped",
        "Lines not written to stdout, stderr or an engine's log.",
        labels=["log"],
    )
    for source, count in dropped_lines.items():
        family.add_metric([source], count)
    return family


def _family(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    field: str,
    text: str,
    sources: dict[tuple[str, str, str], object],
) -> Metric:
    split = [label for label in ("position", "source") if field.startswith(f"{label}_")]
    family = kind(f"draftgate_{field}", text, labels=[*_LABELS, *split])
    for labels, source in sources.items():
        values = getattr(source, field)
        for index, value in enumerate(values if split else [values]):
            own = [SOURCES[index] if label == "source" else str(index) for label in split]
            if value is not None:
                family.add_metric([*labels, *own], value)
    return family
