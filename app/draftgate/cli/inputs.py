"""The model and the prompts of `tune`, `verify` and `train`."""

import argparse

from draftgate.config.load import Loaded
from draftgate.config.nodes import nodes_of
from draftgate.config.schema import only_model
from draftgate.drafters.resolved import resolve_config
from draftgate.errors import ConfigError
from draftgate.measuring.progress import say
from draftgate.prompts.captured import Audience
from draftgate.prompts.sample import SAMPLE_SIZE, Sample, audience_of, load_sample


class Inputs:
    def __init__(self, args: argparse.Namespace, loaded: Loaded) -> None:
        config, self._was_picked = loaded.config, loaded.was_picked
        name, _ = only_model(config)
        if nodes_of(config):
            raise ConfigError(
                f"models.{name} spans nodes, and this command starts its engines on one. Run it "
                "on a node that holds the model, or serve with the length `auto`"
            )
        self._args = args
        self.resolved = resolve_config(config)
        self.subject = self.resolved.models[name]

    @property
    def audience(self) -> Audience:
        return audience_of(self.subject.name, self.subject.model, takes_others=not self._was_picked)

    def read(self, size: int = SAMPLE_SIZE) -> Sample:
        return load_sample(self._args.prompts, self.audience, size, self._args.encoding)

    def present(self, sample: Sample) -> None:
        for line in filter(None, (sample.summary, *sample.notes, sample.shortfall)):
            say(line)
