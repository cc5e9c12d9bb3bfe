"""Runs our kernels on CPU tensors in Triton's interpreter, whether or not TRITON_INTERPRET was set at import.

While a kernel runs, the interpreter is mended: it gets bfloat16 products, which it lacks; it rounds to bfloat16 to
nearest, as GPUs do; a scalar comparison stays a mask when it is broadcast; and a scalar is read as an index in a way
that NumPy 2.4 still allows.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, TensorHandle, interpreter_builder

from attn_hal.fallbacks.triton.program import Program, compiler_lock, map_leaves

_NUMPY_TYPES = {"i32": np.int32, "i64": np.int64, "fp32": np.float32}
_TRITON_TYPES = {
    "i32": tl.int32,
    "i64": tl.int64,
    "u8": tl.uint8,
    "bf16": tl.bfloat16,
    "fp16": tl.float16,
    "fp32": tl.float32,
}
_stock_cast, _stock_splat = interpreter_builder.cast_impl, interpreter_builder.create_splat


def _argument(spelling: Any, value: Any) -> Any:
    if not isinstance(spelling, str):
        return spelling
    name = spelling.partition(":")[0]
    if name.startswith("*"):
        kind, data = tl.pointer_type(_TRITON_TYPES[name[1:]]), np.array([value], np.uint64)
    else:
        kind, data = _TRITON_TYPES[name], np.array([value], _NUMPY_TYPES[name])
    return tl.tensor(TensorHandle(data, kind), kind)


def _as_float32(handle: Any) -> Any:
    if handle.dtype.scalar == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data.astype(np.float32)


def _cast(source: Any, kind: Any) -> Any:
    if kind.scalar == tl.bfloat16:
        rounded = torch.from_numpy(_as_float32(source)).bfloat16()
        return TensorHandle(rounded.view(torch.int16).numpy().view(np.uint16), tl.bfloat16)
    if source.dtype.scalar == tl.bfloat16:
        source = TensorHandle(_as_float32(source), tl.float32)
    return _stock_cast(source, kind)


def _splat(kind: Any, scalar: Any) -> Any:
    block = _stock_splat(kind, scalar)
    return TensorHandle(block.data.astype(bool), tl.int1) if scalar.data.dtype == bool else block


def _dot(a: Any, b: Any, addend: Any, *precision: Any) -> Any:
    return TensorHandle(_as_float32(a) @ _as_float32(b) + addend.data, tl.float32)


@functools.cache
def _rewritten(function: Any) -> Any:
    return InterpretedFunction(function).rewrite()


def _call(jitted: Any, *args: Any, **kwargs: Any) -> Any:
    return _rewritten(jitted.fn)(*args, **kwargs)


# The interpreter patches the modules that a function's globals name; Triton's own helpers name `core`.
core = tl.core


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    with compiler_lock, contextlib.ExitStack() as patches, np.errstate(all="ignore"):
        for owner in (tl, tl.core, tl.math, tl.tensor, tl.dtype):
            patches.callback(_restore, owner, dict(vars(owner)))
        scope = interpreter._patch_lang(_call)
        if scope is not None:
            patches.callback(scope.restore)
        for owner, name, replacement in (
            (triton.JITFunction, "__call__", _call),
            (InterpretedFunction, "__call__", _call),
            (interpreter_builder, "cast_impl", _cast),
            (interpreter_builder, "create_splat", _splat),
            (interpreter_builder, "create_dot", _dot),
            (tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item())),
        ):
            patches.enter_context(mock.patch.object(owner, name, replacement))
        yield


def _restore(owner: Any, saved: dict[str, Any]) -> None:
    """Older releases leave their patches in place, which would break a later compile."""
    for name, value in list(vars(owner).items()):
        if name not in saved:
            delattr(owner, name)
        elif saved[name] is not value:
            setattr(owner, name, saved[name])


def interpret(program: Program, programs: int, *arguments: Any) -> None:
    with _interpreting():
        typed = map_leaves(_argument, program.arguments, arguments)
        interpreter_builder.set_grid_dim(programs, 1, 1)
        for index in range(programs):
            interpreter_builder.set_grid_idx(index, 0, 0)
            _call(program.function, *typed)
