"""Every setting, declared once. Flags and environment variables derive from these classes."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from draftgate.config import fields
from draftgate.errors import ConfigError, nearest
from draftgate.speculation.setting import AUTO

NONE, OFF = "none", "off"
# The name of a drafter written in place with no method, until its checkpoint has been read.
UNNAMED = "drafter"
# The method of a drafter that leaves it to vLLM.
UNKNOWN = "unknown"
METHODS = ("mtp", "gemma4_mtp", "eagle3", "dflash", "dspark", "ngram", "suffix", "draft_model")

Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(gt=0)]
_NUMBERS = (int, float, Seconds | None)
_BUFFERED_BYTES = 512 * 2**20
_SEQUENCES = 4096


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _tidy_keys(cls, data: Any) -> Any:
        return fields.tidy_keys(data)

    @field_validator("*", mode="before")
    @classmethod
    def _is_no_switch(cls, value: Any, info: ValidationInfo) -> Any:
        # A flag left without its value arrives as true, which pydantic would take for 1.
        if (
            isinstance(value, bool)
            and cls.model_fields[str(info.field_name)].annotation in _NUMBERS
        ):
            raise ValueError("a number is needed here")
        return value


class Server(Section):
    host: str = "127.0.0.1"
    """Address to listen on."""
    port: int = Field(8000, ge=0, le=65535)
    """Port to listen on; 0 takes a free one."""
    uds: fields.OptionalPath = None
    """Listen on this Unix socket instead."""
    root_path: str = ""
    """Path prefix that a proxy in front strips."""
    ssl_keyfile: fields.OptionalPath = None
    """TLS private key."""
    ssl_certfile: fields.OptionalPath = None
    """TLS certificate."""
    ssl_ca_certs: fields.OptionalPath = None
    """CA certificates that client certificates are checked against."""
    ssl_cert_reqs: int = Field(0, ge=0, le=2)
    """Client certificate: 0 not asked for, 1 optional, 2 required."""
    ssl_ciphers: str | None = None
    """OpenSSL cipher list for TLS 1.2."""
    enable_ssl_refresh: bool = False
    """Reload the TLS files when they change."""
    allowed_origins: fields.Words = ()
    """Browser origins that may call the server; `*` for any."""
    allowed_methods: fields.Words = ("*",)
    """Methods that those origins may use."""
    allowed_headers: fields.Words = ("*",)
    """Headers that those origins may send."""
    allow_credentials: bool = False
    """Let those origins send cookies."""
    shutdown_timeout: float = Field(30, ge=0, allow_inf_nan=False)
    """Seconds that requests in flight get to finish after SIGTERM."""
    failover_url: fields.Url = None
    """Where a request goes while its model cannot serve here: the URL of the other replicas."""
    failover_timeout: Seconds = 300
    """Seconds beyond `shutdown_timeout` for requests that another replica is finishing."""
    max_body_bytes: fields.Size = Field(64 * 2**20, gt=0)
    """Largest request body, once it is decompressed."""
    max_json_depth: int = Field(128, gt=0, le=500)
    """Deepest nesting in a request body."""
    max_json_values: Count = 4_000_000
    """Most values in a request body. An object counts as 40, and a key as 12."""
    max_buffered_bytes: fields.Size = Field(_BUFFERED_BYTES, gt=0)
    """Most bytes of bodies and answers held at once; by default at least two largest bodies."""
    max_n: Count = 128
    """Largest `n` in a request."""
    max_sequences: Count = _SEQUENCES
    """Most sequences in a request: its prompts times `n`."""
    share_prefix_cache: bool = False
    """Let tenants hit each other's cached prompts, which tells them what others have asked."""
    h11_max_incomplete_event_size: fields.Size = Field(4 * 2**20, gt=0)
    """Most bytes of headers in a request."""
    h11_max_header_count: Count = 256
    """Most headers in a request."""
    client_timeout: Seconds = 300
    """Seconds that a client may go without sending its body or reading its stream."""
    access_log: fields.AccessLog = "text"
    """Access log format: `text`, `json` or `off`."""
    disable_access_log_for_endpoints: fields.Words = ("/live", "/health", "/ready", "/metrics")
    """Paths left out of the access log."""
    uvicorn_log_level: Literal["critical", "error", "warning", "info", "debug", "trace"] = "warning"
    """Level of the HTTP server's own log."""
    log_dir: Annotated[str | None, BeforeValidator(lambda v: OFF if fields.is_off(v) else v)] = None
    """Folder for the engines' logs, or `off`; by default `draftgate` in the user's state folder."""
    engine_log: Literal["auto", "stderr", "file"] = "auto"
    """Whether engines' lines also go to standard error; `auto` where that is no terminal."""
    max_log_bytes: fields.Size = Field(64 * 2**20, ge=2**12)
    """The size at which an engine's log file is rotated."""
    max_rollback_bytes: fields.Size = Field(8 * 2**30, ge=0)
    """Room in TMPDIR for copies of a model's local files, to go back to. 0 keeps none."""
    log_interval: Seconds = 10
    """Seconds between the log lines of a busy model."""
    metrics_window: Seconds = 60
    """Seconds that the gauges look back."""

    # Left at its default, a limit on a total gives way to a raised limit on one of its parts.
    @property
    def buffer_limit(self) -> int:
        if self.max_buffered_bytes == _BUFFERED_BYTES:
            return max(_BUFFERED_BYTES, 2 * self.max_body_bytes)
        return self.max_buffered_bytes

    @property
    def sequence_limit(self) -> int:
        if self.max_sequences == _SEQUENCES:
            return max(_SEQUENCES, self.max_n)
        return self.max_sequences

    @model_validator(mode="after")
    def _tls_is_whole(self) -> Self:
        if not self.ssl_certfile and (self.ssl_keyfile or self.ssl_cert_reqs):
            raise ValueError("TLS options need a certificate: set ssl_certfile too")
        return self


