"""The model and the prompts of `tune`, `verify` and `train`."""

import argparse
from dataclasses import replace

from draftgate.config.nodes import nodes_of
from draftgate.config.schema import Config, only_model
from draftgate.drafters.resolved import ResolvedConfig, ResolvedModel
from draftgate.errors import ConfigError
from draftgate.measuring.progress import say
from draftgate.prompts.sample import SAMPLE_SIZE, Sample, audience_of, load_sample
from draftgate.tuning.arms import level_config, level_sample, resolve_subject


class Inputs:
    def __init__(self, args: argparse.Namespace, config: Config) -> None:
        name, _ = only_model(config)
        if nodes_of(config):
            raise ConfigError(
                f"models.{name} spans nodes, and this command starts its engines on one. Run it "
                "on a node that holds the model, or serve with the length `auto`"
            )
        config, self._notes = level_config(config)
        self._args = args
        self.resolved: ResolvedConfig
        self.subject: ResolvedModel
        self.resolved, self.subject = resolve_subject(config)

    def read(self, size: int = SAMPLE_SIZE) -> Sample:
        audience = audience_of(self.subject.name, self.subject.model)
        return load_sample(self._args.prompts, audience, size, self._args.encoding)

    def present(self, sample: Sample) -> Sample:
        """Says what was read, and gives the prompts as they will be sent."""
        sample = level_sample(sample, self.subject.model)
        sample = replace(sample, notes=[*sample.notes, *self._notes])
        for line in filter(None, (sample.summary, *sample.notes)):
            say(line)
        return sample
