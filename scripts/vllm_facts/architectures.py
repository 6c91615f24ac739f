"""The architectures that vLLM loads as drafters, and those that give a drafter hidden states."""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any, cast
from unittest import mock

import vllm
from transformers import LlamaConfig
from vllm.config import SpeculativeConfig
from vllm.model_executor.models import registry
from vllm.model_executor.models.interfaces import supports_eagle3
from vllm.transformers_utils.configs.eagle import EAGLEConfig
from vllm.transformers_utils.configs.speculators import SpeculatorsConfig, algos
from vllm.transformers_utils.model_arch_config_convertor import ModelArchConfigConvertorBase

_MEDIA_LIBRARIES = ("torchvision", "torchaudio", "timm")
# A processor declares it from 0.36 on. Before, it only refuses to be built.
_RUST_MARK = re.compile(
    r"^ +requires_rust_frontend = True|if not envs\.VLLM_USE_RUST_FRONTEND:\s+raise", re.MULTILINE
)
_ALL, _HEADS = registry._VLLM_MODELS, registry._SPECULATIVE_DECODING_MODELS


def drafters() -> dict[str, list[str]]:
    """By method, as a checkpoint's config names them: vLLM renames some before it loads them."""

    def loads(method: str, name: str) -> bool:
        renamed = EAGLEConfig(LlamaConfig(architectures=[name]), method=method).architectures
        return renamed[0] in _HEADS

    found = {m: sorted(n for n in _ALL if loads(m, n)) for m in ("dflash", "eagle", "eagle3")}
    return found | {"dspark": sorted(name for name in _HEADS if "DSpark" in name)}


def speculators() -> dict[str, list[str]]:
    """The algorithms of that format, each with the layer types that it takes; none for any."""
    found = {}
    for algorithm, update in sorted(algos.SUPPORTED_SPECULATORS_TYPES.items()):
        taken = [kind for kind in (*_words(update), "unheard-of") if _takes(algorithm, kind)]
        if taken:
            found[algorithm] = [] if "unheard-of" in taken else taken
    return found


def _takes(algorithm: str, layer_type: str) -> bool:
    config = {
        "speculators_model_type": algorithm,
        "speculators_config": {
            "proposal_methods": [{"speculative_tokens": 1}],
            "verifier": {"name_or_path": "target"},
        },
        "transformer_layer_config": {"model_type": layer_type},
        "aux_hidden_state_layer_ids": [1],
        "mask_token_id": 1,
    }
    try:
        SpeculatorsConfig.extract_vllm_speculative_config(config)
        SpeculatorsConfig.extract_transformers_pre_trained_config(config)
    except ValueError:
        return False
    except KeyError:
        pass  # It asks for more of a real checkpoint, so it has code for this one.
    return True


def carriers() -> dict[str, list[str]]:
    """By method: the model types and architectures from whose own weights vLLM can draft."""
    tree = _tree(SpeculativeConfig.hf_config_override)
    tests = (node for node in ast.walk(tree) if isinstance(node, ast.Compare))
    compared = (side for test in tests for side in (test.left, *test.comparators))
    literal = (side for side in compared if isinstance(side, ast.Constant | ast.Tuple | ast.Set))
    # `qwen3` is there for a DSpark head.
    found = {"mtp": sorted({word for side in literal for word in _texts(side)} - {"qwen3"})}
    with suppress(ImportError):
        from vllm.v1.worker.gpu.spec_decode.speculator_config import _CONFIG_BY_TARGET_MODEL_TYPE

        found |= {method: sorted(types) for method, types in _CONFIG_BY_TARGET_MODEL_TYPE.items()}
    return found


def targets() -> dict[str, Any]:
    """A class that only a GPU build can import is taken to give hidden states."""
    classes = {}
    with mock.patch.object(sys, "meta_path", [StandIns(_MEDIA_LIBRARIES), *sys.meta_path]):
        for name in _MEDIA_LIBRARIES:
            sys.modules.pop(name, None)
        for name in sorted(registry._TEXT_GENERATION_MODELS | registry._MULTIMODAL_MODELS):
            with suppress(Exception):
                classes[name] = registry.ModelRegistry.models[name].load_model_cls()
    return {
        "models": sorted(_ALL),
        "without_states": [name for name, each in classes.items() if not supports_eagle3(each)],
        "rust_only": _rust_only(classes),
    }


def _rust_only(classes: dict[str, Any]) -> dict[str, list[str]]:
    """The architectures whose media only the Rust front end reads, each with its kinds of media."""
    files = Path(vllm.__file__).parent.rglob("*.py")
    marked = {file for file in files if _RUST_MARK.search(file.read_text("utf-8"))}
    found, explained = {}, set()
    for name, each in classes.items():
        factory = getattr(each, "_processor_factory", None)
        for base in getattr(factory and factory.processor, "__mro__", ())[:-1]:
            file = Path(inspect.getfile(base))
            if file in marked and _RUST_MARK.search(inspect.getsource(base)):
                found[name] = sorted(factory.info.get_supported_mm_limits(mock.Mock()))
                explained.add(file)
    assert marked == explained, f"no architecture was found for {marked - explained}"
    return found


def media_prefix_types() -> list[str]:
    """The model types that attend both ways within an image, though their config does not say."""
    tree = _tree(ModelArchConfigConvertorBase.is_mm_prefix_lm)
    return sorted(
        {w for node in ast.walk(tree) if isinstance(node, ast.Tuple) for w in _texts(node)}
    )


class StandIns:
    """For libraries that a class needs only to be imported."""

    def __init__(self, libraries: tuple[str, ...]) -> None:
        self._libraries = libraries

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        wanted = name.partition(".")[0] in self._libraries
        return ModuleSpec(name, cast(Any, self), is_package=True) if wanted else None

    def create_module(self, spec: ModuleSpec) -> Any:
        return mock.MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module: Any) -> None:
        pass


def _tree(function: Callable[..., Any]) -> ast.AST:
    return ast.parse(textwrap.dedent(inspect.getsource(function)))


def _words(function: Callable[..., Any]) -> list[str]:
    return sorted(word for word in _texts(_tree(function)) if word.isidentifier())


def _texts(tree: ast.AST) -> set[str]:
    constants = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return {value for value in constants if isinstance(value, str)}
