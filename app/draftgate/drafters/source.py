"""Works out which checkpoint a drafter uses, and by which method."""

import copy
from contextlib import suppress
from pathlib import Path
from typing import Any

from draftgate.config import fields
from draftgate.config.schema import UNKNOWN, Drafter, Model
from draftgate.config.vllm.facts import known
from draftgate.drafters.checkpoints import formats
from draftgate.drafters.checkpoints.checkpoint import Checkpoint, CheckpointCache, Settings
from draftgate.drafters.checkpoints.files import Unreadable
from draftgate.drafters.findings import Report
from draftgate.drafters.methods import METHODS, OTHERS, canonical, describe, vllm_name
from draftgate.drafters.recipes import catalog, origin

_NEED_CHECKPOINT = (
    *("gemma4_mtp", "eagle3", "dflash", "dspark", "draft_model"),
    *("eagle", "medusa", "mlp_speculator"),
)


def open_target(model: Model, drafter: str, cache: CheckpointCache) -> Checkpoint:
    """The target, with its config as the engine's options change it."""
    options, env = model.engine_options(drafter), model.environment(drafter)
    target = cache.open(model.model, options, env, options.get("revision"))
    config = dict(target.config.values)
    if elsewhere := options.get("hf_config_path"):
        config = dict(
            cache.open(str(elsewhere), options, env, options.get("revision")).config.values
        )
    if isinstance(overrides := options.get("hf_overrides"), dict):
        config = fields.overlay(config, overrides)
    target = copy.copy(target)
    target.config = Settings(config)
    return target


