"""Whether a model's engine has a route, and what to say where it has not."""

from draftgate.config.schema import NONE
from draftgate.gateway.errors import ApiError
from draftgate.gateway.route_classes import KILL_WITH_A_DRAFTER, RELAYED, Relayed, RouteClass
from draftgate.supervisor.process import EngineProcess

_INFERENCE = (RouteClass.INFERENCE, RouteClass.FORM)


def offered(engine: EngineProcess, *kinds: RouteClass) -> list[str]:
    """The paths that are relayed to it."""
    return [
        route.path
        for route in RELAYED
        if route.kind in (kinds or RouteClass) and has(engine, route) and not _kills(engine, route)
    ]


def has(engine: EngineProcess, route: Relayed) -> bool:
    return engine.abilities.routes is None or route.name in engine.abilities.routes


def require(engine: EngineProcess, route: Relayed, model: str) -> None:
    if not has(engine, route):
        remedy = f"vLLM adds it with {route.switch}. " * bool(route.switch)
        raise ApiError(
            404,
            "route_not_offered",
            f"The model '{model}' has no route {route.path}. {remedy}"
            f"It offers: {', '.join(offered(engine, *_INFERENCE))}.",
        )
    if _kills(engine, route):
        raise ApiError(
            400,
            "route_needs_no_drafter",
            f"{route.path} is known to kill an engine that has a drafter, and '{model}' has one. "
            "Select the drafter `none` for it, or serve a second copy without one.",
        )


def _kills(engine: EngineProcess, route: Relayed) -> bool:
    return route.path in KILL_WITH_A_DRAFTER and engine.drafter != NONE