class Drafter(Section):
    """vLLM's `--speculative-config` keys and ours. The engine process checks vLLM's."""

    model_config = ConfigDict(extra="allow")

    method: fields.Method | None = None
    """How drafts are made; worked out from the checkpoint when left out."""
    model: fields.Checkpoint | None = None
    """The draft checkpoint: a hub id or a folder."""
    num_speculative_tokens: fields.Length | None = AUTO
    """A fixed proposal length or `auto`. Null leaves it to vLLM."""
    candidate_lengths: fields.Lengths | None = None
    """The lengths that `auto` chooses among, and that can be set live."""
    lookup: bool | None = None
    """Draft from the request's own text where it matches. By default only under `auto`."""
    lookup_length: Annotated[int, Field(ge=0, le=fields.MAX_LENGTH)] | None = None
    """A length beyond the candidates that `auto` may use for a lookup; 0 for none."""
    updates: fields.OptionalFolder = None
    """A folder of revisions of the head, which are tried on live traffic and kept if better."""
    engine: fields.Options = {}
    """Engine options laid over the model's."""
    env: fields.Environment = {}
    """Environment variables laid over the model's."""

    @property
    def vllm_keys(self) -> dict[str, Any]:
        """The remaining `--speculative-config` keys."""
        return dict(self.model_extra or {})

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        for key in self.vllm_keys:
            if meant := nearest(key, type(self).model_fields, cutoff=0.8):
                raise ValueError(f"unknown key '{key}'. Did you mean '{meant}'?")
        if self.method is None and self.model is None and "subfolder" not in self.vllm_keys:
            raise ValueError(f"a drafter needs a `model` or a `method` ({', '.join(METHODS)})")
        if self.num_speculative_tokens == 0 and not self.candidate_lengths:
            raise ValueError(
                "a fixed length of 0 needs `candidate_lengths`. To serve without a drafter, "
                "select `none`"
            )
        return self