class Resolution:
    """A declared drafter, with what it leaves out filled in."""

    def __init__(
        self, model: Model, drafter: str, declared: Drafter, cache: CheckpointCache, report: Report
    ) -> None:
        self.engine = model.engine_options(drafter)
        self.env = model.environment(drafter)
        self.method = canonical(declared.method) if declared.method else UNKNOWN
        self.keys: dict[str, Any] = declared.vllm_keys
        """vLLM's `--speculative-config`, without the method and the length."""
        if declared.model:
            self.keys["model"] = declared.model
        self.target: Checkpoint | None = None
        self.target_failure: Unreadable | None = None
        self.draft: Checkpoint | None = None
        self.runnable = True
        self._model, self._cache, self._report = model, cache, report
        try:
            self.target = open_target(model, drafter, cache)
        except Unreadable as failure:
            self.target_failure = failure
        self._find_draft()
        self._settle_method()

    def _find_draft(self) -> None:
        source = self.keys.get("model")
        if self.method == UNKNOWN and source in ("ngram", "[ngram]"):
            self.method = "ngram"
        if not describe(self.method).learned:
            if source not in (None, self.method, "[ngram]") and self.method != "custom_class":
                self._report.warning(f"{self.method} uses no checkpoint: remove `model`.")
        elif source:
            if "subfolder" in self.keys:
                self._report.error("`model` and `subfolder` both name the checkpoint. Remove one.")
            self.draft = self._open(source, self.keys.get("revision"))
        elif "subfolder" in self.keys:
            self._use_subfolder(str(self.keys.pop("subfolder")))
        else:
            self._find_unnamed()

    def _find_unnamed(self) -> None:
        method, target = self.method, self.target
        recipe = catalog.for_target(self._model.model)
        published = recipe.drafter(method) if recipe else None
        is_inside = target and (
            formats.mtp_layers(target)
            if method == "mtp"
            else method == "dspark" and _holds_dspark(target)
        )
        if recipe and published and published.model and (recipe.is_measured or not is_inside):
            self._use_recipe(recipe, published)
        elif method in ("mtp", "dfly") or (method == "dspark" and target and _holds_dspark(target)):
            self.draft = target
        elif method in _NEED_CHECKPOINT and self._has_subfolder(method):
            self._report.note(f"taking the draft checkpoint from the target's {method}/ folder.")
            self._use_subfolder(method)
        # DSpark may be inside a target that could not be read.
        elif method in _NEED_CHECKPOINT and (target or method != "dspark"):
            self.runnable = False
            self._report.error(
                f"{method} needs a draft checkpoint. Give it with --spec-model, or as the "
                f"drafter's `model`. {origin.advice(self._model.model, method, target)}"
            )

    def _use_recipe(self, recipe: catalog.Recipe, published: catalog.Published) -> None:
        self.method = published.method
        added = {key: value for key, value in published.keys.items() if key not in self.keys}
        self.keys |= {**added, "model": published.model}
        applied = [f"the drafter's {key}={value}" for key, value in added.items()]
        # Of the engine options, only the backend decides whether the drafter can run. The others
        # size memory and batches for the published host.
        backend = published.engine.get("attention_backend")
        chosen = Settings(self.engine).section("attention_config").get("backend")
        if backend and not chosen and "attention_backend" not in self.engine:
            self.engine = {**self.engine, "attention_backend": backend}
            applied.append(f"the engine's attention_backend={backend}")
        extras = f", with {' and '.join(applied)}" if applied else ""
        self._report.note(
            f"taking the draft checkpoint {published.model} from the recipe{extras}. Its other "
            f"options are not applied: see `draftgate recipes {recipe.target}`."
        )
        self.draft = self._open(str(published.model), self.keys.get("revision"))

    def _use_subfolder(self, subfolder: str) -> None:
        source = self._model.model
        # vLLM 0.32 has no `subfolder`, but a path does the same for a local target.
        if self.target and self.target.is_local:
            self.keys["model"] = str(Path(source) / subfolder)
        else:
            self.keys["subfolder"] = subfolder
        self.draft = self._open(source, self.engine.get("revision"), subfolder)

    def _has_subfolder(self, name: str) -> bool:
        with suppress(Unreadable):
            revision = self.engine.get("revision")
            return bool(
                self.target
                and self._cache.open(self._model.model, self.engine, self.env, revision, name)
            )
        return False

    def _open(self, source: str, revision: object, subfolder: str = "") -> Checkpoint | None:
        try:
            return self._cache.open(source, self.engine, self.env, revision, subfolder)
        except Unreadable as failure:
            self._report.unread(failure)
            return None

    def _settle_method(self) -> None:
        others = {method for facts in known() for method in facts.methods}
        if self.method not in (*METHODS, *others, UNKNOWN):
            if "." in self.method:  # Any other is judged by the vLLM that it is for.
                self._report.unchecked(
                    f"'{self.method}' is no method that draftgate knows, so it goes to vLLM "
                    "unchecked."
                )
            self.draft = None
        elif self.draft and self.draft is not self.target:
            self._compare(self.draft, formats.identify(self.draft))
        elif self.method == UNKNOWN:
            published = catalog.for_checkpoint(str(self.keys.get("model")))
            self.method = published[1].method if published else UNKNOWN

    def _compare(self, draft: Checkpoint, kind: formats.Kind) -> None:
        undecided = kind.method == "draft_model" and not kind.certain
        if self.method == UNKNOWN and undecided and draft.count("num_hidden_layers") in (None, 1):
            self._report.unchecked(
                f"the config of {draft.source} does not show its method and there are no "
                "safetensors weights to tell by, so vLLM will guess. Set `method`."
            )
            self.draft = None
        elif self.method in (UNKNOWN, kind.method, vllm_name(kind.method)):
            self.method = kind.method
        # vLLM's older methods have formats that look like a plain model.
        elif self.method in OTHERS and kind.method in ("draft_model", "mtp"):
            self.draft = None
        elif kind.certain:
            self._contradict(draft, kind)
        else:
            self._report.warning(
                f"the method is {self.method}, but {draft.source} looks like {kind.method}: "
                f"{kind.evidence}. Check `method`."
            )

    def _contradict(self, draft: Checkpoint, kind: formats.Kind) -> None:
        self._report.error(
            f"the method is {self.method}, but {draft.source} is a checkpoint for {kind.method}: "
            f"{kind.evidence}. Set `method: {kind.method}`, or choose another checkpoint."
        )
        self.draft = None


def _holds_dspark(target: Checkpoint) -> bool:
    keys = (*target.config.values, *target.text.values)
    families = ("inkling2", "mistral_large_4", "deepseek_v41")
    types = (target.config.word("model_type"), target.text.word("model_type"))
    return any("dspark" in key for key in keys) or any(t.startswith(families) for t in types)
