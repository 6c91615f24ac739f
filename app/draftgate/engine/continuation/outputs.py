"""vLLM's outputs as entries of a journal, and back."""

import hashlib
import math
from array import array
from typing import Any

from vllm.logprobs import Logprob
from vllm.outputs import CompletionOutput, RequestOutput

from draftgate.engine.continuation.journal import Delta, Logprobs, Output, Prompt

_LEAST_LOGPROB = -9999.0
"""vLLM gives clients none lower, and JSON has no infinity."""
_SAMPLING = (
    *("n", "seed", "temperature", "top_p", "top_k", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)


def prompt_digest(prompt: Any, tokens: list[int], params: Any, adapter: str | None) -> str:
    """A template may give the date, a URL another image, and a config other defaults."""
    media = prompt.get("mm_hashes") if isinstance(prompt, dict) else None
    rest = repr((media, adapter, [getattr(params, name) for name in _SAMPLING]))
    return hashlib.sha256(array("q", tokens).tobytes() + rest.encode()).hexdigest()[:16]


def can_be_noted(params: Any) -> bool:
    """Prompt logprobs and a transfer of KV cache belong to the first computation of the prompt."""
    transfers = (params.extra_args or {}).get("kv_transfer_params")
    return params.prompt_logprobs is None and not transfers


def deltas_of(output: Any) -> list[Delta] | None:
    """None for a failure, which is no part of the answer: another engine goes on from before it."""
    deltas = []
    for each in output.outputs:
        if (finish := each.finish_reason) == "error":
            return None
        logprobs = None if each.logprobs is None else _noted(each.logprobs)
        tokens = list(each.token_ids)
        deltas.append(Delta(each.index, tokens, each.text, finish, each.stop_reason, logprobs))
    return deltas


def _noted(logprobs: Any) -> Logprobs:
    return [
        [
            (token, max(p.logprob, _LEAST_LOGPROB), p.rank, p.decoded_token)
            for token, p in at.items()
        ]
        for at in logprobs
    ]


def restored(logprobs: Logprobs) -> list[dict[int, Any]]:
    return [
        {token: Logprob(math.nan if p is None else p, rank, text) for token, p, rank, text in at}
        for at in logprobs
    ]


def replayed(entry: Output, prompt: Prompt, /, *, finished: bool, **request: Any) -> Any:
    choices = [
        CompletionOutput(
            index=delta.index,
            text=delta.text,
            token_ids=list(delta.tokens),
            cumulative_logprob=None,
            logprobs=None if delta.logprobs is None else restored(delta.logprobs),
            finish_reason=delta.finish_reason,
            stop_reason=delta.stop_reason,
        )
        for delta in entry.deltas
    ]
    return RequestOutput(
        prompt_logprobs=None,
        outputs=choices,
        finished=finished,
        num_cached_tokens=prompt.cached_tokens,
        num_cache_creation_tokens=prompt.cache_creation_tokens,
        **request,
    )
