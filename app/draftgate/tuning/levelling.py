"""Leaves out, for every arm alike, the sampling settings that a drafter's vLLM would refuse."""

from dataclasses import replace

from draftgate.config.facts import judge_for
from draftgate.config.schema import NONE, Config, Model
from draftgate.drafters.checkpoint import Shelf
from draftgate.drafters.sampling import refused_default, without_refused_default
from draftgate.workloads.prompts import Sample


def level_config(config: Config) -> tuple[Config, list[str]]:
    """With notes on what was changed."""
    models, notes = dict(config.models), []
    for name, model in config.models.items():
        shelf = Shelf()
        origins = (refused_default(model, each, shelf) for each in (NONE, *model.drafters))
        if origin := next(filter(None, origins), None):
            models[name] = without_refused_default(model)
            notes.append(
                f"{origin} sets min_p, which this vLLM refuses beside a drafter. It is off for "
                "every arm, and in the written config if a drafter wins."
            )
    return config.model_copy(update={"models": models}), notes


def level_sample(sample: Sample, model: Model) -> Sample:
    judges = [judge_for(model.environment(each)) for each in (NONE, *model.drafters)]
    refused = {key: judge for judge in judges for key in judge.facts.refused_sampling}
    prompts, notes = sample.prompts, list(sample.notes)
    for key, judge in refused.items():
        if count := sum(bool(prompt.settings.get(key)) for prompt in prompts):
            prompts = [
                replace(prompt, settings={k: v for k, v in prompt.settings.items() if k != key})
                for prompt in prompts
            ]
            notes.append(
                f"{count:,} of the prompts set {key}, which {judge.name} refuses beside a drafter. "
                "It is left out for every arm. In service such requests get a 400, unless you use "
                "vLLM 0.35."
            )
    return replace(sample, prompts=prompts, notes=notes)
