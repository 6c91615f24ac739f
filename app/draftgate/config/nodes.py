"""A model that spans nodes: this node's place among them, as vLLM's own options give it."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from draftgate.config.flags.names import as_flag
from draftgate.config.schema import Config, Model

OTHER_FRONTS = (
    *("data_parallel_rank", "data_parallel_start_rank"),
    *("data_parallel_external_lb", "data_parallel_hybrid_lb"),
)
BACKENDS = ("distributed_executor_backend", "data_parallel_backend")


class Nodes(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    nnodes: int = Field(1, ge=1)
    node_rank: int = Field(0, ge=0)
    master_addr: str = Field("127.0.0.1", min_length=1)
    master_port: int = Field(29501, ge=1, lt=65535)
    headless: bool = False

    @property
    def follows(self) -> bool:
        return self.node_rank > 0

    @property
    def meeting_port(self) -> int:
        """Where the leader's supervisor hears from the others."""
        return self.master_port + 1

    @property
    def engine_options(self) -> dict[str, Any]:
        # By itself, vLLM picks this executor on CUDA only.
        return self.model_dump() | {"headless": self.follows, "distributed_executor_backend": "mp"}


def nodes_in(options: Mapping[str, Any]) -> Nodes | None:
    """None on a single node."""
    return Nodes.model_validate(options) if _spans(options) else None


def nodes_of(config: Config) -> Nodes | None:
    return next(filter(None, (nodes_in(model.engine) for model in config.models.values())), None)


def check_nodes(config: Config) -> None:
    """Raises ValueError."""
    for name, model in config.models.items():
        if problem := _problem(model, alone=len(config.models) == 1):
            raise ValueError(f"models.{name}: {problem}")


def _problem(model: Model, *, alone: bool) -> str | None:
    several = _spans(model.engine)
    read = list(Nodes.model_fields) if several else ["nnodes", "node_rank", "headless"]
    try:
        nodes = Nodes.model_validate({k: model.engine[k] for k in read if k in model.engine})
    except ValidationError as error:
        first = error.errors()[0]
        return f"{as_flag(str(first['loc'][0]))}: {first['msg']}"
    for name, drafter in model.drafters.items():
        for key in drafter.engine.keys() & read:
            if str(drafter.engine[key]) != str(getattr(nodes, key)):
                return f"the drafter '{name}' sets {key}. Set it in the model's own `engine:`"
    if nodes.node_rank >= nodes.nnodes:
        return (
            f"--node-rank is {nodes.node_rank}, and --nnodes is {nodes.nnodes}. Give every node "
            "the number of nodes, and count the ranks from 0"
        )
    if nodes.headless and not nodes.follows:
        return (
            "--headless is for the nodes that follow, and node 0 serves the API. Remove it here, "
            "or give --nnodes and a --node-rank above 0"
        )
    if not several:
        return None
    if not alone:
        return "a model that spans nodes is served alone. Give it a config of its own, or --only"
    engines = (model.engine, *(drafter.engine for drafter in model.drafters.values()))
    return next(filter(None, map(_conflict, engines)), None)


def _conflict(options: Mapping[str, Any]) -> str | None:
    for key in BACKENDS:
        if options.get(key, "mp") != "mp":
            return f"--nnodes runs on vLLM's own executor. Remove {as_flag(key)}"
    for key in OTHER_FRONTS:
        if str(options.get(key, False)).lower() != "false":
            return f"with --nnodes, node 0 takes every request. Remove {as_flag(key)}"
    return None


def _spans(options: Mapping[str, Any]) -> bool:
    return str(options.get("nnodes", 1)) != "1"
