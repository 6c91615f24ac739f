"""Makes an engine's streams ones that can be continued, where its set-up allows."""

from collections.abc import Callable
from typing import Any

from draftgate.engine.continuation.generation import Generation
from draftgate.engine.continuation.repeatable import make_repeatable
from draftgate.engine.continuation.streams import with_journals
from draftgate.engine.patches import hooks
from draftgate.engine.patches.apply import apply
from draftgate.engine.patches.table import PATCHES


def continue_streams(
    engine: Any, app: Any, weights: str, adapter_digest: Callable[[Any], str]
) -> None:
    def attach() -> bool:
        if not _can_be_continued(engine.vllm_config):
            return False
        has_tools = getattr(app.state.openai_serving_responses, "tool_server", None) is not None
        Generation(engine, adapter_digest, has_tools).attach()
        make_repeatable(engine)
        return True

    generates = getattr(app.state, "openai_serving_completion", None)
    is_attached = generates and apply("stream_notes", attach)
    states, _ = hooks.report()
    failed = any(patch.continues and states[patch.name] == "failed" for patch in PATCHES)
    stack = app.middleware_stack or app.build_middleware_stack()
    app.middleware_stack = with_journals(stack, weights if is_attached and not failed else None)


def _can_be_continued(config: Any) -> bool:
    """An engine that missed our patches would take a continued request for a new one."""
    model, parallel = config.model_config, config.parallel_config
    backends = parallel.distributed_executor_backend, parallel.data_parallel_backend
    elsewhere = (
        parallel.data_parallel_size_local < parallel.data_parallel_size and parallel.nnodes == 1
    )
    # These answer with more than tokens and logprobs, or make their tokens in another way.
    kinds = (
        "is_encoder_decoder",
        "is_diffusion",
        "enable_return_routed_experts",
        "return_sampling_mask",
    )
    return not ("ray" in backends or elsewhere or any(getattr(model, k, False) for k in kinds))
