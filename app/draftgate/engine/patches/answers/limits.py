"""Lifts what vLLM refuses a request only because there is a drafter."""

import functools
from types import ModuleType, SimpleNamespace
from typing import Any


def allow_beam_lists(module: ModuleType) -> None:
    """A beam's requests are for one token each, so none is ever drafted for."""
    configure = module.BeamSearchParams.configure_logprobs

    @functools.wraps(configure)
    def configure_logprobs(self: Any, params: Any, config: Any) -> None:
        plain = SimpleNamespace(speculative_config=None, model_config=config.model_config)
        configure(self, params, plain)

    module.BeamSearchParams.configure_logprobs = configure_logprobs


def keep_context(module: ModuleType) -> None:
    """Past its own context a draft model only drafts worse, once its RoPE table reaches there."""
    limit = module.VllmConfig._limit_max_model_len_to_draft

    @functools.wraps(limit)
    def extend_or_limit(config: Any) -> None:
        from vllm.config.speculative import _rope_only_sizes_cache

        speculative = config.speculative_config
        if speculative and config.model_config and (draft := speculative.draft_model_config):
            wanted, own = config.model_config.max_model_len, draft.hf_text_config
            has_table = getattr(own, "rope_parameters", None) and _rope_only_sizes_cache(own)
            if has_table and draft.max_model_len < wanted and not speculative.max_model_len:
                own.max_position_embeddings = max(wanted, own.max_position_embeddings)
                draft.max_model_len = wanted
        limit(config)

    module.VllmConfig._limit_max_model_len_to_draft = extend_or_limit
