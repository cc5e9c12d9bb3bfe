"""Loads and launches a cubin through the CUDA driver.

Triton's launcher converts each of an attention kernel's seventy arguments in every call, and changes from release to
release. Here all but the pointers are packed once, and the driver takes the parameters as one block.
"""

import ctypes
import functools
import re
import struct
from collections.abc import Sequence
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import Any

import torch

from attn_hal.fallbacks.triton import compat
from attn_hal.hal.fastpath.runner import LAUNCH_HEADER

# A kernel that builds TMA descriptors keeps them from this byte of the call's scratch memory, its last pointer.
DESCRIPTORS_AT = 128

_FORMATS = {"i32": "i", "i64": "q", "fp32": "f"}
_HEADER_BYTES, _STREAM_AT = struct.calcsize(LAUNCH_HEADER), struct.calcsize("7I0P")
# More than the first is had by asking. More than the second takes a kind of launch that is left to Triton.
_DEFAULT_SHARED_MEMORY, _MOST_SHARED_MEMORY = 48 << 10, 227 << 10
# From cuda.h: launch attributes, the tags of cuLaunchKernelEx's last argument, function attributes and a cache mode.
_CLUSTER_DIMENSION, _CLUSTER_POLICY, _SPREAD, _PROGRAMMATIC_SERIALIZATION = 4, 5, 1, 6
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0
_STATIC_SHARED_BYTES, _NUM_REGS, _MAX_DYNAMIC_SHARED_BYTES, _PREFER_SHARED = 1, 4, 8, 1

_Extra = c_void_p * 5
_Nesting = list[tuple[int, "_Nesting"]]


@functools.cache
def driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int, doing: str) -> None:
    if status:
        text = ctypes.c_char_p()
        driver().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA error {status} while {doing}: {(text.value or b'unknown error').decode()}")


def _adopt_context(index: int) -> bool:
    """Give this thread the device's primary context, and say so, if it has none. A new thread has none."""
    context, device, doing = c_void_p(), c_int(), "finding a context"
    _check(driver().cuCtxGetCurrent(byref(context)), doing)
    if context:
        return False
    _check(driver().cuDeviceGet(byref(device), index), doing)
    _check(driver().cuDevicePrimaryCtxRetain(byref(context), device), doing)
    _check(driver().cuCtxSetCurrent(context), doing)
    return True


def _nesting(types: tuple[Any, ...]) -> _Nesting:
    """Where a tuple has tuples, from the last."""
    return [(at, _nesting(each)) for at, each in enumerate(types) if isinstance(each, tuple)][::-1]


def _flatten(values: Sequence[Any], nesting: _Nesting) -> list[Any]:
    flat = list(values)
    for at, inner in nesting:
        flat[at : at + 1] = _flatten(flat[at], inner) if inner else flat[at]
    return flat


def _size_formats(size_types: tuple[Any, ...]) -> str:
    return "".join(_FORMATS[each.partition(":")[0]] for each in _flatten(size_types, _nesting(size_types)))


def can_launch(kernel: Any, pointers: int, size_types: tuple[Any, ...]) -> bool:
    """Whether the kernel takes just what `CudaLaunch` passes. An instrumented one, or a later Triton's, may not."""
    metadata = kernel.metadata
    profiled = getattr(metadata, "profile_scratch_size", 0)
    if profiled or "cubin" not in kernel.asm or metadata.shared > _MOST_SHARED_MEMORY:
        return False
    if "ptx" not in kernel.asm:  # TRITON_STORE_BINARY_ONLY is set.
        return compat.is_known()
    head = kernel.asm["ptx"].partition(f".entry {kernel.name}(")[2].partition(")")[0]
    ours = "P" * pointers + _size_formats(size_types) + "P" * compat.implicit_pointers(metadata)
    return re.findall(r"\.param \.\D+(\d+)", head) == [str(8 * struct.calcsize(code)) for code in ours]


