"""One `Config` from a file, the environment and flags, in rising order of precedence."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from draftgate.config import fields
from draftgate.config.dump import to_data
from draftgate.config.files import Document, is_text, read_yaml
from draftgate.config.flags.drafter import DRAFTER_OPTIONS, apply_drafter_flags
from draftgate.config.flags.names import as_flag
from draftgate.config.flags.parse import OWN_OPTIONS, parse_flags
from draftgate.config.flags.refused import refusal
from draftgate.config.nodes import check_nodes
from draftgate.config.schema import MODEL_FLAGS, NONE, CaptureSettings, Config, Server
from draftgate.config.validate import validate
from draftgate.errors import ConfigError, nearest


@dataclass(frozen=True)
class Loaded:
    config: Config
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    """From `--api-key`. Kept apart from the config, which gets written out."""
    document: Document = field(default_factory=Document, repr=False, compare=False)
    was_picked: bool = False
    """Whether its model was picked by name from a file's."""


def load(
    words: list[str], environ: Mapping[str, str], file: Path | None = None, only: str | None = None
) -> Loaded:
    """`words` is a `vllm serve` command line, with `--drafter` and the server's flags allowed."""
    document = read_yaml(file, is_text) if file else Document()
    try:
        return _assemble(words, environ, document, only)
    except ValueError as error:
        raise ConfigError(f"{file}: {error}" if file else str(error)) from None


def overruled(config: Config, file: Path) -> tuple[str, ...]:
    """The places in the file where `config` has something else, or nothing."""

    def differing(written: Any, used: Any, place: str) -> Iterator[str]:
        if isinstance(written, dict) and isinstance(used, dict):
            for key, value in written.items():
                yield from differing(value, used.get(key), f"{place}.{key}")
        elif written != used:
            yield place[1:]

    try:
        alone = load([], {}, file).config
    except ConfigError:  # It may need its flags.
        return ()
    return tuple(differing(to_data(alone), config.model_dump(mode="json"), ""))


def _assemble(
    words: list[str], environ: Mapping[str, str], document: Document, only: str | None
) -> Loaded:
    written = fields.tidy_keys(document.data)
    # Any other file is a flat one of vLLM's: its keys are flags.
    ours = any(
        nearest(key, ("models", "server", "tenants"), cutoff=0.8)
        for key in written.keys() - {"model"}
    )
    data: dict[str, Any] = written if ours else {}
    flat: dict[str, Any] = {} if ours else fields.expand_dots(written, OWN_OPTIONS)
    flags = parse_flags(words, model_known="models" in data or "model" in flat)

    server = fields.tidy_keys(data.get("server", {}))
    if not isinstance(server, dict):
        raise ValueError("server: expected `key: value` lines here")
    server |= _take_server(flat) | _server_from(environ) | _take_server(flags)
    options = fields.overlay(flat, flags)
    api_keys = _as_texts("api_key", options.pop("api_key", []))

    if "models" in data or (data.keys() - {"server", "version", "tenants"}):
        in_file = validate({**data, "server": server}, document)
        models = to_data(in_file)["models"]
        for name, model in in_file.models.items():
            if "drafter" in model.model_fields_set:
                models[name]["drafter"] = model.drafter
        only = only or options.pop("model", None)
    elif isinstance(options.get("model"), str):
        models = {options["model"]: {"model": options.pop("model")}}
    else:
        raise ConfigError(
            "no model given. Name it first, as in `draftgate serve Qwen/Qwen3-8B`, "
            "or pass --config with a file that has a `models:` section"
        )
    declared, models = list(models), _apply_options(_select(models, only), options)
    config = validate({**data, "server": server, "models": models}, document)
    _check_tenants(config, [*declared, *models], document)
    check_nodes(config)
    return Loaded(config, api_keys, document, was_picked=only is not None)


def _check_tenants(config: Config, models: list[str], document: Document) -> None:
    for name, tenant in config.tenants.items():
        if unknown := next((each for each in tenant.models or () if each not in models), None):
            choices = ", ".join(dict.fromkeys(models))
            why = (
                f"'{unknown}' comes with the model {owner}. Name that instead"
                if (owner := config.served_names.get(unknown))
                else f"no model is named '{unknown}'. Choose among {choices}"
            )
            place = document.locate(("tenants", name, "models"))
            raise ConfigError(f"{place}tenants.{name}.models: {why}")


def _take_server(options: dict[str, Any]) -> dict[str, Any]:
    server = {key: options.pop(key) for key in Server.model_fields if key in options}
    if options.pop("disable_uvicorn_access_log", False):
        server["access_log"] = "off"
    return server


def _server_from(environ: Mapping[str, str]) -> dict[str, str]:
    values = {key: environ.get(f"DRAFTGATE_SERVER_{key.upper()}") for key in Server.model_fields}
    # Kubernetes sets DRAFTGATE_SERVER_PORT=tcp://... for a Service named draftgate-server.
    return {key: text for key, text in values.items() if text and not text.startswith("tcp://")}


def _as_texts(option: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, bool):
        raise ConfigError(f"{as_flag(option)} needs a value")
    return tuple(str(item) for item in (value if isinstance(value, list) else [value]))


def _select(models: dict[str, Any], only: str | None) -> dict[str, Any]:
    if only is None:
        return models
    if only in models:
        return {only: models[only]}
    for name, model in models.items():
        if only in (model["model"], *model.get("aliases", ())):
            return {name: model}
    raise ConfigError(f"the config has no model '{only}'. It has: {', '.join(models)}")


def _apply_options(models: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Lay the flags over every model."""
    for option in ("served_model_name", "spec_model", "spec_method", "speculative_config"):
        if option in options and len(models) > 1:
            raise ConfigError(
                f"{as_flag(option)} is for one model, and the config has "
                f"{len(models)}. Pick one with --only, or set it in the file"
            )
    names = _as_texts("served_model_name", options.pop("served_model_name", []))
    drafter_flags = {key: options.pop(key) for key in DRAFTER_OPTIONS if key in options}
    own_settings = {key: options.pop(key) for key in MODEL_FLAGS if key in options}
    flagged = (key for key in CaptureSettings.model_fields if f"capture_{key}" in options)
    capture = {key: options.pop(f"capture_{key}") for key in flagged}
    for option, value in options.items():
        if reason := refusal(option, value):
            raise ConfigError(reason)
    for model in models.values():
        model["engine"] = fields.overlay(model.get("engine", {}), options)
        for drafter in model.get("drafters", {}).values():
            # A flag also beats what a drafter lays over the model's options.
            own = drafter.get("engine", {})
            drafter["engine"] = fields.overlay(own, {k: options[k] for k in own if k in options})
        # Among several models, a length is for those that draft.
        if len(models) == 1 or "drafter" in drafter_flags or model.get("drafter", NONE) != NONE:
            apply_drafter_flags(model, drafter_flags)
        model |= own_settings
        if "dir" in capture or (capture and "capture" in model):
            model["capture"] = model.get("capture", {}) | capture
        elif capture and not any("capture" in each for each in models.values()):
            raise ConfigError("capture is off, so its flags do nothing. Add --capture-dir DIR")
        if names:
            return {names[0]: {**model, "aliases": names[1:]}}
    return models
