"""Runs the trainer's process, and says how it is going."""

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from draftgate.config.schema import Model
from draftgate.drafters.devices import chosen_gpus
from draftgate.errors import DraftgateError
from draftgate.measuring.progress import Ticker, duration, say
from draftgate.messages.training import GIVEN_FOLDER, HEAD_FOLDER, PROGRESS_FILE, Job, Learning
from draftgate.processes.job import run_module
from draftgate.training.head_spec import HeadSpec
from draftgate.training.install import trainer_path
from draftgate.training.workspace import Workspace

_NO_GPUS = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), "")
# speculators compiles its forward pass wherever there is a GPU, and the compiler emits Triton.
_UNCOMPILED = {"TORCHDYNAMO_DISABLE": "1"}


class Fitting:
    def __init__(
        self,
        model: Model,
        spec: HeadSpec,
        start: str | None,
        seconds: float,
        passes: int | None,
        workspace: Workspace,
        is_revision: bool = False,
    ) -> None:
        gpus, token = chosen_gpus(model), model.engine.get("hf_token")
        numbers = [gpu for gpu in gpus if isinstance(gpu, int)]
        self._job = Job(
            method=spec.method,
            target=model.model,
            layout=spec.layout,
            layers=str(workspace.layers),
            hub_token=token if isinstance(token, str) else None,
            taps=spec.taps,
            start=start,
            devices=numbers or None,
            seconds=seconds,
            passes=passes,
            is_revision=is_revision,
            samples=str(workspace.samples),
            folder=str(workspace.trainer),
        )
        whole = os.environ | model.env
        paths = (trainer_path(whole), whole.get("PYTHONPATH"))
        self._env = model.env | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        if gpus and not numbers:  # UUIDs
            self._env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, gpus))
        self._workspace = workspace
        self._log = workspace.folder.logs / "trainer.log"

    def rehearse(self) -> None:
        """Builds the head without training it, so that a fault shows before any engine starts."""
        self._run("rehearse", "could not build a head", _NO_GPUS, lambda: None)

    def check_logits(self) -> None:
        self._run("check", "cannot learn from this target", _NO_GPUS, lambda: None)

    def train(self, *, on_gpu: bool) -> Learning:
        head, ticker = self._workspace.trainer / HEAD_FOLDER, Ticker()

        def report() -> None:
            with contextlib.suppress(OSError):
                ticker.say(_described(self._progress()))

        if not head.exists():
            say(f"Training for up to {duration(self._job.seconds)} (log: {self._log})")
            try:
                self._run("train", "failed", {}, report)
            except DraftgateError as error:
                if not on_gpu:
                    raise
                # Triton is the part that not every GPU has, and the answers have taken long.
                say(f"Trying again with PyTorch's plain kernels, since {error}")
                self._job.plain_kernels = True
                self._run("train", "failed", _UNCOMPILED, report)
        self._workspace.deliver(head)
        if (given := self._workspace.trainer / GIVEN_FOLDER).exists():
            given.rename(self._workspace.given)
        return self._progress()

    def _progress(self) -> Learning:
        return Learning.model_validate_json((self._workspace.trainer / PROGRESS_FILE).read_bytes())

    def _run(
        self, verb: str, failed: str, env: Mapping[str, str], tick: Callable[[], None]
    ) -> None:
        # In a file, since arguments are public and the job may hold a hub token.
        file = Path(self._job.folder, "job.json")
        file.write_text(self._job.model_dump_json(), "utf-8")
        self._log.parent.mkdir(exist_ok=True)
        try:
            run_module(
                ["draftgate.training.trainer", verb, str(file)],
                {**self._env, **env},
                self._log,
                tick,
            )
        except DraftgateError as error:
            # A refusal of ours needs no name in front.
            cause = re.sub(r"^draftgate\.errors\.\w+: ", "", str(error))
            raise DraftgateError(
                f"the trainer {failed}: {cause}\n  Its log: {self._log}"
            ) from error


def _described(learning: Learning) -> str:
    line = f"Step {learning.step} on {learning.device}"
    if learning.curve:
        line += f", accepted length {learning.curve[-1].accepted_length:.2f}"
    if learning.progress:
        line += f", about {duration(learning.seconds * (1 / learning.progress - 1))} left"
    return line
