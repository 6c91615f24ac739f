"""A head's revisions, as the admin routes and the metrics give them."""

import time
from collections.abc import Iterator, Mapping
from typing import get_args

import aiohttp
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.metrics_core import Metric

from draftgate.errors import ConfigError, DraftgateError
from draftgate.gateway.api import views
from draftgate.gateway.errors import ApiError
from draftgate.speculation.trial import Verdict
from draftgate.supervisor.model import Supervisor
from draftgate.supervisor.updates.loader import NotLoaded
from draftgate.supervisor.updates.rollout import Rollout, Running, UnknownRevision


def updates_view(rollout: Rollout) -> views.UpdatesView:
    state, published = rollout.store.state, rollout.published
    return views.UpdatesView(
        dir=str(rollout.store.folder.path),
        revision=rollout.serving,
        age_seconds=None if published is None else max(0, time.time() - published),
        pinned=state.pinned,
        trial=_trial_view(rollout.running) if rollout.running else None,
        revisions=rollout.revisions,
        history=state.history,
        failures={name: failure.reason for name, failure in rollout.loader.failures.items()},
        load_seconds=rollout.loader.pause,
    )


def _trial_view(running: Running) -> views.TrialView:
    old, new = running.trial.rates or (None, None)
    return views.TrialView(
        revision=running.revision,
        length=running.length,
        pairs=running.trial.pairs,
        old_accepted=old,
        new_accepted=new,
        waiting=running.waiting,
    )


async def select(supervisor: Supervisor, change: views.RevisionChange) -> None:
    if not supervisor.status.is_up:
        message = "Nothing was changed: the model has no engine just now. Try again shortly."
        raise ApiError(409, "busy", message, headers={"Retry-After": "5"})
    if not (rollout := supervisor.kept.updates.rollout):
        message = "The drafter that serves takes no revisions. Set its `updates`, and see warnings."
        raise ApiError(409, "no_updates", message)
    try:
        await rollout.select(change.revision, change.pin)
    except UnknownRevision as error:
        raise ApiError(400, "unknown_revision", str(error)) from None
    except ConfigError as error:
        raise ApiError(409, "no_updates", f"{error}.") from None
    except NotLoaded as error:
        raise ApiError(422, "bad_revision", f"The revision is not loaded: {error}.") from None
    except (DraftgateError, OSError, aiohttp.ClientError, RuntimeError) as error:
        raise ApiError(409, "busy", f"The revision was not changed: {error}.") from None


def series(models: Mapping[str, Supervisor]) -> Iterator[Metric]:
    def gauge(name: str, text: str, *more: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"draftgate_{name}", text, labels=["model_name", *more])

    serving = gauge("revision_info", "The revision of the head that is kept.", "revision")
    age = gauge("revision_age_seconds", "Time since the kept revision was published.")
    on_trial = gauge("revision_on_trial", "Whether a trial is under way.")
    text = "Accepted tokens a step in the last trial, of the old head and the new."
    accepted = gauge("revision_trial_accepted", text, "head")
    failing = gauge("revision_failing_loads", "Failed loads of the revisions that still wait.")
    trials = CounterMetricFamily(
        "draftgate_revision_trials",
        "Trials that this replica ended: kept, worse or no_better.",
        labels=["model_name", "result"],
    )
    failures = CounterMetricFamily(
        "draftgate_revision_load_failures",
        "Loads of a revision that failed.",
        labels=["model_name"],
    )
    for name, supervisor in models.items():
        if not (rollout := supervisor.kept.updates.rollout):
            continue
        view, counts = updates_view(rollout), supervisor.kept.updates.counts
        serving.add_metric([name, view.revision], 1)
        if view.age_seconds is not None:
            age.add_metric([name], view.age_seconds)
        on_trial.add_metric([name], view.trial is not None)
        if last := next((event for event in reversed(view.history) if event.against), None):
            accepted.add_metric([name, "old"], last.old_accepted or 0)
            accepted.add_metric([name, "new"], last.new_accepted or 0)
        failing.add_metric([name], sum(each.tries for each in rollout.loader.failures.values()))
        for verdict in get_args(Verdict):
            trials.add_metric([name, verdict], counts[verdict])
        failures.add_metric([name], counts["failed"])
    yield from (serving, age, on_trial, accepted, failing, trials, failures)
