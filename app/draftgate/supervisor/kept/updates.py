"""What a model knows of its head's revisions, from one engine to the next."""

import asyncio
import contextlib
from collections import Counter

from draftgate.drafters.checkpoints.checkpoint import Checkpoint, CheckpointCache
from draftgate.drafters.checkpoints.files import Unreadable
from draftgate.drafters.plan import Plan
from draftgate.messages.updates import BASE
from draftgate.supervisor.engine.client import EngineClient
from draftgate.supervisor.updates.loader import Loader, NotLoaded, Unsupported
from draftgate.supervisor.updates.rollout import Rollout
from draftgate.supervisor.updates.store import Store

_START_SECONDS = 120


class Updates:
    def __init__(self) -> None:
        self.rollout: Rollout | None = None
        """The last engine's. None if its drafter has no `updates`, or it cannot take any."""
        self.counts: Counter[str] = Counter()
        """Of each verdict, and of loads that `failed`."""
        self._stores: dict[str, Store] = {}

    @property
    def warnings(self) -> list[str]:
        if not (rollout := self.rollout):
            return []
        found = [rollout.trouble, rollout.store.warning]
        for name, failure in rollout.loader.failures.items():
            found.append(f"revision {name} is not loaded: {failure.reason}")
        if (kept := rollout.store.state.serving) not in (BASE, *rollout.store.published):
            lasts = "until the engine restarts" if kept == rollout.serving else "in its place"
            found.append(
                f"the kept revision, {kept}, is gone. Revision {rollout.serving} serves {lasts}"
            )
        elif kept in rollout.loader.failures:
            found.append(f"revision {rollout.serving} serves in the place of the kept one, {kept}")
        elif (
            kept != BASE
            and rollout.published not in (None, rollout.store.published[kept])
            and kept == rollout.serving
        ):
            found.append(
                f"the folder of revision {kept} has changed since it was loaded, and a restart "
                "would serve it with no trial. Publish new weights under a new name"
            )
        return list(filter(None, found))

    async def restore(self, client: EngineClient, name: str, target: str, plan: Plan) -> str | None:
        """Gives a new engine the kept revision. Returns a warning if it can take none."""
        self.rollout = None
        if not (plan.speculation and (path := plan.speculation.updates)):
            return None
        store = self._stores.setdefault(path, Store(path))
        source = str(plan.speculation.vllm_config.get("model"))
        head = await asyncio.to_thread(_opened, source, plan)
        loader = Loader(client, store.folder, head, target)
        rollout = Rollout(name, store, loader, store.folder.name_of(source), self.counts)
        try:
            # A hung volume must not keep the model from serving.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(rollout.start(), _START_SECONDS)
        except (Unsupported, NotLoaded) as error:
            return f"`updates` does not apply, so the drafter's own checkpoint serves: {error}"
        self.rollout = rollout
        return None

    async def follow(self) -> None:
        if self.rollout:
            await self.rollout.follow()


def _opened(source: str, plan: Plan) -> Checkpoint | None:
    """With its headers read now: its files may change while the engine runs."""
    assert plan.speculation
    revision, head = plan.speculation.vllm_config.get("revision"), None
    with contextlib.suppress(Unreadable):
        head = CheckpointCache().open(source, plan.engine, plan.env, revision)
        list(head.tensors())
    return head
