"""A real build of FlashAttention 2 or 3 has what we lack, backward kernels and dropout, so such calls go to it."""

import functools
import operator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from attn_hal.hal.ops import Op
from attn_hal.hal.policy import current
from attn_hal.hal.settings import device_info

_modules: dict[int, ModuleType] = {}


def real_function(version: int, name: str, q: Any, v: Any, softcap: Any) -> Any:
    """The package's own function, if it is installed, allowed, and has kernels for such a call. Otherwise None."""
    if not (isinstance(q, Tensor) and isinstance(v, Tensor) and q.dim() and v.dim() and q.dtype == v.dtype):
        return None
    layer = version, q.device, q.dtype, operator.index(q.shape[-1]), operator.index(v.shape[-1])
    # The compiler may hold softcap as a symbol, on which it can branch but which it can't pass as a constant.
    serves = _serves(*layer, False) and (not softcap or _serves(*layer, True))
    return getattr(_modules[version], name) if serves else None


@torch.compiler.assume_constant_result
def _serves(version: int, device: torch.device, dtype: torch.dtype, dim: int, dim_v: int, softcap: bool) -> bool:
    policy, info = current.get(), device_info(device)
    named = policy.named(Op.VARLEN)
    if (named and "flash_attn" not in named) or "flash_attn" in policy.disabled:
        return False
    if policy.explaining or policy.batch_invariant or dtype not in (torch.bfloat16, torch.float16):
        return False
    sizes = dim == dim_v <= 256 or (version == 3 and (dim, dim_v) == (192, 128) and info.family == "sm90")
    # FA2 pads a head size itself, and ignores softcap outside CUDA.
    if not sizes or (dim % 8 if version == 3 else softcap and info.kind != "cuda"):
        return False
    if (module := _open(version, info)) is not None:
        _modules[version] = module
    return module is not None


@functools.cache
def _open(version: int, info: Any) -> ModuleType | None:
    from attn_hal.adapters import packages
    from attn_hal.adapters.flash_attn import FlashAttnProvider

    route = next(route for route in FlashAttnProvider.routes if route.label == f"FA{version}")
    if info.family not in route.families:
        return None
    try:
        module = route(info).module
        return packages.load("flash_attn.flash_attn_interface") if version == 2 else module
    except packages.Unusable:
        return None