class CaptureSettings(Section):
    dir: fields.Folder
    """Keep a sample of the generation requests in this folder. They hold users' text."""
    share: float = Field(1, gt=0, le=1)
    """The share of the requests that is kept."""
    max_bytes: fields.Size = Field(2**30, ge=2**16)
    """The size of a model's files there, past which the oldest are deleted."""
    max_age: fields.Duration = None
    """Delete records older than this, such as 30d."""
    keep_unstored: bool = False
    """Also keep the requests that say `store: false`."""

    @model_validator(mode="before")
    @classmethod
    def _from_folder(cls, data: Any) -> Any:
        if isinstance(data, bool):
            raise ValueError("give a folder, as in `capture: traffic`, or remove the key")
        return {"dir": data} if isinstance(data, str) else data


class Model(Section):
    model: fields.Checkpoint
    """The target: a hub id or a folder."""
    aliases: fields.Names = ()
    """Other names that clients may send."""
    drafter: str = NONE
    """A key of `drafters`, a method, `none`, or a drafter in place. Default: the first declared."""
    drafters: dict[fields.Name, Drafter] = {}
    """The drafters that can be selected, by name."""
    engine: fields.Options = {}
    """Any `vllm serve` option."""
    env: fields.Environment = {}
    """Environment variables of the engine."""
    devices: fields.Devices | None = None
    """The GPUs to use, counted among those visible."""
    capture: CaptureSettings | None = None
    """Keeps a sample of the requests, for `train` and `tune`."""
    per_request_length: bool = False
    """Let a request lower its own proposal length."""
    stall_timeout: Seconds = 60
    """Seconds without progress, with requests waiting, before the engine is restarted."""
    hold_timeout: Seconds | None = None
    """Seconds that a request waits for a restart; by default three times a start, at least 600."""
    drain_timeout: Seconds = 300
    """Seconds that a swap waits for requests that cannot go on in the new engine."""
    start_timeout: Seconds = 3600
    """Seconds that an engine may take to load."""
    max_queued_requests: Count = 2048
    """Requests in flight or held, past which the next gets a 503."""
    max_stored_bytes: fields.Size = Field(2**28, gt=0)
    """The size of the stored responses, past which the oldest are forgotten."""
    quarantine_seconds: float = Field(600, ge=0, allow_inf_nan=False)
    """Seconds for which a request that keeps killing the engine is refused."""
    max_restarts: int = Field(3, ge=0)
    """Restarts in a row before the drafter is dropped, and again before the model is given up."""

    @model_validator(mode="before")
    @classmethod
    def _declare_selected_drafter(cls, data: Any) -> Any:
        """After this, `drafter` is always `none` or a key of `drafters`."""
        data = fields.tidy_keys({"model": data} if isinstance(data, str) else data)
        if not isinstance(data, dict) or not isinstance(data.get("drafters", {}), dict):
            return data
        drafters = {str(key): value for key, value in data.get("drafters", {}).items()}
        if not drafters and "drafter" not in data:
            return data  # Left unset: a model that is itself a head then drafts.
        name = select_drafter(data.get("drafter", next(iter(drafters), NONE)), drafters)
        return {**data, "drafter": name, "drafters": drafters}

    @field_validator("capture", mode="before")
    @classmethod
    def _capture_may_be_off(cls, value: Any) -> Any:
        folder = fields.tidy_keys(value).get("dir") if isinstance(value, dict) else value
        return None if fields.is_off(folder) else value

    @field_validator("drafters")
    @classmethod
    def _none_is_reserved(cls, drafters: dict[str, Drafter]) -> dict[str, Drafter]:
        if any(name.lower() == NONE for name in drafters):
            raise ValueError("`none` means no drafter: give this one another name")
        return drafters

    def engine_options(self, drafter: str) -> dict[str, Any]:
        """The model's engine options with a drafter's laid over them."""
        declared = self.drafters.get(drafter)
        return fields.overlay(self.engine, declared.engine if declared else {})

    def environment(self, drafter: str) -> dict[str, str]:
        declared = self.drafters.get(drafter)
        return {**self.env, **(declared.env if declared else {})}

    @property
    def adapters(self) -> tuple[str, ...]:
        """The names of the LoRA adapters."""
        return tuple(self.adapter_paths)

    @property
    def adapter_paths(self) -> dict[str, str]:
        return fields.adapter_paths(self.engine.get("lora_modules", ()))


