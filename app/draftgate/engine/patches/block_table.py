"""Keeps a head with a sliding window from splitting the target's KV cache.

vLLM gives each kind of layer its own block tables, in groups as small as the rarest kind. Beside
a head of one such layer, every layer of the target gets its own table, and each step then does its
bookkeeping that many times, for each request. The price of sharing one table is that the head keeps
its cache past the window, as any other head does.
"""

from typing import Any

from draftgate.host.installed import release

_HEADS = ("eagle", "eagle3", "dflash", "dspark")
_OWN_SPECS = release("0.35.0")
"""From then on, layers that share a table keep their own attention settings. Before that, only the
CPU's attention is known to tell them apart."""


def share_with_head(config: Any, version: str, is_cpu: bool) -> bool:
    """Call it on a finished `VllmConfig`, unless the user has set this option."""
    drafter, target = config.speculative_config, config.model_config
    if not (drafter and drafter.method in _HEADS and (is_cpu or release(version) >= _OWN_SPECS)):
        return False
    head = drafter.draft_model_config
    is_plain = not (
        _has_window(target) or target.is_hybrid or target.use_mla or target.attention_chunk_size
    )
    is_lone = _has_window(head) and head.hf_text_config.num_hidden_layers == 1
    if not (is_plain and is_lone and config.kv_transfer_config is None):
        return False
    config.scheduler_config.disable_hybrid_kv_cache_manager = True
    return True


def _has_window(model: Any) -> bool:
    kinds = getattr(model.hf_text_config, "layer_types", None)
    return set(kinds) != {"full_attention"} if kinds else bool(model.get_sliding_window())
