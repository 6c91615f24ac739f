"""A model's present state and figures, as the admin routes and the gauges give them."""

import time
from typing import Literal

from draftgate.capture.recorder import Recorder
from draftgate.config.schema import NONE
from draftgate.gateway.api import views
from draftgate.gateway.api.revisions import updates_view
from draftgate.gateway.relay.routes import offered
from draftgate.supervisor.commands import Swap
from draftgate.supervisor.fleet import Fleet
from draftgate.supervisor.model import Supervisor
from draftgate.supervisor.status import Status


def figures(supervisor: Supervisor) -> views.Figures:
    now = time.monotonic()
    recent = supervisor.ledger.recent(now)
    return views.Figures(
        proposal_gain_ratio=supervisor.status.length.gain_ratio if recent.decode_steps else None,
        output_tokens_per_second=supervisor.ledger.tokens_per_second(now),
        acceptance_rate=recent.acceptance_rate,
        mean_accepted_length=recent.mean_accepted_length,
        tokens_per_step=recent.tokens_per_step,
        proposal_length=recent.proposal_length,
        position_acceptance_rate=list(recent.position_acceptance_rates),
        sources={
            source: views.SourceFigures.model_validate(counts, from_attributes=True)
            for source, counts in recent.by_source.items()
            if counts.draft_tokens
        },
    )


def model_view(fleet: Fleet, supervisor: Supervisor, recorder: Recorder | None) -> views.ModelView:
    status = supervisor.status
    choice, length, stats = status.choice, status.length, status.stats
    doubts = [str(f) for f in choice.plan.findings if f.level != "note"] if choice else []
    incident = status.last_incident
    # A reload's new names count only once all of it has worked.
    is_named = fleet.models.get(supervisor.name) is supervisor
    named = fleet.config.models[supervisor.name] if is_named else status.model
    to_wall_clock = time.time() - time.monotonic()
    return views.ModelView(
        name=supervisor.name,
        model=status.model.model,
        aliases=list(named.aliases),
        state="draining" if fleet.draining and status.state == "ready" else status.state,
        drafter=status.drafter,
        method=choice.method if choice else NONE,
        selected_drafter=status.selected,
        fallback=status.fallen_back,
        drafters=[_declared(status, name) for name in status.model.drafters],
        num_speculative_tokens=length.setting,
        current_length=length.current,
        candidate_lengths=list(length.candidates),
        lookup=length.lookup,
        requests_in_flight=supervisor.gate.in_flight,
        restarts=dict(status.restarts),
        vllm_version=stats.vllm_version if stats else None,
        warnings=[*supervisor.warnings, *doubts],
        last_error=str(status.last_error) if status.last_error else None,
        last_error_summary=incident.summary if incident else None,
        last_error_time=incident.time if incident else None,
        last_swap=_swap_view(status.last_swap) if status.last_swap else None,
        capture=_capture_view(recorder) if recorder else None,
        updates=updates_view(rollout) if (rollout := supervisor.kept.updates.rollout) else None,
        tasks=list(status.tasks),
        routes=offered(status.engine) if status.engine else [],
        adapters=list(supervisor.kept.adapters.names),
        sleeping=bool(stats and stats.sleeping),
        patches=stats.patches if stats else {},
        figures=figures(supervisor),
        history=[
            views.Moment(
                time=span.end + to_wall_clock,
                output_tokens_per_second=span.tokens_per_second,
                acceptance_rate=span.counts.acceptance_rate,
                mean_accepted_length=span.counts.mean_accepted_length,
                proposal_length=span.counts.proposal_length,
            )
            for span in supervisor.reporter.history
        ],
    )


def _declared(status: Status, name: str) -> views.DeclaredDrafter:
    written, plan = (
        status.model.drafters[name],
        status.setup and status.setup.resolved.plans.get(name),
    )
    if plan and plan.speculation:
        checkpoint = plan.speculation.vllm_config.get("model")
        return views.DeclaredDrafter(name=name, method=plan.speculation.method, model=checkpoint)
    return views.DeclaredDrafter(name=name, method=written.method, model=written.model)


def _capture_view(recorder: Recorder) -> views.CaptureView:
    return views.CaptureView(
        dir=recorder.settings.dir,
        share=recorder.settings.share,
        captured=recorder.captured,
        unstored=recorder.unstored,
        dropped=sum(recorder.dropped.values()),
        error=recorder.error,
    )


def _swap_view(swap: Swap) -> views.SwapView:
    ended: Literal["done", "failed"] = "failed" if swap.error else "done"
    return views.SwapView(
        previous=swap.previous,
        requested=swap.setup.choice.drafter,
        outcome=ended if swap.finished else "running",
        error=swap.error,
        started=swap.started,
        finished=swap.finished,
    )