class CudaLaunch:
    """A kernel, loaded on the current device. A prepared launch is the bytes that hal/fastpath/runner.py describes."""

    def __init__(self, kernel: Any, pointers: int, size_types: tuple[Any, ...], cluster: int, target: Any) -> None:
        metadata, self._name, self._device = kernel.metadata, kernel.name, target.device.index
        self._function, self.registers = self._load(kernel, target.shared_memory)
        self.descriptor_bytes: int = metadata.global_scratch_size
        self.entry: int = ctypes.cast(driver().cuLaunchKernelEx, c_void_p).value or 0
        implicit = 8 * compat.implicit_pointers(metadata)
        # The grid's width, the rest of the header, room for the pointers, the sizes, and room for Triton's pointers.
        layout = struct.Struct(f"I{_HEADER_BYTES - 4}s{8 * pointers}x{_size_formats(size_types)}0P{implicit}x")
        self._pack, self._nesting = layout.pack, _nesting(size_types)
        self._Block, self._parameter_bytes = ctypes.c_char * layout.size, c_size_t(layout.size - _HEADER_BYTES)
        self._put_pointers = struct.Struct(f"{pointers}P").pack_into
        self._descriptors_at = self._parameter_bytes.value - implicit if self.descriptor_bytes else 0
        settings = [(_PROGRAMMATIC_SERIALIZATION, 1, 0, 0)] * bool(metadata.launch_pdl)
        settings += [(_CLUSTER_DIMENSION, cluster, 1, 1), (_CLUSTER_POLICY, _SPREAD, 0, 0)] * (cluster > 1)
        self._attributes = ctypes.create_string_buffer(b"".join(struct.pack("i4x3I52x", *each) for each in settings))
        shape = 0, 1, 1, 32 * metadata.num_warps, 1, 1, metadata.shared
        config = *shape, 0, ctypes.addressof(self._attributes), len(settings)
        self._header = struct.pack(LAUNCH_HEADER, *config, self._function.value, self._descriptors_at, DESCRIPTORS_AT)[
            4:
        ]

    def _load(self, kernel: Any, shared_memory: int) -> tuple[c_void_p, int]:
        """The function and its registers. Its module stays loaded for good, since a graph may hold it."""
        cuda, doing = driver(), f"loading {self._name}"
        module, function, registers, static = c_void_p(), c_void_p(), c_int(), c_int()
        _adopt_context(self._device)
        _check(cuda.cuModuleLoadData(byref(module), kernel.asm["cubin"]), doing)
        _check(cuda.cuModuleGetFunction(byref(function), module, self._name.encode()), doing)
        _check(cuda.cuFuncGetAttribute(byref(registers), _NUM_REGS, function), doing)
        if kernel.metadata.shared > _DEFAULT_SHARED_MEMORY:
            _check(cuda.cuFuncGetAttribute(byref(static), _STATIC_SHARED_BYTES, function), doing)
            _check(cuda.cuFuncSetCacheConfig(function, _PREFER_SHARED), doing)
            most = min(shared_memory, _MOST_SHARED_MEMORY) - static.value
            _check(cuda.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_BYTES, most), doing)
        return function, registers.value

    def prepare(self, programs: int, *sizes: Any) -> bytes:
        return self._pack(programs, self._header, *_flatten(sizes, self._nesting))

    def start(self, prepared: bytes, pointers: Sequence[int]) -> None:
        block = self._Block.from_buffer_copy(prepared)
        struct.pack_into("P", block, _STREAM_AT, torch._C._cuda_getCurrentRawStream(self._device))
        self._put_pointers(block, _HEADER_BYTES, *pointers)
        if self._descriptors_at:
            struct.pack_into("P", block, _HEADER_BYTES + self._descriptors_at, pointers[-1] + DESCRIPTORS_AT)
        parameters, size = ctypes.addressof(block) + _HEADER_BYTES, ctypes.addressof(self._parameter_bytes)
        arguments = block, self._function, None, _Extra(_BUFFER_POINTER, parameters, _BUFFER_SIZE, size, _END)
        if status := driver().cuLaunchKernelEx(*arguments):
            retried = driver().cuLaunchKernelEx(*arguments) if _adopt_context(self._device) else status
            _check(retried, f"launching {self._name}")
