"""From an engine's launch until it may serve: loading, the canary, and what is kept."""

import asyncio
import logging
import time

from draftgate.config.vllm import versions
from draftgate.errors import DraftgateError
from draftgate.speculation.setting import AUTO
from draftgate.supervisor.engine import canary, diagnosis
from draftgate.supervisor.engine.client import EngineClient
from draftgate.supervisor.engine.diagnosis import StartError
from draftgate.supervisor.engine.process import EngineProcess
from draftgate.supervisor.kept.state import KeptState
from draftgate.supervisor.setup import Setup
from draftgate.waiting import first_of

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 5


async def wait_until_ready(engine: EngineProcess, setup: Setup, kept: KeptState) -> tuple[str, ...]:
    """Gives the warnings of this start. Raises StartError."""
    began, name, timeout = time.monotonic(), setup.resolved.name, setup.resolved.model.start_timeout
    warming = asyncio.create_task(_warm(engine.client, setup, kept))
    try:
        while not (warming.done() or engine.fault.done()):
            elapsed = time.monotonic() - began
            if elapsed >= timeout:
                late = diagnosis.too_late(timeout, await engine.downloading())
                raise StartError(late, engine.log)
            if elapsed >= _PROGRESS_SECONDS:
                log.info("%s: loading, %.0f s: %s", name, elapsed, await _doing(engine))
            # Less often as a long load goes on.
            pause = min(max(_PROGRESS_SECONDS, min(30, elapsed / 5)), timeout - elapsed)
            await first_of(warming, engine.fault, timeout=pause)
        error = warming.exception() if warming.done() else None
        if engine.fault.done() or (error and await engine.is_lost()):
            raise StartError(engine.fault.result(), engine.log)
        if error:
            raise StartError(diagnosis.unusable(error), engine.log) from error
        return warming.result()
    finally:
        warming.cancel()


async def _doing(engine: EngineProcess) -> str:
    if download := await engine.downloading():
        return f"{download}. Later starts read it from the cache"
    return engine.last_line() or "importing vLLM"


async def _warm(client: EngineClient, setup: Setup, kept: KeptState) -> tuple[str, ...]:
    name, choice = setup.resolved.name, setup.choice
    await client.connect()
    no_updates = await kept.updates.restore(client, name, setup.resolved.model.model, choice.plan)
    log.info("%s: loaded, running the canary prompts", name)
    await canary.run(client.session, client.abilities.tasks)
    if not await client.stats.refresh(60) or not (stats := client.stats.value):
        raise DraftgateError("the engine stopped answering after its first requests")
    if stats.length.setting == AUTO:
        await client.set_length(AUTO)  # Starts the gain ratio's window after the canary.
    learned = choice.plan.speculation and choice.plan.speculation.learned
    warnings = (
        versions.warning(stats.vllm_version),
        no_updates,
        canary.warning(choice.drafter, stats.counters.of_drafter) if learned else None,
        *await kept.restore(client, setup.adapters),
    )
    return tuple(filter(None, warnings))
