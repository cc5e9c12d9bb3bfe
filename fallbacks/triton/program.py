"""Compiles a kernel for stated argument types and launches it.

Triton's own launcher picks a variant from each call's values, which costs tens of microseconds and compiles again when
a length happens to be 1 or a multiple of 16. Stating the types up front avoids both, and needs no GPU to compile.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from attn_hal.fallbacks.triton.cuda_launch import CudaLaunch, PackedLaunch
from attn_hal.fallbacks.triton.health import triton_release
from attn_hal.fallbacks.triton.target import Target

# Takes the number of programs, the stream, and the kernel's arguments with pointers as ints and None for constants.
Launch = Callable[..., None]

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
    """A kernel with, for each argument, a type, a tuple of types, or the constant's value."""

    function: Any
    arguments: tuple[Any, ...]
    warps: int = 4
    stages: int = 1
    registers: int | None = None
    dependent_launch: bool = False

    def __post_init__(self) -> None:
        _hash_callees_first(self.function)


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
    source_type = ASTSource
    if target.gluon and program.function.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource

        source_type = GluonASTSource
    source = source_type(program.function, signature, constants, attributes)
    with compiler_lock:
        return triton.compile(source, GPUTarget(target.backend, target.arch, target.warp_size), options)


@dataclass(frozen=True)
class Loaded:
    launch: Launch
    resident: int  # programs that one core runs at once
    descriptor_bytes: int = 0  # that each program takes of the call's scratch memory


@functools.cache
def load_program(program: Program, target: Target, cluster: int = 1) -> Loaded:
    """Only the Hopper kernels have descriptors, or run in clusters of several programs."""
    if target.backend == "interpreter":
        from attn_hal.fallbacks.triton.interpreter import interpret

        return Loaded(functools.partial(interpret, program), 1)
    assert target.device is not None
    kernel = compile_program(program, target)
    with getattr(torch, target.device.type).device(target.device):
        launcher = kernel.run
    if target.backend == "cuda" and triton_release() == (3, 6):
        launch = CudaLaunch(kernel, program.arguments, program.dependent_launch, cluster)
        return Loaded(launch, _resident(kernel, target), kernel.metadata.global_scratch_size)
    function, metadata = kernel.function, kernel.packed_metadata

    def wrapped_launch(programs: int, stream: int, *arguments: Any) -> None:
        launcher(programs, 1, 1, stream, function, metadata, None, None, None, *arguments)

    return Loaded(wrapped_launch, _resident(kernel, target))


def prepared(launch: Launch, programs: int, sizes: Any) -> Callable[[int, tuple[int, ...]], None]:
    """For a kernel of (pointers, sizes, facts): its launch with these sizes, given the stream and the pointers."""
    if isinstance(launch, CudaLaunch):
        return PackedLaunch(launch, programs, sizes)
    return lambda stream, pointers: launch(programs, stream, pointers, sizes, None)


def _resident(kernel: Any, target: Target) -> int:
    threads = kernel.metadata.num_warps * target.warp_size
    reserved = 1024 if target.backend == "cuda" else 0
    by_memory = (target.shared_memory + reserved) // max(kernel.metadata.shared + reserved, 1)
    register_file = 2**17 if target.backend == "hip" else 2**16
    by_registers = register_file // (threads * (-(-max(kernel.n_regs or 128, 32) // 8) * 8))
    return max(1, min(by_memory, by_registers, 16))


def on_stream(target: Target, run: Callable[[Any, int], Any]) -> Callable[[Any], Any]:
    """Turn `run(request, stream)` into a kernel that uses the target device's current stream."""
    device = target.device
    assert device is not None
    if device.type == "cpu":
        return lambda request: run(request, 0)
    module, index = getattr(torch, device.type), device.index
    current_stream = triton.runtime.driver.active.get_current_stream
    if module.device_count() == 1:
        return lambda request: run(request, current_stream(index))

    def guarded(request: Any) -> Any:
        if module.current_device() == index:
            return run(request, current_stream(index))
        with module.device(index):
            return run(request, current_stream(index))

    return guarded
