"""Gives tenants turns in vLLM's own queue of waiting sequences.

Each sequence gets the number of a round: its tenant's next, and no earlier than the round that is
being served. The queue is kept in that order, so a tenant with nothing waiting passes any backlog.
"""

import functools
from types import ModuleType
from typing import Any

from draftgate.messages.tenants import tag_in


def take_turns(module: ModuleType) -> None:
    append = module.FCFSRequestQueue.add_request

    @functools.wraps(append)
    def add_request(queue: Any, request: Any) -> None:
        if (tenant := tag_in(request.request_id)) is None:
            append(queue, request)
        else:
            insert_in_turn(queue, request, tenant)

    module.FCFSRequestQueue.add_request = add_request


def insert_in_turn(queue: Any, request: Any, tenant: str) -> None:
    rounds: dict[str | None, int] = vars(queue).setdefault("draftgate_rounds", {None: 0})
    # Under None is the round being served. It never goes back, as a preempted sequence does.
    rounds[None] = max(rounds[None], _round(queue[0]) - 1) if queue else max(rounds.values())
    request.draftgate_round = rounds[tenant] = max(rounds[None], rounds.get(tenant, -1) + 1)
    if not queue or _round(queue[-1]) <= rounds[tenant]:
        queue.append(request)
    else:
        queue.insert(
            next(at for at, each in enumerate(queue) if _round(each) > rounds[tenant]), request
        )


def _round(request: Any) -> int:
    return getattr(request, "draftgate_round", 0)
