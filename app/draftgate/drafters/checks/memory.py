"""The cache that a token, a recurrent state and the longest proposal take on a GPU."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from draftgate.config.schema import Drafter
from draftgate.drafters.checkpoints.checkpoint import Settings
from draftgate.drafters.context import token_count
from draftgate.drafters.devices import option_count
from draftgate.drafters.findings import Report
from draftgate.drafters.lengths import Lengths, longest_length
from draftgate.drafters.methods import describe
from draftgate.drafters.source import Resolution
from draftgate.speculation.setting import AUTO

_RECURRENT = ("linear_attention", "mamba", "M")
_ATTENTION = ("full_attention", "sliding_attention", "chunked_attention", "attention", "*")
# Heads, head size, groups, state size and kernel, as each Mamba-2 family spells them.
_NEMOTRON = ("mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel")
_GRANITE = ("mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_d_state", "mamba_d_conv")
_DELTA_NET = (
    *("linear_num_key_heads", "linear_key_head_dim"),
    *("linear_num_value_heads", "linear_value_head_dim", "linear_conv_kernel_dim"),
)
_KIMI = ("num_heads", "head_dim", "short_conv_kernel_size")

MIB, GIB = 2**20, 2**30
LARGE_FOR_A_REQUEST = 32 * MIB
"""Some 200 tokens of an 8B model's context."""
LARGE_FOR_A_BATCH = 8 * GIB
"""A tenth of an 80 GB GPU."""
USUAL_BATCH = 256
"""vLLM's `max_num_seqs` on small GPUs. On large ones it is 1024."""
LARGEST_BATCH = 1024
SMALL_BATCH = 32
NOTABLE_HISTORY, LARGE_HISTORY = 64 * MIB, 2 * GIB
_TOKEN_ID_BYTES = 4
SHORT = 3
"""The least of the lengths that were mostly fastest in AMD's sweeps."""


@dataclass(frozen=True)
class _Mixer:
    """A recurrent layer's state, over all tensor-parallel ranks."""

    conv_width: int
    kernel: int
    cells: int
    dtype: str
    """Of the cells, where the engine's options name none. Empty for that of the convolution."""


