"""AsyncLLMEngine behind vLLM's own OpenAI app, on a Unix socket."""

import socket
from argparse import Namespace
from typing import Any

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.engine.async_llm_engine import AsyncLLMEngine
from vllm.logger import configure_logging_from_args
from vllm.usage.usage_lib import UsageContext

from draftgate import installed
from draftgate.engine import compat, forking, support
from draftgate.engine.control import control_routes, mount_first
from draftgate.engine.lengths import LengthControl
from draftgate.engine.options import arguments_for
from draftgate.engine.routes import routes_of
from draftgate.engine.stats import Tally
from draftgate.messages.launch import ENGINE_SCHEMA, Abilities, Launch


async def serve(launch: Launch, options: dict[str, Any]) -> None:
    if forks := installed.is_cpu_build() and forking.requested():
        forking.inspect_models_in_place()
    compat.cli_env_setup()
    # One Namespace serves engine and app: vLLM writes the reasoning parser into it.
    args = arguments_for(launch, options)
    configure_logging_from_args(args)
    support.require_method(launch.speculation.method if launch.speculation else "")
    _, sock = compat.setup_server(args, reuse_port=False)

    lengths, tally = LengthControl(launch), Tally()
    lengths.prepare(args)
    engine = _start_engine(args, tally, sock, forks)
    try:
        await engine.reset_mm_cache()
        await lengths.attach(engine)
        tasks = await engine.get_supported_tasks()
        app = compat.build_app(args, tasks, engine.model_config)
        app.openapi_url = app.openapi_url and ENGINE_SCHEMA  # Where its /docs page will look.
        abilities = Abilities(tasks=tuple(tasks), routes=frozenset(routes_of(app)))
        mount_first(app, await control_routes(engine, tally, lengths, abilities))
        await compat.init_app_state(engine, app.state, args, tasks)
        closing = await compat.serve_http(app, sock=sock, **compat.uvicorn_options(args))
    finally:
        engine.shutdown()
    await closing


def _start_engine(args: Namespace, tally: Tally, sock: socket.socket, forks: bool) -> Any:
    engine_args = AsyncEngineArgs.from_cli_args(args)
    context = UsageContext.OPENAI_API_SERVER
    config = engine_args.create_engine_config(usage_context=context)
    if forks:
        forking.fork_engine_core(sock, multimodal=config.model_config.is_multimodal_model)
    return AsyncLLMEngine.from_vllm_config(
        vllm_config=config,
        usage_context=context,
        stat_loggers=[tally.logger],
        enable_log_requests=engine_args.enable_log_requests,
        aggregate_engine_logging=engine_args.aggregate_engine_logging,
        disable_log_stats=engine_args.disable_log_stats,
    )
