"""Compiles a kernel for stated argument types and loads it.

Triton's own launcher picks a variant from each call's values, which costs tens of microseconds and compiles again when
a length happens to be 1 or a multiple of 16. Stating the types up front avoids both, and needs no GPU to compile.
"""

import functools
import importlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any, Protocol

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from attn_hal.fallbacks.triton import compat, parallel
from attn_hal.fallbacks.triton.cuda_launch import CudaLaunch, can_launch
from attn_hal.fallbacks.triton.target import Target
from attn_hal.hal.devices import on_own_device

# The interpreter rewrites `triton.language` while it runs, so nothing may compile meanwhile.
compiler_lock = threading.RLock()

_ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.int32: "i32"}


def pointer_type(dtype: torch.dtype, aligned: bool = False) -> str:
    """One-byte types travel as bytes. A suffix ":n" promises that the value is a multiple of n."""
    return "*" + _ELEMENTS.get(dtype, "u8") + ":16" * aligned


def map_leaves(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply a function across tuples of one shape, keeping the first one's field names."""
    if not isinstance(first, tuple):
        return function(first, *others)
    items = [map_leaves(function, *parts) for parts in zip(first, *others, strict=True)]
    return type(first)(*items) if hasattr(first, "_fields") else tuple(items)


def _leaves(types: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(types, tuple):
        for index, item in enumerate(types):
            yield from _leaves(item, (*path, index))
    else:
        yield path, types


@dataclass(frozen=True)
class Program:
    """A kernel with, for each argument, a tuple of types or the constant's value: pointers, sizes, then constants."""

    function: Any
    arguments: tuple[Any, ...]
    warps: int = 4
    stages: int = 1
    registers: int | None = None
    dependent_launch: bool = False

    def __post_init__(self) -> None:
        _hash_callees_first(self.function)

    def __reduce__(self) -> tuple[Any, ...]:
        """A kernel goes to another process by its name."""
        function, *rest = vars(self).values()
        return _named_program, (function.fn.__module__, function.fn.__name__, *rest)

    def split_types(self) -> tuple[int, tuple[Any, ...]]:
        """The number of pointers, and the tuples of sizes that follow them."""
        tuples = [each for each in self.arguments if isinstance(each, tuple)]
        pointers = [each for each in tuples if isinstance(each[0], str) and each[0].startswith("*")]
        return sum(map(len, pointers)), tuple(tuples[len(pointers) :])


def _named_program(module: str, name: str, *rest: Any) -> Program:
    return Program(getattr(importlib.import_module(module), name), *rest)


def _hash_callees_first(function: Any) -> None:
    """Triton's key for a function depends on which callees it has hashed before, which defeats its disk cache."""
    if getattr(function, "hash", "") is None:
        for name in function.fn.__code__.co_names:
            _hash_callees_first(function.fn.__globals__.get(name))
        _ = function.cache_key


@dataclass(frozen=True)
class _Constants:
    """Shows a dataclass to device code, which needs each field marked as a constant."""

    fields: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "fields":
            raise AttributeError(name)
        value = getattr(self.fields, name)
        return tl.constexpr(_Constants(value) if is_dataclass(value) else value)


@functools.cache
def compile_program(program: Program, target: Target) -> Any:
    def spell(leaf: Any) -> str:
        return leaf.partition(":")[0] if isinstance(leaf, str) else "constexpr"

    leaves = dict(_leaves(program.arguments))
    signature = dict(zip(program.function.arg_names, map_leaves(spell, program.arguments), strict=True))
    constants = {path: _Constants(leaf) for path, leaf in leaves.items() if not isinstance(leaf, str)}
    multiples = {path: leaf.partition(":")[2] for path, leaf in leaves.items() if isinstance(leaf, str)}
    attributes = {path: [["tt.divisibility", int(multiple)]] for path, multiple in multiples.items() if multiple}
    options: dict[str, Any] = {"num_warps": program.warps, "num_stages": program.stages, "enable_fp_fusion": True}
    if target.backend == "cuda":
        options |= {"maxnreg": program.registers, "launch_pdl": program.dependent_launch}
    source = compat.source_type(program.function)(program.function, signature, constants, attributes)
    if (wanted := parallel.wanted.get()) is not None:

        def note(*_: Any, **__: Any) -> None:
            wanted.append((program, target))
            raise parallel.NotCompiled

        source.make_ir = note  # Triton's first step with a kernel that is not in its cache.
    with compiler_lock:
        return triton.compile(source, GPUTarget(target.backend, target.arch, target.warp_size), options)


class Launch(Protocol):
    def prepare(self, programs: int, *sizes: Any) -> Any:
        """All of a launch but its pointers: the number of programs, and the kernel's tuples of sizes."""

    def start(self, prepared: Any, pointers: Sequence[int]) -> None:
        """Launch on the current device and stream."""


class CallLaunch:
    """Launches by a function of the number of programs and the kernel's arguments, with None for each constant."""

    def __init__(self, program: Program, call: Callable[..., None]) -> None:
        self._call, self._types = call, [each for each in program.arguments if isinstance(each, tuple)]
        self._constants = (None,) * (len(program.arguments) - len(self._types))

    def prepare(self, programs: int, *sizes: Any) -> Any:
        return programs, sizes

    def start(self, prepared: Any, pointers: Sequence[int]) -> None:
        (programs, sizes), rest = prepared, iter(pointers)
        grouped = [tuple(itertools.islice(rest, len(group))) for group in self._types[: -len(sizes)]]
        self._call(programs, *grouped, *sizes, *self._constants)


@dataclass(frozen=True)
class Loaded:
    launch: Launch
    resident: int  # programs that one SM runs at once
    descriptor_bytes: int = 0  # that each program takes of the call's scratch memory


@functools.cache
def load_program(program: Program, target: Target, cluster: int = 1) -> Loaded:
    """Only the Hopper kernels have descriptors, or run in clusters of several programs."""
    if target.backend == "interpreter":
        from attn_hal.fallbacks.triton.interpreter import interpret

        return Loaded(CallLaunch(program, functools.partial(interpret, program)), 1)
    assert target.device is not None
    return on_own_device(_load, target.device)(compile_program(program, target), program, target, cluster)


def _load(kernel: Any, program: Program, target: Target, cluster: int) -> Loaded:
    if target.backend == "cuda" and can_launch(kernel, *program.split_types()):
        launch = CudaLaunch(kernel, *program.split_types(), cluster, target)
        return Loaded(launch, _resident(kernel, launch.registers, target), launch.descriptor_bytes)
    if compat.is_gluon(program.function):
        raise RuntimeError(f"Triton {triton.__version__} gave {kernel.name} parameters that attn-hal does not know")
    _ = kernel.run  # This loads it.
    through_triton = CallLaunch(program, lambda programs, *arguments: kernel[programs, 1, 1](*arguments))
    return Loaded(through_triton, _resident(kernel, kernel.n_regs, target))


def _resident(kernel: Any, registers: int | None, target: Target) -> int:
    threads = kernel.metadata.num_warps * target.warp_size
    reserved = 1024 if target.backend == "cuda" else 0
    by_memory = (target.shared_memory + reserved) // max(kernel.metadata.shared + reserved, 1)
    register_file = 2**17 if target.backend == "hip" else 2**16
    by_registers = register_file // (threads * (-(-max(registers or 128, 32) // 8) * 8))
    return max(1, min(by_memory, by_registers, 16))
