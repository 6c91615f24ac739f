"""vLLM's routes, each in its class, and which an engine offers. One with no class stays closed."""

import enum
from dataclasses import dataclass

from draftgate.gateway.errors import ApiError
from draftgate.messages.launch import ENGINE_SCHEMA, LOAD_ADAPTER, UNLOAD_ADAPTER
from draftgate.supervisor.engine.process import EngineProcess


class RouteClass(enum.Enum):
    INFERENCE = enum.auto()
    FORM = enum.auto()
    """Inference with a multipart body."""
    STORED = enum.auto()
    INFORMATION = enum.auto()
    PAGE = enum.auto()
    """Information that a browser asks for, with no way to name a model."""
    CONTROL = enum.auto()


@dataclass(frozen=True)
class Relayed:
    path: str
    kind: RouteClass = RouteClass.INFERENCE
    method: str = "POST"
    switch: str = ""
    """What makes vLLM offer it."""
    engine_path: str | None = None

    @property
    def name(self) -> str:
        """As an engine reports it."""
        return f"{self.method} {self.engine_path or self.path}"


def _each(kind: RouteClass, lines: str, switch: str = "") -> list[Relayed]:
    """Paths take POST, unless `GET:` stands before them."""
    words = (word.rpartition(":") for word in lines.split())
    return [Relayed(path, kind, method or "POST", switch) for method, _, path in words]


_DEV_MODE = "VLLM_SERVER_DEV_MODE=1 in the model's `env`"

RELAYED = (
    *_each(
        RouteClass.INFERENCE,
        """/v1/chat/completions /v1/completions /v1/responses /v1/messages
        /v1/messages/count_tokens /tokenize /detokenize /v1/chat/completions/batch
        /cohere/v2/chat /cohere/v2/chat/render /generative_scoring /v1/systemone /v1/decisions
        /v1/embeddings /v2/embed /pooling /classify /score /v1/score /rerank /v1/rerank
        /v2/rerank""",
    ),
    *_each(
        RouteClass.INFERENCE,
        """/inference/v1/generate /v1/chat/completions/render /v1/completions/render
        /v1/messages/render /v1/responses/render /v1/chat/completions/derender
        /v1/completions/derender""",
        "--enable-scale-out",
    ),
    *_each(RouteClass.FORM, "/v1/audio/transcriptions /v1/audio/translations"),
    *_each(RouteClass.STORED, "GET:/v1/responses/{response_id} /v1/responses/{response_id}/cancel"),
    *_each(RouteClass.INFORMATION, "GET:/load GET:/kv_event_sources"),
    *_each(RouteClass.INFORMATION, "GET:/tokenizer_info", "--enable-tokenizer-info-endpoint"),
    *_each(RouteClass.INFORMATION, "GET:/inference/v1/render_fingerprint", "--enable-scale-out"),
    *_each(RouteClass.PAGE, "GET:/docs"),
    Relayed("/static/{file}", RouteClass.PAGE, "GET", "--enable-offline-docs"),
    Relayed(ENGINE_SCHEMA, RouteClass.PAGE, "GET", engine_path="/openapi.json"),
    *_each(
        RouteClass.CONTROL,
        f"{LOAD_ADAPTER} {UNLOAD_ADAPTER}",
        "--enable-lora, and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 in the model's `env`",
    ),
    *_each(RouteClass.CONTROL, "/start_profile /stop_profile", "--profiler-config"),
    *_each(RouteClass.CONTROL, "/inference/v1/abort_requests", "--enable-scale-out"),
    *_each(
        RouteClass.CONTROL,
        """/sleep /wake_up GET:/is_sleeping /release_kv_cache_memory /pause /resume GET:/is_paused
        /reset_prefix_cache /reset_mm_cache /reset_encoder_cache /abort_requests""",
        _DEV_MODE,
    ),
)
INFERENCE = (RouteClass.INFERENCE, RouteClass.FORM)
INFERENCE_PATHS = tuple(route.path for route in RELAYED if route.kind in INFERENCE)
CONTROL_PATHS = frozenset(route.path for route in RELAYED if route.kind is RouteClass.CONTROL)
SLEEP_PATHS = frozenset({"/sleep", "/wake_up", "/pause", "/resume", "/release_kv_cache_memory"})

CLOSED = frozenset(
    {
        # They run code in the engine, or change or reveal its weights and settings.
        *("/collective_rpc", "/server_info", "/get_world_size", "/weight_info", "/weight_checker"),
        *("/init_weight_transfer_engine", "/shutdown_weight_transfer_engine", "/update_weights"),
        *("/start_weight_update", "/start_draft_weight_update", "/finish_weight_update"),
        "/update_weight_version",
        # SageMaker's, which would go around the limits.
        *("/invocations", "/adapters", "/adapters/{adapter_name}"),
        # They take over what the supervisor does.
        *("/checkpoint/prepare", "/checkpoint/restore", "/checkpoint/status", "/readyz"),
        *("/scale_elastic_ep", "/is_scaling_elastic_ep"),
        *(f"{v}/fault_tolerance/{what}" for v in ("", "/v1") for what in ("apply", "status")),
        # A WebSocket, and pages that /docs makes needless.
        *("/v1/realtime", "/redoc", "/docs/oauth2-redirect"),
    }
)


def offered(engine: EngineProcess, *kinds: RouteClass) -> list[str]:
    """The paths that are relayed to it."""
    return [
        route.path
        for route in RELAYED
        if route.kind in (kinds or RouteClass) and has(engine, route)
    ]


def has(engine: EngineProcess, route: Relayed) -> bool:
    return route.name in engine.client.abilities.routes


def require(engine: EngineProcess, route: Relayed, model: str) -> None:
    if not has(engine, route):
        remedy = f"vLLM adds it with {route.switch}. " * bool(route.switch)
        raise ApiError(
            404,
            "route_not_offered",
            f"The model '{model}' has no route {route.path}. {remedy}"
            f"It offers: {', '.join(offered(engine, *INFERENCE))}.",
        )