@dataclass(frozen=True)
class Footprint:
    """A layout that is not recognised counts as 0. vLLM's padding of pages is left out."""

    text: Settings
    """The target's language model."""
    engine: Mapping[str, Any]

    def state_bytes(self, length: int) -> int:
        """One state of all recurrent layers. Its convolution also keeps `length` draft tokens."""
        if (mixer := self._mixer()) is None:
            return 0
        conv_dtype = self._dtype("mamba_cache_dtype") or self._dtype("dtype")
        cell_dtype = self._dtype("mamba_ssm_cache_dtype") or mixer.dtype or conv_dtype
        conv = mixer.conv_width * (mixer.kernel - 1 + length) * _size(conv_dtype)
        layer = (conv + mixer.cells * _size(cell_dtype)) // self._ranks
        return layer * self._recurrent_layers() // self._stages

    def token_bytes(self) -> int:
        """One token's keys and values in all attention layers."""
        dtype = self._dtype("kv_cache_dtype") or self._dtype("dtype")
        if kinds := self._layer_kinds():
            # The last layers of a small Gemma read the cache of earlier ones.
            kinds = kinds[: len(kinds) - self._count("num_kv_shared_layers")]
            values = sum(self._token_values(kind) for kind in kinds if kind in _ATTENTION)
        else:
            depth = self._count("num_hidden_layers")
            # Where every layer is recurrent, as in Falcon-H1, each has attention too.
            values = self._token_values("") * (max(depth - self._recurrent_layers(), 0) or depth)
        return values * _size(dtype) // self._stages

    def _token_values(self, kind: str) -> int:
        if latent := self._count("kv_lora_rank"):
            return latent + self._count("qk_rope_head_dim")  # Whole on every rank.
        queries = self._count("num_attention_heads")
        heads = self._count("num_key_value_heads") or queries
        size = self._count("head_dim") or self._count("hidden_size") // (queries or 1)
        if kind == "full_attention":
            heads = self._count("num_global_key_value_heads") or heads
            size = self._count("global_head_dim") or size
        return 2 * math.ceil(heads / self._ranks) * size

    def _mixer(self) -> _Mixer | None:
        if sizes := _sizes(self.text, _DELTA_NET):
            keys, key_size, values, value_size, kernel = sizes
            width, cells = 2 * keys * key_size + values * value_size, values * value_size * key_size
            return _Mixer(width, kernel, cells, self.text.word("mamba_ssm_dtype"))
        if sizes := _sizes(self.text.section("linear_attn_config"), _KIMI):
            heads, size, kernel = sizes
            return _Mixer(3 * heads * size, kernel, heads * size * size, "float32")
        if sizes := _sizes(self.text, _NEMOTRON):
            return self._mamba2(sizes, self.text.word("mamba_ssm_cache_dtype") or "float32")
        if sizes := _sizes(self.text, _GRANITE):
            return self._mamba2(sizes, "")
        return None

    def _mamba2(self, sizes: list[int], dtype: str) -> _Mixer:
        heads, size, groups, state, kernel = sizes
        # Groups that do not divide among the ranks are copied to each.
        groups = self._ranks if groups % self._ranks else groups
        return _Mixer(heads * size + 2 * groups * state, kernel, heads * size * state, dtype)

    def _recurrent_layers(self) -> int:
        if listed := self.text.section("linear_attn_config").integers("kda_layers"):
            return len(listed)
        if self._mixer() is None:
            return 0
        if kinds := self._layer_kinds():
            return sum(kind in _RECURRENT for kind in kinds)
        depth = self._count("num_hidden_layers")
        if _sizes(self.text, _DELTA_NET):
            return depth - depth // (self._count("full_attention_interval") or 4)
        return depth

    def _layer_kinds(self) -> list[str]:
        for key in ("layer_types", "layers_block_type"):
            if isinstance(kinds := self.text.get(key), list):
                return [str(kind) for kind in kinds]
        return list(self.text.word("hybrid_override_pattern"))

    def _count(self, key: str) -> int:
        return self.text.count(key) or 0

    def _dtype(self, option: str) -> str:
        return Settings(self.engine).word(option).removeprefix("auto")

    @property
    def _ranks(self) -> int:
        return option_count(self.engine, "tensor_parallel_size", 1)

    @property
    def _stages(self) -> int:
        return option_count(self.engine, "pipeline_parallel_size", 1)


def _sizes(settings: Settings, keys: tuple[str, ...]) -> list[int]:
    """The values of all of `keys`, or of none."""
    sizes = [settings.count(key) or 0 for key in keys]
    return sizes if all(sizes) else []


def _size(dtype: str) -> int:
    """With no dtype named, vLLM serves even float32 weights in 16 bits."""
    return 4 if dtype in ("float32", "float") else 1 if dtype.startswith(("fp8", "int8")) else 2


@dataclass(frozen=True)
class Reserve:
    """What a request holds beyond what it would with no drafter, on each GPU."""

    states: int
    slots: int
    size: int

    @property
    def purpose(self) -> str:
        if self.states:
            return f"{self.states} more recurrent state{'s' * (self.states > 1)}"
        return f"{self.slots} tokens ahead"


def reserve(footprint: Footprint, method: str, length: int) -> Reserve:
    # A lookup drafter writes nothing ahead, and DFlash has one more query than draft tokens.
    slots = length + (method == "dflash") if describe(method).learned else 0
    size, states = slots * footprint.token_bytes(), 0
    # A rejected token cannot be taken out of a state, so one is kept after each. ReplaySSM replays.
    replays = str(footprint.engine.get("use_replayssm")).lower() == "true"
    if (plain := footprint.state_bytes(0)) and not replays:
        states = length
        size += (1 + length) * footprint.state_bytes(length) - plain
    return Reserve(states, slots, size)


