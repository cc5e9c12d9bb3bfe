"""Loads the compiled kernels, and finds torch's threads for them."""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attn_hal.fallbacks.native import abi
from attn_hal.hal.torch_symbols import torch_symbol

PATH = Path(__file__).with_name("kernels.cpu.so")
_REBUILD = (
    "reinstall attn-hal with a C++17 compiler on PATH, or in a checkout run `python setup.py build_ext --inplace`"
)


@dataclass(frozen=True)
class Library:
    isa: str
    pool: abi.Pool
    attend: Callable[[bytes], int]
    merge_states: Callable[[bytes], None]
    logits: Callable[[Any], int]
    topk: Callable[[Any], int]
    gather: Callable[[Any], int]
    attend_address: int | None = None  # For the fast path.


@functools.cache
def load(path: Path, isa_cap: str | None) -> Library | str:
    """The kernels for the best instruction set up to the cap, or why there are none."""
    if not path.exists():
        return f"its C++ kernels were not built (no compiler, or it failed): {_REBUILD}"
    try:
        library = ctypes.CDLL(str(path))
        fingerprint, best_isa = library.attn_hal_abi, library.attn_hal_best_isa
        attend, merge_states = library.attn_hal_attend, library.attn_hal_merge_states
    except (OSError, AttributeError) as error:
        return f"its C++ kernels failed to load ({error}): {_REBUILD}"
    fingerprint.restype = best_isa.restype = attend.restype = ctypes.c_int64
    merge_states.restype = None
    if fingerprint() != abi.FINGERPRINT:
        return f"its C++ kernels were built from another version of attn-hal: {_REBUILD}"
    isa = abi.ISAS[best_isa(ctypes.c_int64(abi.ISAS.index(isa_cap or "amx")))]
    # torch exports the first from 2.10. Before that, its OpenMP runtime serves.
    pool = abi.Pool(torch_symbol("torch_parallel_for"), torch_symbol("GOMP_parallel"))
    sparse = library.attn_hal_logits, library.attn_hal_topk, library.attn_hal_gather
    return Library(isa, pool, attend, merge_states, *sparse, ctypes.cast(attend, ctypes.c_void_p).value)
