"""What head to train for a target, read from the checkpoints. It refuses what cannot work."""

from dataclasses import dataclass, field
from typing import Any

from draftgate.config.schema import NONE, Drafter, Model
from draftgate.config.vllm.facts import target_vllm
from draftgate.drafters.checkpoints import formats
from draftgate.drafters.checkpoints.checkpoint import Checkpoint, CheckpointCache
from draftgate.drafters.checkpoints.files import Unreadable
from draftgate.drafters.findings import Report
from draftgate.drafters.plan import check_target, plan_drafter
from draftgate.drafters.source import open_target
from draftgate.errors import ConfigError
from draftgate.messages.training import Method
from draftgate.training.layout import layout_of

METHODS: tuple[Method, ...] = ("eagle3", "dflash")
NO_STATES = (
    "A head is trained on them, so this target cannot have one. Try `--drafter ngram` or `suffix`, "
    "or a small model of its family as a draft model"
)


@dataclass(frozen=True)
class HeadSpec:
    method: Method
    taps: list[int]
    """The layers whose output the head reads. 0 is the embeddings."""
    depth: int
    width: int
    vocabulary: int
    layout: dict[str, Any] = field(default_factory=dict)

    @property
    def bytes_per_token(self) -> int:
        """The taps and the last layer in bfloat16, the token and its mask."""
        return 2 * self.width * (len(self.taps) + 1) + 9

    @property
    def head_bytes(self) -> int:
        """A generous size of the trainer's files: five checkpoints with the optimiser's state."""
        layers = 5 if self.method == "dflash" else 1
        return 5 * 2 * self.width * (2 * self.vocabulary + 3 * 20 * layers * self.width)


def plan_head(name: str, model: Model, method: Method | None, start: str | None) -> HeadSpec:
    cache = CheckpointCache()
    target = read_target(model, cache)
    _require_states(model, target)
    sizes = {key: target.count(key) for key in ("num_hidden_layers", "hidden_size", "vocab_size")}
    if missing := [key for key, size in sizes.items() if not size]:
        raise ConfigError(
            f"the config of {model.model} lacks {missing[0]}, which a head needs. Give it with "
            "--hf-overrides"
        )
    depth, width, vocabulary = (size or 0 for size in sizes.values())
    taps = usual_taps(depth)
    if start:
        method, head = _continued(name, model, method, start, cache)
        if head.count("vocab_size") not in (None, vocabulary):
            raise ConfigError(
                f"--from {start} is for a vocabulary of {head.count('vocab_size')} tokens, and "
                f"{model.model} has {vocabulary}. Leave out --from to train a new head"
            )
        if own := formats.taps(head):
            taps = [tap + own.offset for tap in own.written]
    return HeadSpec(
        method or "eagle3", taps, depth, width, vocabulary, layout_of(target, model.engine)
    )


def read_target(model: Model, cache: CheckpointCache) -> Checkpoint:
    try:
        return open_target(model, NONE, cache)
    except Unreadable as failure:
        raise ConfigError(f"the target cannot be trained for: {failure}") from failure


def _require_states(model: Model, target: Checkpoint) -> None:
    vllm, report = target_vllm(model.env), Report("")
    if not check_target(target, report):
        raise ConfigError(report.findings[-1].message)
    if not target.architecture:
        raise ConfigError(
            f"the config of {model.model} names no `architectures`, so vLLM cannot load it. If it "
            "was converted for another program, such as MLX, name the original checkpoint"
        )
    own_code = model.engine.get("model_impl") != "transformers"
    if own_code and not vllm.doubt("model") and target.architecture in vllm.facts.without_states:
        raise ConfigError(
            f"{vllm.name} gives no hidden states of {target.architecture}. {NO_STATES}"
        )


def usual_taps(depth: int) -> list[int]:
    """EAGLE-3's three, or as many different ones as a shallow model has."""
    taps = sorted({2, depth // 2, depth - 3})
    return taps if len(taps) == 3 and taps[0] > 0 else list(range(depth))[-3:]


def _continued(
    name: str, model: Model, method: Method | None, start: str, cache: CheckpointCache
) -> tuple[Method, Checkpoint]:
    otherwise = "Or leave out --from to train a new head"
    try:
        head = cache.open(start, model.engine, model.env)
    except Unreadable as failure:
        raise ConfigError(f"--from cannot be read: {failure} {otherwise}") from failure
    kind = formats.identify(head)
    algorithm = head.config.word("speculators_model_type") or kind.method
    own = next((each for each in METHODS if each == algorithm), None)
    if own is None:
        raise ConfigError(
            f"--from {start} is a checkpoint for {algorithm}: {kind.evidence}. Give an eagle3 or "
            f"dflash head. {otherwise}"
        )
    if method not in (None, own):
        raise ConfigError(f"--from {start} is a head for {own}, not {method}. Leave out --method")
    paired = model.model_copy(update={"drafters": {own: Drafter(method=own, model=start)}})
    if errors := plan_drafter(name, paired, own, cache).errors:
        raise ConfigError(f"--from {start} does not fit: {errors[0].message} {otherwise}")
    return own, head
