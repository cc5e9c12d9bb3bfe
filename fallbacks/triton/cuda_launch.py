"""Launches a kernel that Triton 3.6 compiled for CUDA, with as little host work in each call as possible.

Triton's launcher converts every argument in every call, and an attention kernel has eighty. All but the pointers are
the same from call to call, so they are packed once and handed to the driver as one block.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Sequence
from typing import Any

# A kernel that builds descriptors for the bulk copy engine keeps them here in the call's scratch memory, which is the
# last of its pointers.
DESCRIPTORS_AT = 128

_FORMATS = {"i32": "i", "i64": "q", "fp32": "f"}
# From cuda.h.
_CLUSTER_DIMENSION, _CLUSTER_POLICY, _SPREAD, _DEPENDENT_LAUNCH = 4, 5, 1, 6
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_memory", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_char_p),
        ("attribute_count", ctypes.c_uint),
    )


@functools.cache
def _driver_launch() -> Any:
    return ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx


def _flat(values: Any) -> list[Any]:
    return [leaf for value in values for leaf in _flat(value)] if isinstance(values, tuple) else [values]


def parameter_format(types: Sequence[Any]) -> str:
    """The `struct` format of a kernel's parameters. Triton adds two pointers: to descriptors, and for its profiler."""
    spellings = [leaf.partition(":")[0] for leaf in _flat(tuple(types)) if isinstance(leaf, str)]
    return "".join(_FORMATS.get(spelling, "P") for spelling in spellings) + "PP"


class CudaLaunch:
    def __init__(self, kernel: Any, types: Sequence[Any], dependent: bool, cluster: int) -> None:
        self.kernel, self.types, self._dependent, self._cluster = kernel, types, dependent, cluster
        self.describes = kernel.metadata.global_scratch_size > 0
        # The C function behind Triton's launcher, whose wrapper would want a global allocator for the descriptors.
        self._bare, self._metadata = kernel.run.launch, (kernel.metadata.num_warps, cluster, kernel.metadata.shared)

    def __call__(self, programs: int, stream: int, *arguments: Any) -> None:
        descriptors = arguments[0][-1] + DESCRIPTORS_AT if self.describes else None
        self._bare(
            programs // self._cluster, 1, 1, stream, self.kernel.function, 0, self._dependent, descriptors, None,
            self._metadata, None, None, None, *arguments,
        )  # fmt: skip

    def config(self, programs: int) -> _Config:
        warps, cluster, shared_memory = self._metadata
        settings = [(_DEPENDENT_LAUNCH, 1, 0, 0)] * self._dependent
        settings += [(_CLUSTER_DIMENSION, cluster, 1, 1), (_CLUSTER_POLICY, _SPREAD, 0, 0)] * (cluster > 1)
        attributes = b"".join(struct.pack("i4x3I52x", *setting) for setting in settings)
        return _Config((programs, 1, 1), (32 * warps, 1, 1), shared_memory, None, attributes, len(settings))


class PackedLaunch:
    """A launch of a kernel of (pointers, sizes, facts) with its sizes fixed."""

    def __init__(self, launch: CudaLaunch, programs: int, sizes: Any) -> None:
        self._launch, self._programs, self._sizes = launch, programs, sizes
        count, layout = len(launch.types[0]), struct.Struct(parameter_format(launch.types))
        self._template = layout.pack(*[0] * count, *_flat(sizes), 0, 0)
        self._block = ctypes.create_string_buffer(self._template, layout.size)
        self._size, self._config, self._lock = ctypes.c_size_t(layout.size), launch.config(programs), threading.Lock()
        extra = (ctypes.c_void_p * 5)(
            _BUFFER_POINTER, ctypes.addressof(self._block), _BUFFER_SIZE, ctypes.addressof(self._size), _END
        )
        self._launch_block = functools.partial(
            _driver_launch(), ctypes.byref(self._config), ctypes.c_void_p(launch.kernel.function), None, extra
        )
        self._put_pointers, self._descriptors_at = struct.Struct(f"{count}P").pack_into, layout.size - 16

    def __call__(self, stream: int, pointers: tuple[int, ...]) -> None:
        with self._lock:
            self._put_pointers(self._block, 0, *pointers)
            if self._launch.describes:
                struct.pack_into("P", self._block, self._descriptors_at, pointers[-1] + DESCRIPTORS_AT)
            self._config.stream = stream
            refused = self._launch_block()
        if refused:  # Triton's launcher gives a new thread its context, and words any other error.
            self._launch(self._programs, stream, pointers, self._sizes, None)

    def packed(self) -> bytes:
        """The same launch for the fast path."""
        descriptors_at = self._descriptors_at * self._launch.describes
        rest = struct.pack("PII", self._launch.kernel.function, descriptors_at, DESCRIPTORS_AT)
        return bytes(self._config) + rest + self._template


def launch_address() -> int:
    return ctypes.cast(_driver_launch(), ctypes.c_void_p).value or 0
