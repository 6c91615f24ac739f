"""The soak's scenarios, in the order that they run, and what each may cost the others."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.soak import clients, host
from benchmarks.soak.mixed import mixed
from benchmarks.soak.server import Server

PLACES = {
    "": b'"unknown":%s',
    "-nan": b'"unknown":%s,"other":NaN',
    "-xargs": b'"vllm_xargs":{"unknown":%s}',
}


@dataclass(frozen=True)
class Scenario:
    run: Callable[[Server], str]
    megabytes: float = 200
    """The cap on the gateway's peak resident memory."""
    kills: int = 0
    """Engines that die of it."""
    refuses: bool = False
    """Whether the bystander and the probe may be refused for want of descriptors."""
    has_keys: bool = False
    """Whether it and the bystander are two tenants."""
    seconds: float = 240
    """After this the gateway counts as hung."""


def scenarios(minutes: float) -> dict[str, Scenario]:
    # What max_buffered_bytes allows, the idle gateway, and copies of the bodies being worked on.
    buffers = 800
    return {
        "mixed": Scenario(partial(mixed, minutes=minutes), kills=2, seconds=360 + 60 * minutes),
        "headers": Scenario(clients.endless_headers),
        "upgrade": Scenario(clients.upgrade),
        "sequences": Scenario(clients.too_many_sequences),
        "most-sequences": Scenario(clients.most_sequences),
        "sighup": Scenario(host.hang_up),
        "unread-output": Scenario(host.unread_output),
        "descriptors": Scenario(host.no_descriptors, refuses=True),
        "tidy-up": Scenario(host.tidy_up),
        "poison": Scenario(clients.poison, kills=2),
        "log-folder": Scenario(host.no_log_folder, kills=1),
        "tmpdir": Scenario(host.no_temporary_folder, kills=1),
        "full-disk": Scenario(host.full_disk, kills=1),
        **{
            f"{name}{suffix}": Scenario(partial(client, place=place), buffers)
            for name, client in (
                ("values", clients.too_many_values),
                ("most-values", clients.most_values),
            )
            for suffix, place in PLACES.items()
        },
        "most-objects": Scenario(clients.most_objects),
        "uploads": Scenario(clients.uploads, buffers),
        "uploads-chunked": Scenario(partial(clients.uploads, chunked=True), buffers),
        "unread-answers": Scenario(clients.unread_answers, buffers),
        "uploads-restart": Scenario(clients.uploads_in_a_restart, buffers, kills=1),
        "tenants": Scenario(clients.greedy_tenant, buffers, has_keys=True),
    }
