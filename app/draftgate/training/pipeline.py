"""The stages of `train`, each of which is skipped once its record says that it is done."""

import argparse
import asyncio
import itertools
from dataclasses import dataclass

from draftgate.config.schema import NONE, Config, Drafter, only_model
from draftgate.drafters.resolved import resolve_config
from draftgate.errors import ConfigError, DraftgateError
from draftgate.host import hardware
from draftgate.measuring.client import Client
from draftgate.measuring.progress import say
from draftgate.measuring.requests import Defaults
from draftgate.measuring.served import log_path, served
from draftgate.prompts.sample import Sample
from draftgate.training import answers
from draftgate.training.fitting import Fitting
from draftgate.training.head_spec import HeadSpec
from draftgate.training.split import Split
from draftgate.training.workspace import Record, Workspace, gigabytes
from draftgate.tuning.results import Results
from draftgate.tuning.run import measure, plan_results

ANSWER_TOKENS = 1024
_STREAMS = 128


@dataclass(frozen=True)
class Scale:
    minutes: float
    window: int
    """The most tokens of a request, from its end, that are trained on."""
    undrafted: bool
    """Whether to drop the dummy token that vLLM's extraction drafts, which doubles a CPU's work."""


ON_GPU = Scale(minutes=60, window=8192, undrafted=False)
ON_CPU = Scale(minutes=10, window=1024, undrafted=True)


class Pipeline:
    def __init__(
        self,
        args: argparse.Namespace,
        config: Config,
        spec: HeadSpec,
        record: Record,
        workspace: Workspace,
    ) -> None:
        self._args, self._config, self._spec = args, config, spec
        self._record, self._workspace = record, workspace
        self._name, self._model = only_model(config)
        self._scale = ON_GPU if hardware.describe().gpus else ON_CPU
        seconds = 60 * (args.minutes or self._scale.minutes)
        self._fitting = Fitting(self._model, spec, record.start, seconds, args.passes, workspace)
        names = itertools.chain(["trained"], (f"trained-{n}" for n in itertools.count(2)))
        self.head = next(name for name in names if name not in self._model.drafters)
        """The new drafter's name in the config."""

    def run(self, prompts: Split) -> Results:
        record, workspace = self._record, self._workspace
        if not record.answered:
            say("[1/3] The target answers the prompts")
            record.notes += self._answer(prompts)
            record.answered = True
            workspace.save(record)
        if not record.learning:
            say(f"[2/3] A head for {record.method} learns from the answers")
            record.learning = self._fitting.train(on_gpu=self._scale is ON_GPU)
            workspace.save(record)
        workspace.discard_training_files()
        say(f"[3/3] The head is measured on the {len(prompts.aside)} prompts set aside")
        return self._judge(prompts)

    def with_head(self, config: Config) -> Config:
        head = Drafter(method=self._record.method, model=str(self._workspace.drafter))
        model = config.models[self._name]
        model = model.model_copy(update={"drafters": {**model.drafters, self.head: head}})
        return config.model_copy(update={"models": config.models | {self._name: model}})

    def _answer(self, prompts: Split) -> list[str]:
        args, workspace, scale = self._args, self._workspace, self._scale
        cap = workspace.cap(self._spec, args.max_disk_gb)
        say(
            f"Hidden states may take {gigabytes(cap)} in {workspace.samples.parent}, which holds "
            f"{cap // self._spec.bytes_per_token:,} tokens"
        )
        defaults = Defaults(args.raw, args.temperature, args.max_tokens or ANSWER_TOKENS)
        answering = answers.Answering(prompts.training, defaults, workspace.samples)
        started = False

        async def job(client: Client) -> list[str]:
            nonlocal started
            started = True
            # Only now: the engine has fetched the target's weights.
            await asyncio.to_thread(self._fitting.rehearse)
            return await answering.run(client, _STREAMS, undrafted=scale.undrafted)

        room, logs = cap - workspace.stored_bytes(), workspace.folder.logs
        config = answers.extracting(
            self._config, self._spec, workspace.samples, scale.window, room, scale.undrafted
        )
        say(f"Starting the engine (log: {log_path(logs, answers.ENGINE)})")
        try:
            notes = served(config, logs, job)
        except DraftgateError as error:
            if started or error.exit_status == ConfigError.exit_status:
                raise
            # Each family that lacks them fails in a way of its own.
            raise DraftgateError(
                f"{error}\n  If it starts with `draftgate serve`, vLLM gives no hidden states for "
                f"it. {answers.NO_STATES}"
            ) from error
        for note in notes:
            say(note)
        return notes

    def _judge(self, prompts: Split) -> Results:
        model = self.with_head(self._config).models[self._name]
        # A lookup would draft the same beside any head, and hide how good this one is.
        rivals = {
            name: drafter.model_copy(update={"lookup": False, "lookup_length": None})
            for name, drafter in model.drafters.items()
            if name in (model.drafter, self.head)
        }
        model = model.model_copy(update={"drafters": rivals})
        resolved = resolve_config(self._config.model_copy(update={"models": {self._name: model}}))
        subject = resolved.models[self._name]
        sample = Sample(self._args.prompts.absolute().name, len(prompts.aside), prompts.aside)
        planned = plan_results(self._args, subject, sample)
        planned.incumbent = None if model.drafter == NONE else model.drafter
        return measure(resolved.config, sample, planned, self._workspace.folder, prompts.training)
