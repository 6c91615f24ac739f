"""How a server of some model turns Anthropic's requests into chats, asked of vLLM's renderer."""

import asyncio
from typing import Any

from starlette.datastructures import State

FOR_ANY_MODEL = {"merge_inline_system": True, "disabled_thinking_effort": "none"}
"""Every template takes system messages that are merged into the first."""
OTHERS = {"merge_inline_system": False, "disabled_thinking_effort": "low"}


def of_server(model: str, options: dict[str, Any]) -> dict[str, Any]:
    return asyncio.run(_ask(model, options))


async def _ask(model: str, options: dict[str, Any]) -> dict[str, Any]:
    """Sets up what `vllm launch render` does, which needs no GPU and no weights."""
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
    from vllm.entrypoints.launchers.render.app_state import init_render_app_state

    from draftgate.engine.options import parse_options

    args, state = parse_options(model, options), State()
    args.tool_server = None
    config = AsyncEngineArgs.from_cli_args(args).create_model_config()
    config.quantization = None
    await init_render_app_state(VllmConfig(model_config=config), state, args)
    effort = args.anthropic_disabled_thinking_effort
    return {
        "merge_inline_system": AnthropicServingMessages._should_merge_inline_system(
            state.online_renderer
        ),
        "disabled_thinking_effort": await _probed_effort(state) if effort == "auto" else effort,
    }


async def _probed_effort(state: State) -> Any:
    from vllm.entrypoints.anthropic import serving

    if resolver := getattr(serving, "DisabledThinkingEffortResolver", None):
        return await resolver(state.online_renderer)._probe()
    # In 0.32 it is a method of the route, whose constructor wants an engine.
    route = object.__new__(serving.AnthropicServingMessages)
    route.online_renderer, route.model_config = (
        state.online_renderer,
        state.vllm_config.model_config,
    )
    return await route._probe_disabled_thinking_effort()