def check_reserve(
    resolved: Resolution, declared: Drafter, lengths: Lengths, report: Report, lookup_length: int
) -> None:
    longest = lookup_length or longest_length(declared, lengths)
    if resolved.target is None or not longest:
        return
    footprint = Footprint(resolved.target.text, resolved.engine)
    held = reserve(footprint, resolved.method, longest)
    batch = option_count(resolved.engine, "max_num_seqs", USUAL_BATCH)
    if held.size < LARGE_FOR_A_REQUEST or held.size * batch <= LARGE_FOR_A_BATCH:
        return

    why = f"the longest candidate, {longest}, is paid for at every length:"
    if lookup_length:
        why = f"the lookup's length, {longest}, is paid for at every length:"
    sentences = [
        why if lengths.candidates else f"at length {longest},",
        f"each request holds {_amount(held.size)} of each GPU's KV cache for {held.purpose}, so a "
        f"batch of {batch} would need {_amount(held.size * batch)}. Requests that do not fit wait.",
    ]
    if lookup_length:
        left = reserve(footprint, resolved.method, lengths.candidates[-1]).size
        sentences.append(f"For {_amount(left)} a request, set `lookup_length: 0`.")
    elif shorter := _shorter(lengths, longest):
        left = reserve(footprint, resolved.method, shorter).size
        sentences.append(
            f"For {_amount(left)} a request, {_shortening(declared, lengths, shorter)}."
        )
    if fewer := min(batch // 2, SMALL_BATCH):
        sentences.append(
            f"To cap a batch at {_amount(held.size * fewer)}, lower max_num_seqs "
            f"(--max-num-seqs {fewer})."
        )
    # Lengths that the operator chose are no doubt, and must not nag from the status page.
    chosen = declared.num_speculative_tokens != AUTO or declared.candidate_lengths
    say = report.note if chosen or declared.lookup_length else report.warning
    say(" ".join(sentences))


def check_history(resolved: Resolution, report: Report) -> None:
    """The tokens of a full batch at the full context, which Model Runner V2 holds for a lookup."""
    if resolved.target is None:
        return
    context = token_count(resolved.engine.get("max_model_len")) or 0
    context = context or resolved.target.text.count("max_position_embeddings") or 0
    batch = option_count(resolved.engine, "max_num_seqs", LARGEST_BATCH)
    if (size := batch * context * _TOKEN_ID_BYTES) >= NOTABLE_HISTORY:
        say = report.warning if size > LARGE_HISTORY else report.note
        say(
            f"lookup keeps the requests' tokens on each GPU: {_amount(size)} for {batch} requests "
            f"of {context:,} tokens, which the KV cache then lacks. To have that back, lower "
            "max_model_len or max_num_seqs, or set `lookup: false`."
        )


def _shorter(lengths: Lengths, longest: int) -> int:
    """A length to propose in place of `longest`, if possible a candidate. 0 if there is none."""
    limit = min(SHORT, longest - 1)
    return max((c for c in lengths.candidates if 0 < c <= limit), default=limit)


def _shortening(declared: Drafter, lengths: Lengths, shorter: int) -> str:
    fixed = f"num_speculative_tokens (--spec-tokens {shorter})"
    if not lengths.candidates:
        return f"lower {fixed}"
    kept = [*(c for c in lengths.candidates if c < shorter), shorter]
    keys, length = f"`candidate_lengths: {kept}`", declared.num_speculative_tokens
    if isinstance(length, int) and length > shorter:
        keys, length = f"{keys} and `num_speculative_tokens: {shorter}`", shorter
    # Beside --speculative-config the length defaults to vLLM's own, so even `auto` is spelled out.
    flags = (
        f"--spec-tokens {shorter if length is None else length} "
        f"--speculative-config '{json.dumps({'candidate_lengths': kept})}'"
    )
    # Declared candidates are paid for beside a fixed length too.
    return f"set {keys} ({flags})" + ("" if declared.candidate_lengths else f", or fix {fixed}")


def _amount(size: int) -> str:
    if size < GIB:
        return f"{size / MIB:.0f} MiB"
    return f"{size / GIB:,.0f} GiB" if size >= LARGE_FOR_A_BATCH else f"{size / GIB:.1f} GiB"
