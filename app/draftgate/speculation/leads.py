"""Choosing: how each length compares with the current one, and which should take over."""

from collections.abc import Callable, Mapping
from math import exp, log, sqrt
from typing import NamedTuple

from draftgate.speculation.acceptance import Forecast
from draftgate.speculation.costs import Curve, Weights

MARGIN = 0.003
CONFIDENCE = 0.4
"""To take over, a length must lead by the margin plus this many standard deviations."""


class Lead(NamedTuple):
    """A length against the current one, in log(tokens per second)."""

    mean: float
    deviation: float
    slowness: float
    """Its step's time, in steps of the current length."""
    noise: float
    """The variance of what one step of it measures."""
    upkeep: float = 0.0
    """What a probe of it pays on top, in the same steps: one of length 0 keeps the drafter on."""


class Upkeep(NamedTuple):
    """What a drafter with a cache costs besides drafting, in steps with no drafter."""

    idle: float = 0.0
    """For a step at length 0, until it is skipped."""
    prompts: float = 0.0
    """For reading the prompts, spread over the tokens of the answers."""
    unused: Callable[[int], float] = lambda length: 0.0
    """For the drafts of a length that a lookup replaces, spread over the steps that keep theirs."""


Leads = Mapping[int, Lead]


def compare(
    forecasts: Mapping[int, Forecast], curve: Curve, upkeep: Upkeep, current: int, requests: int
) -> Leads:
    """The lead of every length but the current one."""
    ours = forecasts[current]
    our_point, our_cost = _cost(curve, ours, requests)
    plain = exp(curve.plain)
    prompts = upkeep.prompts * plain

    def pace(length: int, cost: float) -> float:
        if not length:
            return cost
        return (cost + upkeep.unused(length) * plain) / forecasts[length].tokens + prompts

    our_pace = pace(current, our_cost)
    leads = {}
    for length, theirs in forecasts.items():
        if length != current:
            point, cost = _cost(curve, theirs, requests)
            # Two lengths share their first positions, and so the error of those.
            doubt = (sqrt(theirs.doubt) - sqrt(ours.doubt)) ** 2
            doubt += theirs.bias + ours.bias + curve.doubt(point, our_point)
            mean = log(our_pace / pace(length, cost))
            noise = curve.noise + theirs.spread / theirs.tokens**2 / requests
            idle = 0.0 if length else upkeep.idle * plain / our_cost
            leads[length] = Lead(mean, sqrt(doubt) + 1e-6, cost / our_cost, noise, idle)
    return leads


def winner(leads: Leads) -> int | None:
    """The length that is clearly faster than the current one, if there is one."""
    clear = {length: lead.mean - CONFIDENCE * lead.deviation for length, lead in leads.items()}
    best = max(clear, key=clear.__getitem__)
    return best if clear[best] > MARGIN else None


def challenger(leads: Leads) -> int:
    """The length that does best with the benefit of the doubt."""
    return max(leads, key=lambda length: leads[length].mean + leads[length].deviation)


def _cost(curve: Curve, forecast: Forecast, requests: int) -> tuple[Weights, float]:
    """A step's expected time. In a small batch, some steps have no proposal at all."""
    some = 1 - (1 - forecast.drafting) ** requests
    drafted = forecast.drafted / some if some else 0.0
    point = [(index, weight * some) for index, weight in curve.at(drafted) if weight]
    if some < 1:
        point.append((0, 1 - some))
    return point, some * exp(curve.value(drafted)) + (1 - some) * exp(curve.plain)