# A model's switches and numbers are flags too.
MODEL_FLAGS = tuple(
    name for name, field in Model.model_fields.items() if field.annotation in (bool, *_NUMBERS)
)


def select_drafter(choice: Any, drafters: dict[str, Any]) -> str:
    """The name that `choice` selects. A method or a drafter in place is added to `drafters`."""
    if isinstance(choice, dict):
        method = fields.tidy_keys(choice).get("method")
        name = fields.method_name(str(method)) if method else UNNAMED
        if name in drafters:
            raise ValueError(
                f"the drafter written in place would be named '{name}', as is one in `drafters`. "
                "Move it there under another name"
            )
        drafters[name] = choice
        return name
    word = NONE if choice is False else str(choice).strip()
    if word in drafters:
        return word
    for name in (NONE, *drafters):
        if name.lower() == word.lower():
            return name
    if fields.is_off(word):
        return NONE
    method = fields.method_name(word)
    if method in METHODS:
        for name, declared in drafters.items():
            written = fields.tidy_keys(declared).get("method") if isinstance(declared, dict) else ""
            if fields.method_name(str(written)) == method:
                return name
        drafters[method] = {"method": method}
        return method
    choices = [*drafters, *(m for m in METHODS if m not in drafters), NONE]
    hint = f" Did you mean '{meant}'?" if (meant := nearest(word, choices)) else ""
    raise ValueError(f"no drafter is named '{word}'.{hint} The choices: {', '.join(choices)}")


class Tenant(Section):
    models: fields.Names | None = None
    """The only models that exist for it, each with its aliases and adapters."""
    max_requests: Count | None = None
    """Its requests under way, past which the next gets a 429."""
    capture: bool = True
    """Whether a model that captures may keep its requests."""


class Config(Section):
    version: Literal[1] = 1
    """The format's version."""
    server: Server = Server()
    models: dict[fields.Name, Model] = Field(min_length=1)
    """The models, by the name that clients send."""
    tenants: dict[fields.TenantName, Annotated[Tenant, BeforeValidator(lambda v: v or {})]] = {}
    """Rules for some of the tenants that the key file names."""

    @field_validator("tenants", mode="before")
    @classmethod
    def _each_tenant_once(cls, written: Any) -> Any:
        names = [str(name).strip().lower() for name in written] if isinstance(written, dict) else []
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"'{twice}' is there twice, since case does not count. Keep one")
        return written

    @property
    def served_names(self) -> dict[str, str]:
        """Each name, alias and adapter, with its model."""
        models = self.models.items()
        return {each: name for name, m in models for each in (name, *m.aliases, *m.adapters)}

    @model_validator(mode="after")
    def _names_are_unique(self) -> Self:
        owners: dict[str, str] = {}
        for name, model in self.models.items():
            for served in (name, *model.aliases, *model.adapters):
                if served in model.adapters and served in (name, *model.aliases):
                    raise ValueError(
                        f"models.{name} and its adapter both answer to '{served}'. Rename one"
                    )
                if owners.setdefault(served, name) != name:
                    raise ValueError(
                        f"models.{owners[served]} and models.{name} both answer to '{served}'. "
                        "Rename one"
                    )
        return self


def only_model(config: Config) -> tuple[str, Model]:
    if len(config.models) > 1:
        raise ConfigError(
            f"the config has {len(config.models)} models. Pick one with --only: "
            + ", ".join(config.models)
        )
    return next(iter(config.models.items()))
