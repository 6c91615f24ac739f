"""AsyncLLMEngine behind vLLM's own OpenAI app, on a Unix socket."""

import asyncio
import socket
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import vllm
from starlette.routing import Mount
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.engine.async_llm_engine import AsyncLLMEngine
from vllm.logger import configure_logging_from_args
from vllm.usage.usage_lib import UsageContext

from draftgate.engine import cpu, target_layers, vllm_api
from draftgate.engine.adapters import AdapterVersions
from draftgate.engine.continuation.identity import Weights, engine_digest
from draftgate.engine.continuation.setup import continue_streams
from draftgate.engine.control import control_routes, mount_first, state_routes
from draftgate.engine.length.control import LengthControl
from draftgate.engine.lookup.predictions import take_predictions
from draftgate.engine.options import arguments_for
from draftgate.engine.patches import block_table, hooks
from draftgate.engine.patches.apply import apply
from draftgate.engine.patches.table import PATCHES
from draftgate.engine.response_streams import end_streams
from draftgate.engine.stats import EngineCounters
from draftgate.engine.tenants.apart import mark_requests
from draftgate.engine.tenants.media import restrict_media
from draftgate.engine.tenants.middleware import with_visits
from draftgate.engine.tenants.responses import ResponseStore
from draftgate.errors import DraftgateError
from draftgate.host import installed
from draftgate.messages.launch import ENGINE_SCHEMA, Abilities, Launch


def routes_of(router: Any) -> Iterator[str]:
    """Each as its method and its path."""
    for route in router.routes:
        if inner := getattr(route, "original_router", None):  # A newer FastAPI nests them.
            yield from routes_of(inner)
        elif isinstance(route, Mount):
            yield f"GET {route.path}" + "/{file}" * (route.path == "/static")
        # From 0.35, routes that are switched off stay, to say so.
        elif not getattr(route.endpoint, "__name__", "").startswith("disabled_"):
            methods = set(getattr(route, "methods", None) or ["WEBSOCKET"]) - {"HEAD"}
            yield from (f"{method} {route.path}" for method in methods)


async def serve(launch: Launch, options: dict[str, Any]) -> None:
    if forks := installed.is_cpu_build() and cpu.forks():
        cpu.inspect_models_in_place()
    vllm_api.cli_env_setup()
    # One Namespace serves engine and app: vLLM writes the reasoning parser into it.
    args = arguments_for(launch, options)
    configure_logging_from_args(args)
    vllm_api.require_method(launch.speculation.method if launch.speculation else "")
    _, sock = vllm_api.setup_server(args, reuse_port=False)

    lengths, counters = LengthControl(launch), EngineCounters()
    lengths.prepare(args)
    weights, adapters = Weights(args.model), AdapterVersions()
    engine = _start_engine(args, counters, sock, forks)
    try:
        await engine.reset_mm_cache()
        await target_layers.store_if_asked(engine)
        await lengths.attach(engine)
        if engine.vllm_config.lora_config and not apply("adapter_loads", adapters.watch, engine):
            raise DraftgateError("draftgate cannot watch this vLLM's LoRA adapters")
        tasks = await engine.get_supported_tasks()
        app = vllm_api.build_app(args, tasks, engine.model_config)
        app.openapi_url = app.openapi_url and ENGINE_SCHEMA  # Where its /docs page will look.
        await vllm_api.init_app_state(engine, app.state, args, tasks)
        store = ResponseStore(launch.max_stored_bytes)
        abilities = Abilities(
            tasks=tuple(tasks),
            routes=frozenset(routes_of(app)),
            stores_responses=apply("stored_responses", store.attach, app),
            weights=await asyncio.to_thread(engine_digest, engine, weights),
            max_model_len=engine.model_config.max_model_len,
        )
        control = await control_routes(engine, counters, lengths, abilities, store, adapters)
        control.include_router(state_routes(app.state.openai_serving_models, store))
        apply("response_streams", end_streams, app)
        apply("predictions", take_predictions, app, engine, lengths.takes_predictions)
        continue_streams(engine, app, abilities.weights, adapters.digest_of)
        _serve_tenants(engine, app, counters)
        if not apply("control_routes", mount_first, app, control):
            raise DraftgateError("draftgate cannot add its routes to this vLLM's app")
        closing = await vllm_api.serve_http(app, sock=sock, **vllm_api.uvicorn_options(args))
    finally:
        engine.shutdown()
    await closing


def _serve_tenants(engine: Any, app: Any, counters: EngineCounters) -> None:
    apply("tenant_requests", mark_requests, engine)
    apply("tenant_tokens", counters.tenants.attach, engine)
    model = engine.model_config
    is_safe = apply("public_media", restrict_media, model.allowed_media_domains or ())
    if model.is_multimodal_model and not is_safe:
        raise DraftgateError("draftgate cannot limit where this vLLM fetches media from")
    states, _ = hooks.report()
    failed = [
        patch.name for patch in PATCHES if patch.keeps_apart and states[patch.name] == "failed"
    ]
    app.middleware_stack = with_visits(app.middleware_stack or app.build_middleware_stack(), failed)


def _start_engine(
    args: Namespace, counters: EngineCounters, sock: socket.socket, forks: bool
) -> Any:
    engine_args = AsyncEngineArgs.from_cli_args(args)
    vllm_api.cli_args.propagate_flash_late_interaction(args, engine_args)
    context = UsageContext.OPENAI_API_SERVER
    config = engine_args.create_engine_config(usage_context=context)
    if engine_args.disable_hybrid_kv_cache_manager is None:
        is_cpu = installed.is_cpu_build()
        apply("one_block_table", block_table.share_with_head, config, vllm.__version__, is_cpu)
    if forks:
        multimodal = config.model_config.is_multimodal_model
        apply("fork_engine_core", cpu.fork_engine_core, sock, multimodal)
    return AsyncLLMEngine.from_vllm_config(
        vllm_config=config,
        usage_context=context,
        stat_loggers=[counters.logger],
        enable_log_requests=engine_args.enable_log_requests,
        aggregate_engine_logging=engine_args.aggregate_engine_logging,
        disable_log_stats=engine_args.disable_log_stats,
    )
