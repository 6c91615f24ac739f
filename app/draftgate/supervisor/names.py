"""Which model answers to each name."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from draftgate.config.schema import Config
from draftgate.supervisor.model import Supervisor


@dataclass(frozen=True)
class Destination:
    name: str
    supervisor: Supervisor
    is_adapter: bool
    checkpoint: str

    @property
    def is_lost(self) -> bool:
        return self.is_adapter and self.name in self.supervisor.kept.adapters.lost


class Names:
    def __init__(self) -> None:
        self.served: dict[str, Destination] = {}
        self.promised: frozenset[str] = frozenset()
        """Those in the file that a reload is applying."""
        self.loading: Counter[tuple[str, Supervisor]] = Counter()
        """Those of the adapters that are being loaded."""

    def index(self, config: Config, models: Mapping[str, Supervisor]) -> None:
        """By `config`, and not by what a reload that may yet be undone has given the models."""
        self.served = {}
        for name, supervisor in models.items():
            model, adapters = config.models[name], supervisor.kept.adapters
            configured = [each for each in model.adapters if not adapters.was_unloaded(each)]
            for served in (name, *model.aliases, *configured, *adapters.added):
                is_adapter = served not in (name, *model.aliases)
                self.served.setdefault(
                    served, Destination(served, supervisor, is_adapter, model.model)
                )

    @contextlib.contextmanager
    def loading_adapter(self, name: str, supervisor: Supervisor) -> Iterator[None]:
        self.loading[name, supervisor] += 1
        try:
            yield
        finally:
            self.loading -= Counter([(name, supervisor)])

    def is_free(self, name: str, supervisor: Supervisor) -> bool:
        """For an adapter of that model."""
        if found := self.served.get(name):
            return found.is_adapter and found.supervisor is supervisor
        others = (taken for taken, owner in self.loading if owner is not supervisor)
        return name not in self.promised and name not in others

    def still_leads(self, to: Destination) -> bool:
        """Whether the model's present engine may answer a request that was sent there earlier.

        A name that has merely gone since is still answered.
        """
        supervisor, now = to.supervisor, self.served.get(to.name)
        if supervisor.kept.adapters.serves(to.name) != to.is_adapter:
            return False
        if now and now.supervisor is not supervisor:
            return False
        setup, model = supervisor.status.setup, supervisor.model
        if to.is_adapter or model.model == to.checkpoint:
            return True
        return setup is not None and to.name in (setup.resolved.name, *model.aliases)
