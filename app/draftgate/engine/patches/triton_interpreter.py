"""Lets vLLM's Model Runner V2 run on a CPU, by interpreting its Triton kernels. It is slow."""

import ast
import dataclasses
import functools
import importlib
import os
from types import ModuleType, SimpleNamespace
from typing import Any

_LOOPS = ("range(", "tl.range(")  # tl.static_range counts in constants


def enable() -> None:
    """Call this in every engine process, before vLLM is imported.

    Once vLLM finds Triton usable it chooses Model Runner V2 by itself, unless
    `VLLM_USE_V2_MODEL_RUNNER=0` or a feature that only V1 has says otherwise.
    """
    os.environ["TRITON_INTERPRET"] = "1"  # read as each kernel is defined
    registry = importlib.import_module("triton.backends")
    interpreter = importlib.import_module("triton.runtime.interpreter")
    registry.backends.setdefault("cpu", registry.Backend(compiler=None, driver=_Driver))
    _keep_conditions_boolean(interpreter)
    _make_loop_counters_tensors(interpreter)
    # These checks take a quarter of the time, and outside debug mode nothing reads their result.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    _prepare_once(interpreter)
    _remember_types(interpreter)


def _prepare_once(interpreter: ModuleType) -> None:
    """It rewrites Triton's whole language around each call of a kernel: a third of its time.

    Nothing is compiled in this process, so the language can stay rewritten.
    """
    rewrite, languages = interpreter._patch_lang, (interpreter.tl, interpreter.tl.core)
    done: set[frozenset[int]] = set()

    @functools.cache
    def rewrite_once(kernel: Any) -> Any:
        seen = {id(value) for value in kernel.__globals__.values()} & set(map(id, languages))
        if frozenset(seen) not in done:
            rewrite(kernel)
            done.add(frozenset(seen))
        return SimpleNamespace(restore=lambda: None)

    vars(interpreter)["_patch_lang"] = rewrite_once


def _remember_types(interpreter: ModuleType) -> None:
    """It builds its table of numpy's types anew for each operation."""
    look_up, known = interpreter._get_np_dtype, dict[str, Any]()

    def look_up_once(kind: Any) -> Any:
        if (name := kind.scalar.name) not in known:
            known[name] = look_up(kind)
        return known[name]

    vars(interpreter)["_get_np_dtype"] = look_up_once


def _keep_conditions_boolean(interpreter: ModuleType) -> None:
    """The interpreter gives a comparison its operands' type when it spreads it over a block.

    Triton 3.9 then refuses the result as a mask, which kills the engine on structured output.
    """
    splat = interpreter.InterpreterBuilder.create_splat

    def create_splat(builder: Any, *args: Any) -> Any:
        block = splat(builder, *args)
        if any(isinstance(a, interpreter.TensorHandle) and a.data.dtype == bool for a in args):
            return interpreter.TensorHandle(block.data.astype(bool), interpreter.tl.int1)
        return block

    interpreter.InterpreterBuilder.create_splat = create_splat


def _make_loop_counters_tensors(interpreter: ModuleType) -> None:
    """A loop's counter is a tensor when compiled, but an int when interpreted.

    vLLM's top-k and top-p kernel calls a tensor's methods on one. The interpreter makes a tensor
    of whatever is assigned, so each such loop gets `counter = counter` as its first line.
    """

    def visit_for(transformer: ast.NodeTransformer, loop: ast.For) -> ast.AST:
        if isinstance(loop.target, ast.Name) and ast.unparse(loop.iter).startswith(_LOOPS):
            name = loop.target.id
            assignment = ast.Assign([ast.Name(name, ast.Store())], ast.Name(name, ast.Load()))
            loop.body.insert(0, ast.copy_location(assignment, loop))
        return transformer.generic_visit(loop)

    interpreter.ASTTransformer.visit_For = visit_for


class _Driver:
    """vLLM asks only whether a CPU backend exists: the interpreter itself needs no driver."""

    @staticmethod
    def is_active() -> bool:
        return True
