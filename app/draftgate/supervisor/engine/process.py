"""One engine process, from launch to its end."""

import asyncio
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any

import draftgate
from draftgate.messages.launch import EngineStats, Launch
from draftgate.messages.variables import FOLDER_VARIABLE
from draftgate.processes.environment import for_child
from draftgate.processes.group import ProcessGroup
from draftgate.processes.output import EngineOutput
from draftgate.speculation.counters import Counters
from draftgate.supervisor.engine import diagnosis, downloads, watchdog
from draftgate.supervisor.engine.client import EngineClient
from draftgate.supervisor.engine.diagnosis import Fault

_log = logging.getLogger(__name__)

_SITE = Path(draftgate.__file__).parent / "engine" / "site"
_TICK = 0.1


class EngineProcess:
    def __init__(self, name: str, drafter: str, log: Path | None, output: EngineOutput) -> None:
        self.name = name
        """The model's at the launch, which vLLM's metrics keep."""
        self.drafter, self.log = drafter, log
        self.fault: asyncio.Future[Fault] = asyncio.get_running_loop().create_future()
        """Done once the engine can serve no more."""
        self._group, self._output = ProcessGroup(), output
        self.client = EngineClient(self.folder / "engine.sock", name, self._take_stats)
        self._folder_was_removed = False
        self._tasks: list[asyncio.Task[None]] = []
        # What went wrong well before it failed, such as a bad request, is not the cause.
        self._healthy_at = deque([(0.0, 0)], maxlen=5)
        """The time, and the size of its output."""
        self._counted = Counters()
        self._on_counts: Callable[[Counters, EngineStats], None] | None = None
        self._stopping: asyncio.Task[None] | None = None

    @property
    def folder(self) -> Path:
        return self._group.folder

    def launch(self, command: Sequence[str], env: Mapping[str, str], **fields: Any) -> None:
        """`fields` are those of `Launch` that do not depend on this process."""
        launch = Launch(socket=str(self.client.path), **fields)
        # In a file, since arguments are public and the options may hold a hub token.
        launch_file = self._group.folder / "launch.json"
        launch_file.write_text(launch.model_dump_json(), encoding="utf-8")
        with self._output.pipe() as output:
            self._group.start([*command, str(launch_file)], self._environment(launch, env), output)
        self._tasks.append(asyncio.create_task(self._watch_process()))

    def begin_service(
        self,
        stall_timeout: Callable[[], float],
        in_use: Callable[[], bool],
        on_counts: Callable[[Counters, EngineStats], None],
        *beside: Coroutine[Any, Any, None],
    ) -> None:
        """From here on the engine is watched for stalls, and what it generates is counted.

        Each of `beside` runs until it stops.
        """

        async def watch() -> None:
            stats, cpu = self.client.stats, self._group.cpu_seconds
            timeout = await watchdog.until_stalled(stats, stall_timeout, in_use, cpu, note_health)
            self.fail(diagnosis.stalled(timeout))

        def note_health() -> None:
            self._healthy_at.append((time.time(), self._output.size))

        self._on_counts = on_counts
        self._tasks += map(asyncio.create_task, (watch(), *beside))

    async def downloading(self) -> str | None:
        return await asyncio.to_thread(lambda: downloads.under_way(self._group.open_files()))

    def last_line(self) -> str:
        lines = self._output.lines(self._output.size - 2**13)
        return lines[-1][:110] if lines else ""

    def with_hosts_part(self, fault: Fault) -> Fault:
        """After a failed start."""
        self._mend_folder()
        folder, unreachable = self._group.folder, self.client.stats.error
        return diagnosis.with_hosts_part(fault, folder, self._folder_was_removed, unreachable)

    async def is_lost(self) -> bool:
        """After a failed request: is it the engine that failed?"""
        if not self.fault.done() and not await self.client.stats.refresh(2):
            await asyncio.wait([self.fault], timeout=1)
        return self.fault.done()

    async def stop(self, grace: float) -> None:
        """Safe to call twice, and goes on if the caller is cancelled."""
        self._stopping = self._stopping or asyncio.create_task(self._stop(grace))
        await asyncio.shield(self._stopping)

    def fail(self, fault: Fault) -> None:
        if not self.fault.done():
            self.fault.set_result(fault)

    def kill(self) -> None:
        self._group.kill()

    async def _stop(self, grace: float) -> None:
        for task in self._tasks:
            task.cancel()
        await self.client.close()
        await asyncio.to_thread(self._group.stop, grace)
        await self._output.close()

    def _environment(self, launch: Launch, own: Mapping[str, str]) -> dict[str, str]:
        env, folder = for_child(own), str(self._group.folder)
        if "ray" not in map(str, launch.options.values()):
            # vLLM's own sockets then go with the folder. Other Ray nodes would not have it.
            env.setdefault("VLLM_RPC_BASE_PATH", folder)
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_SITE), env.get("PYTHONPATH")]))
        return env | {FOLDER_VARIABLE: folder}

    def _take_stats(self, stats: EngineStats) -> None:
        if self._on_counts:
            self._on_counts(stats.counters - self._counted, stats)
        self._counted = stats.counters
        if stats.dead:
            self._ended(0)

    async def _watch_process(self) -> None:
        while (status := self._group.exit_status) is None:
            self._mend_folder()
            await asyncio.sleep(_TICK)
        self._ended(status)

    def _ended(self, status: int) -> None:
        since, size = self._healthy_at[0]
        reports = diagnosis.reports_in(self._group.folder, since)
        self.fail(diagnosis.ended(status, reports, self._output.lines(size)))

    def _mend_folder(self) -> None:
        """vLLM's connected sockets do not need it, but those that it makes later do."""
        if self._group.mend_folder() and not self._folder_was_removed:
            self._folder_was_removed = True
            _log.warning(
                "The engine's socket folder %s was removed, and is made again. Exempt draftgate-* "
                "from whatever tidies TMPDIR",
                self._group.folder,
            )
