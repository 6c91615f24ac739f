"""The first stage of `train`: an engine that gives hidden states, from its start to its end."""

import argparse
import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from draftgate.config.schema import Config, only_model
from draftgate.drafters.checkpoints.checkpoint import CheckpointCache
from draftgate.drafters.devices import option_count
from draftgate.errors import DraftgateError
from draftgate.measuring.client import Client
from draftgate.measuring.progress import say
from draftgate.measuring.requests import Defaults
from draftgate.measuring.served import log_path, served
from draftgate.messages.training import SCALE_FILE, Extraction
from draftgate.prompts.records import Prompt
from draftgate.training import answers, extraction
from draftgate.training.extraction import ENGINE, FITTED
from draftgate.training.head_spec import NO_STATES, HeadSpec, read_target
from draftgate.training.workspace import Workspace, gigabytes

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


class Answers:
    def __init__(
        self,
        args: argparse.Namespace,
        config: Config,
        spec: HeadSpec,
        workspace: Workspace,
        scale: Scale,
    ) -> None:
        self._config, self._spec, self._workspace, self._scale = config, spec, workspace, scale
        self._defaults = Defaults(args.raw, args.temperature, args.max_tokens or ANSWER_TOKENS)
        self._disk_gb: float | None = args.max_disk_gb
        _, self._model = only_model(config)
        self._target = read_target(self._model, CheckpointCache())
        self._options = extraction.engine_options(self._model.engine, self._target)

    @property
    def are_checked(self) -> bool:
        return (self._workspace.layers / SCALE_FILE).exists()

    def collect(self, prompts: list[Prompt], check_logits: Callable[[], None]) -> list[str]:
        """Gives notes on the prompts that were left out."""
        workspace, started = self._workspace, False
        workspace.layers.mkdir(exist_ok=True)
        answering = answers.Answering(prompts, self._defaults, workspace.samples)
        wanted = self._extraction(len(prompts))

        async def job(client: Client) -> list[str]:
            nonlocal started
            started = True
            await answers.probe(client, workspace.samples, workspace.layers, len(prompts))
            await asyncio.to_thread(check_logits)
            return await answering.run(client, _STREAMS, undrafted=self._scale.undrafted)

        context = extraction.context_for(self._model.engine, self._target, prompts, self._defaults)
        while True:
            options = self._options | {"max_model_len": context}
            config = extraction.extracting(
                self._config, self._spec, options, wanted, self._scale.undrafted
            )
            say(f"Starting the engine (log: {log_path(workspace.folder.logs, ENGINE)})")
            try:
                notes = served(config, workspace.folder.logs, job)
                break
            except DraftgateError as error:
                if started:
                    raise
                if context == FITTED or "max_model_len" not in str(error):
                    raise explained(error) from error
                say(f"It has no room for {context:,} tokens, and will take as many as fit.")
                context = FITTED
        for note in notes:
            say(note)
        return notes

    def _extraction(self, prompts: int) -> Extraction:
        spec, workspace = self._spec, self._workspace
        cap, layers = workspace.cap(spec, self._disk_gb), extraction.layers_of(spec)
        say(
            f"Hidden states may take {gigabytes(cap)} in {workspace.samples.parent}, which holds "
            f"{cap // spec.bytes_per_token:,} tokens"
        )
        ranks = option_count(self._options, "data_parallel_size", 1)
        return Extraction(
            folder=str(workspace.samples),
            columns=[layers.index(layer) for layer in (*spec.taps, spec.depth)],
            window=self._scale.window,
            room=(cap - workspace.stored_bytes()) // ranks,
            prompts=prompts,
            layers=str(workspace.layers),
        )


def explained(error: DraftgateError) -> DraftgateError:
    """A failed start, with the advice that its cause calls for."""
    cause = str(error)
    if "EAGLE3 interface" in cause:
        advice = f"vLLM gives no hidden states for it. {NO_STATES}"
    elif "KV cache" in cause or "out of memory" in cause:
        advice = (
            "Hidden states pass through the KV cache, and take more of it than serving does. Stop "
            "what else uses the GPUs, or raise --gpu-memory-utilization or --kv-cache-memory-bytes"
        )
    elif error.exit_status == 2:
        return error  # It names the setting.
    else:
        advice = (
            "See whether `draftgate serve` starts this model with the same options. If it does, "
            "this vLLM fails only at taking its hidden states: try another version"
        )
    return DraftgateError(f"{cause}\n  {advice}")
