"""One engine process, from launch to its end."""

import asyncio
import contextlib
import logging
import math
import os
import signal
import tempfile
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import aiohttp

from draftgate.config.keys import KEY_VARIABLES
from draftgate.descriptors import exhausted
from draftgate.errors import DraftgateError
from draftgate.messages.launch import (
    ABILITIES_ROUTE,
    LENGTH_ROUTE,
    STATS_ROUTE,
    WORKER_DIED,
    Abilities,
    EngineStats,
    Launch,
    StartFailure,
)
from draftgate.polling import Polled
from draftgate.speculation.counters import Counters
from draftgate.supervisor import blocks, downloads, logs
from draftgate.supervisor.engine_output import EngineOutput
from draftgate.supervisor.engine_socket import EngineSocket
from draftgate.supervisor.group import ProcessGroup
from draftgate.supervisor.watchdog import Watchdog

_log = logging.getLogger(__name__)

_SITE = Path(__file__).parents[1] / "engine" / "site"
_TICK = 0.1
# What vLLM logs on SIGTERM or SIGINT.
_SIGNALLED = "API server: shutdown triggered"


@dataclass(frozen=True)
class Fault:
    reason: Literal["crash", "stall"]
    cause: str
    bad_config: bool = False
    by_host: bool = False
    """The host lacks something, such as disk space, so neither model nor drafter is to blame."""


