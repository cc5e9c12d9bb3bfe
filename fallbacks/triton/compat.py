"""What differs between Triton's releases. Nothing else looks at a version."""

import re
from typing import Any

import triton

OLDEST = (3, 4)
OLDEST_FOR_HOPPER = (3, 6)
# A later release is used too, and its Hopper kernels once they have passed a trial.
NEWEST_KNOWN = (3, 9)


def release() -> tuple[int, int]:
    major, minor = re.findall(r"\d+", triton.__version__)[:2]
    return int(major), int(minor)


def is_known() -> bool:
    return release() <= NEWEST_KNOWN


def spelled(release: tuple[int, int]) -> str:
    return "{}.{}".format(*release)


def can_stop_hoisting() -> bool:
    """Whether `tl.range` takes `disable_licm`."""
    return release() >= (3, 5)


def is_gluon(function: Any) -> bool:
    return release() >= OLDEST_FOR_HOPPER and function.is_gluon()


def source_type(function: Any) -> Any:
    """What `triton.compile` takes this function in."""
    if not is_gluon(function):
        return triton.compiler.ASTSource
    from triton.experimental.gluon._runtime import GluonASTSource

    return GluonASTSource


def implicit_pointers(metadata: Any) -> int:
    """Triton ends a CUDA kernel's parameters with a pointer to TMA descriptors and, from 3.5, one for its profiler."""
    return sum(name.endswith("_scratch_size") for name in metadata._fields)


def gluon_spellings() -> tuple[Any, Any, Any, Any]:
    """The barrier among a partition's warps, the copy by threads, the copy by TMA, and a buffer's change of type."""
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

    def spelled_as(owner: Any, new: str, old: str) -> Any:
        return getattr(owner, new, None) or getattr(owner, old)

    return (
        spelled_as(gl, "barrier", "thread_barrier"),
        spelled_as(async_copy, "async_load", "async_copy_global_to_shared"),
        spelled_as(tma, "async_load", "async_copy_global_to_shared"),
        spelled_as(gl.shared_memory_descriptor, "reinterpret", "_reinterpret"),
    )
