"""The stages of `train`, each of which is skipped once its record says that it is done."""

import argparse
import itertools

from draftgate.config.schema import NONE, Config, Drafter, Model, only_model
from draftgate.drafters.resolved import resolve_config
from draftgate.host import hardware
from draftgate.measuring.progress import say
from draftgate.prompts.sample import Sample
from draftgate.speculation.setting import AUTO
from draftgate.training.collecting import ON_CPU, ON_GPU, Answers
from draftgate.training.fitting import Fitting
from draftgate.training.head_spec import HeadSpec
from draftgate.training.split import Split
from draftgate.training.workspace import Record, Workspace
from draftgate.tuning.results import Results
from draftgate.tuning.run import measure, plan_results


class Pipeline:
    def __init__(
        self,
        args: argparse.Namespace,
        config: Config,
        spec: HeadSpec,
        record: Record,
        workspace: Workspace,
    ) -> None:
        self._args, self._config, self._stages = args, config, 2 if args.publish else 3
        self._record, self._workspace = record, workspace
        self._name, self._model = only_model(config)
        self._scale = ON_GPU if hardware.describe().gpus else ON_CPU
        self._answers = Answers(args, config, spec, workspace, self._scale)
        seconds = 60 * (args.minutes or self._scale.minutes)
        self._fitting = Fitting(
            self._model, spec, record.start, seconds, args.passes, workspace, bool(args.publish)
        )
        self.head = free_name("trained", self._model)
        """The new drafter's name in the config."""
        # One with `updates` would be measured as its kept revision.
        plain = {name: each for name, each in self._model.drafters.items() if not each.updates}
        own = (name for name, each in plain.items() if each.model == record.start)
        self.given = record.start and next(own, free_name("given", self._model))
        """That of the head that is continued."""

    def answer(self, prompts: Split) -> None:
        record, workspace = self._record, self._workspace
        if not record.learning and not (record.answered and self._answers.are_checked):
            say(f"[1/{self._stages}] The target answers the prompts")
            self._fitting.rehearse()
            notes = self._answers.collect(prompts.training, self._fitting.check_logits)
            record.notes = list(dict.fromkeys([*record.notes, *notes]))
            record.answered = True
            workspace.save(record)

    def learn(self) -> None:
        record, workspace = self._record, self._workspace
        if not record.learning:
            say(f"[2/{self._stages}] A head for {record.method} learns from the answers")
            record.learning = self._fitting.train(on_gpu=self._scale is ON_GPU)
            workspace.save(record)
        workspace.discard_training_files()

    def run(self, prompts: Split) -> Results:
        record, workspace = self._record, self._workspace
        self.answer(prompts)
        self.learn()
        say(f"[3/3] The head is measured on the {len(prompts.aside)} prompts set aside")
        results = self._judge(prompts)
        if self.given and workspace.given.exists() and drafts_worse(results, self.head, self.given):
            workspace.deliver(workspace.given)
            record.kept_given = True
        return results

    def with_heads(self, config: Config, wanted: str | None) -> Config:
        """With the new head declared, and the given one too if it is the one wanted."""
        method, model = self._record.method, config.models[self._name]
        drafters = {
            **model.drafters,
            self.head: Drafter(method=method, model=str(self._workspace.drafter)),
        }
        if self.given and self.given == wanted:
            drafters.setdefault(self.given, Drafter(method=method, model=self._record.start))
        model = model.model_copy(update={"drafters": drafters})
        return config.model_copy(update={"models": config.models | {self._name: model}})

    def _judge(self, prompts: Split) -> Results:
        assert self._record.learning
        # A head that was best before its first step is the given one.
        given = self.given if self._record.learning.best.step else None
        model = self.with_heads(self._config, given).models[self._name]
        # A lookup would draft the same beside any head, and hide how good this one is.
        rivals = {
            name: drafter.model_copy(update={"lookup": False, "lookup_length": None})
            for name, drafter in model.drafters.items()
            if name in (model.drafter, given, self.head)
        }
        model = model.model_copy(update={"drafters": rivals})
        resolved = resolve_config(self._config.model_copy(update={"models": {self._name: model}}))
        subject = resolved.models[self._name]
        sample = Sample(self._args.prompts.absolute().name, len(prompts.aside), prompts.aside)
        planned = plan_results(self._args, subject, sample)
        planned.incumbent = None if model.drafter == NONE else model.drafter
        return measure(resolved.config, sample, planned, self._workspace.folder, prompts.training)


def free_name(stem: str, model: Model) -> str:
    names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
    return next(name for name in names if name not in model.drafters)


def drafts_worse(results: Results, head: str, given: str) -> bool:
    """By what vLLM accepted of each, for the same requests at the same lengths."""
    own, theirs = (
        {
            row.length: row.mean_accepted_length
            for row in results.summary
            if row.drafter == name and row.length != AUTO and row.mean_accepted_length
        }
        for name in (head, given)
    )
    if theirs and not own:
        return True
    return sum(own[length] - theirs[length] for length in own.keys() & theirs.keys()) < 0