class EngineProcess:
    def __init__(self, drafter: str, log: Path | None, output: EngineOutput | None = None) -> None:
        self.drafter, self.log = drafter, log
        self.abilities = Abilities()
        self.stall_timeout = math.inf
        self.fault: asyncio.Future[Fault] = asyncio.get_running_loop().create_future()
        """Done once the engine can serve no more."""
        self.stats = Polled(self._read_stats)
        self.metrics = Polled(self._read_metrics)
        self._group = ProcessGroup()
        self._output = output or EngineOutput(log)
        self._socket = EngineSocket(self._group.folder / "engine.sock")
        self._failure_file = self._group.folder / "failure.json"
        self._folder_was_removed = False
        self.session = self._socket.session()
        # Its own connection, so that the engine is still watched when no new one can be opened.
        self._watching = self._socket.session()
        self._tasks: list[asyncio.Task[None]] = []
        # What the engine logged well before it failed, such as a bad request, is not the cause.
        self._healthy_log_sizes = deque([0], maxlen=5)
        self._counted = Counters()
        self._on_counts: Callable[[Counters], None] | None = None
        self._stopping: asyncio.Task[None] | None = None

    def launch(self, command: Sequence[str], env: Mapping[str, str], **fields: Any) -> None:
        """`fields` are those of `Launch` that do not depend on this process."""
        socket, failure_file = str(self._socket.path), str(self._failure_file)
        launch = Launch(socket=socket, failure_file=failure_file, **fields)
        # In a file, since arguments are public and the options may hold a hub token.
        launch_file = self._group.folder / "launch.json"
        launch_file.write_text(launch.model_dump_json())
        with self._output.pipe() as output:
            self._group.start([*command, str(launch_file)], self._environment(launch, env), output)
        self._tasks.append(asyncio.create_task(self._watch_exit()))

    async def listening(self) -> None:
        while not (self._socket.hold() and await self.stats.refresh(5)):
            await asyncio.sleep(_TICK)
        async with self._watching.get(ABILITIES_ROUTE) as response:
            if response.ok:
                self.abilities = Abilities.model_validate_json(await response.read())

    async def cards(self) -> dict[str, dict[str, Any]]:
        """vLLM's entries of `/v1/models`, by name."""
        async with self.session.get("/v1/models") as response:
            listed = (await response.json())["data"] if response.ok else []
        return {card["id"]: card for card in listed}

    async def downloading(self) -> str | None:
        return await asyncio.to_thread(lambda: downloads.under_way(self._group.open_files()))

    def last_line(self) -> str:
        lines = self._output.lines(self._output.size - 2**13)
        return lines[-1][:110] if lines else ""

    def host_trouble(self) -> str | None:
        """After a failed start: what the host did that would explain it, and the remedy."""
        self._mend_folder()
        folder = self._group.folder
        if self._folder_was_removed:
            return f"{folder} was removed while it loaded. Exempt draftgate-* from the tidy-up"
        if exhausted(self.stats.error):
            return f"{self.stats.error}. {blocks.remedy(str(self.stats.error))}"
        try:
            with tempfile.TemporaryFile(dir=folder) as probe:
                probe.write(bytes(2**12))
        except OSError as error:
            return f"{folder} cannot be written: {error.strerror}. {blocks.LAUNCH_REMEDY}"
        return None

    def begin_service(
        self,
        stall_timeout: float,
        in_use: Callable[[], bool],
        on_counts: Callable[[Counters], None],
    ) -> None:
        """From here on the engine is watched for stalls, and what it generates is counted."""
        self._on_counts, self.stall_timeout = on_counts, stall_timeout
        self._tasks.append(asyncio.create_task(self._watch_progress(in_use)))

    async def is_lost(self) -> bool:
        """After a failed request: is it the engine that failed?"""
        if not self.fault.done() and not await self.stats.refresh(2):
            await asyncio.wait([self.fault], timeout=1)
        return self.fault.done()

    async def set_length(self, length: int | str) -> None:
        try:
            async with (
                asyncio.timeout(60),
                self.session.put(LENGTH_ROUTE, json={"length": length}) as response,
            ):
                if not response.ok:
                    raise DraftgateError((await response.json())["error"]["message"])
        except (aiohttp.ClientError, TimeoutError) as error:
            raise DraftgateError("the engine did not answer. Try again") from error
        await self.stats.refresh(5)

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
        self.stats.cancel()
        self.metrics.cancel()
        await self.session.close()
        await self._watching.close()
        self._socket.close()
        await asyncio.to_thread(self._group.stop, grace)
        await self._output.close()

    def _environment(self, launch: Launch, own: Mapping[str, str]) -> dict[str, str]:
        env = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}
        if "ray" not in map(str, launch.options.values()):
            # vLLM's own sockets then go with the folder. Other Ray nodes would not have it.
            env["VLLM_RPC_BASE_PATH"] = str(self._group.folder)
        env |= {name: value for name, value in os.environ.items() if name not in KEY_VARIABLES}
        env |= own
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_SITE), env.get("PYTHONPATH")]))
        return env

    async def _read_stats(self) -> EngineStats:
        async with self._watching.get(STATS_ROUTE, raise_for_status=True) as response:
            stats = EngineStats.model_validate_json(await response.read())
        if self._on_counts:
            self._on_counts(stats.counters - self._counted)
        self._counted = stats.counters
        if stats.dead:
            self.fail(self._crash(self._why_vllm_stopped()))
        return stats

    async def _read_metrics(self) -> str:
        async with self.session.get("/metrics", raise_for_status=True) as response:
            return await response.text()

    async def _watch_exit(self) -> None:
        while (status := self._group.exit_status) is None:
            self._mend_folder()
            await asyncio.sleep(_TICK)
        self.fail(self._exit_fault(status))

    def _mend_folder(self) -> None:
        """vLLM's connected sockets do not need it, but those that it makes later do."""
        if self._group.mend_folder() and not self._folder_was_removed:
            self._folder_was_removed = True
            _log.warning(
                "The engine's socket folder %s was removed, and is made again. Exempt draftgate-* "
                "from whatever tidies TMPDIR",
                self._group.folder,
            )

    async def _watch_progress(self, in_use: Callable[[], bool]) -> None:
        while not self.fault.done():
            await self._watch_with(self.stall_timeout, in_use)

    async def _watch_with(self, timeout: float, in_use: Callable[[], bool]) -> None:
        watchdog = Watchdog(timeout, self._group.cpu_seconds)
        interval = min(1, timeout / 4)
        while not self.fault.done() and timeout == self.stall_timeout:
            await asyncio.sleep(interval)
            answered = await self.stats.refresh(max(interval, 0.5))
            if answered:
                self._healthy_log_sizes.append(self._output.size)
            stats = self.stats.value
            assert stats
            # The engine's own count leaves out a finished answer that a client is slow to read.
            holds_requests = stats.unfinished_requests > 0 if answered else in_use()
            if exhausted(self.stats.error):
                holds_requests = False  # It could not be asked, so this time does not count.
            holds_requests &= not (answered and stats.sleeping)
            if watchdog.stalled(time.monotonic(), stats.progress, holds_requests):
                self.fail(Fault("stall", f"no progress within stall_timeout ({timeout:g} s)"))

    def _exit_fault(self, status: int) -> Fault:
        with contextlib.suppress(OSError, ValueError):
            failure = StartFailure.model_validate_json(self._failure_file.read_bytes())
            vague = logs.is_echo(failure.cause) or failure.cause == WORKER_DIED
            deeper = self._root_cause() if vague else None
            return self._crash(deeper or failure.cause, failure.bad_config)
        if status < 0:
            hint = " (if nobody sent it, the host ran out of memory)" * (status == -signal.SIGKILL)
            return Fault("crash", f"the engine got signal {-status}, {_name(-status)}{hint}")
        if status == 0:
            return self._crash(self._why_vllm_stopped())
        return self._crash(self._root_cause() or f"the engine exited with status {status}")

    def _why_vllm_stopped(self) -> str:
        """Its server ends as if all were well, both on a signal and when EngineCore has died."""
        if any(_SIGNALLED in line for line in self._output.lines()):
            return "the engine got SIGTERM or SIGINT, and not from draftgate. Find what sends it"
        silent = "vLLM's EngineCore died (if nobody killed it, the host ran out of memory)"
        return self._root_cause() or silent

    def _crash(self, cause: str, bad_config: bool = False) -> Fault:
        if not bad_config and (remedy := blocks.remedy(cause)):
            return Fault("crash", f"{cause}. {remedy}", by_host=True)
        return Fault("crash", cause, bad_config)

    def _root_cause(self) -> str | None:
        return logs.cause_in(self._output.lines(self._healthy_log_sizes[0]))


def _name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), "unnamed")
