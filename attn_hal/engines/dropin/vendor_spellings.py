"""Where a vendor's package and attn_hal mean different things by one call."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from attn_hal import flash_mla
from attn_hal.hal.formats import V32, format_of
from attn_hal.hal.resolver import obstacle_of

_HALF = torch.bfloat16, torch.float16
_DESCALES = "q_descale", "k_descale", "v_descale"
_DECODE = "q", "k_cache", "block_table", "cache_seqlens", "head_dim_v", "tile_scheduler_metadata", "num_splits"
_PLACEHOLDER_SHAPE = 1, 8
# The functions that make tensor plans for each of FlashMLA's decodes, in the order to look for them.
_PLANNERS = {
    "flash_mla_with_kvcache": ("get_mla_decoding_metadata", "get_mla_metadata"),
    "flash_mla_with_kvcache_fp8": ("get_mla_metadata_dense_fp8",),
    "flash_mla_with_kvcache_quantization": ("get_mla_decoding_metadata_dense_fp8", "get_mla_metadata"),
}


@functools.wraps(flash_mla.flash_mla_sparse_fwd)
def flash_mla_sparse_fwd_base2(*args: Any, return_log2_lse: bool = True, **kwargs: Any) -> Any:
    """sgl-kernel's sparse prefill returns its LSE and largest logit in base 2."""
    return flash_mla.flash_mla_sparse_fwd(*args, return_log2_lse=return_log2_lse, **kwargs)


def get_mla_decoding_metadata(*args: Any, use_legacy: bool = True, **kwargs: Any) -> tuple[Any, Any]:
    """sgl-flash-mla's name for the tensor style of metadata. `use_legacy` only picks one of its builds."""
    return flash_mla.get_mla_metadata(*args, **kwargs)


def _is_v4_on_gpu(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a decode has a second cache, or tokens in a later format than V3.2's."""
    q, cache = args[0] if args else kwargs.get("q"), args[1] if len(args) > 1 else kwargs.get("k_cache")
    if not (isinstance(q, Tensor) and isinstance(cache, Tensor) and q.dim() == cache.dim() == 4) or q.is_cpu:
        return False
    extra = kwargs.get("extra_k_cache", args[12] if len(args) > 12 else None)
    packed = format_of(cache, q.shape[-1])
    return (isinstance(extra, Tensor) and extra.dim() == 4) or (packed is not None and packed.name != V32.name)


@functools.cache
def _has_hopper_kernels(device: torch.device) -> bool:
    if obstacle_of("triton", device):
        return False
    from attn_hal.fallbacks.triton.target import target_of  # It needs Triton.

    return target_of(device).gluon


@torch.compiler.assume_constant_result  # The compiler would trace through the cache.
def _is_other_accelerator(device: torch.device) -> bool:
    return device.type != "cpu" and not _has_hopper_kernels(device)


def _is_off_hopper(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """There our top-k is the portable one, and DeepGEMM as a provider would plan again in each layer."""
    for each in (*args, *kwargs.values()):
        if isinstance(each, Tensor):
            return _is_other_accelerator(each.device)
    return False


def left_to_the_package(name: str) -> Callable[[tuple[Any, ...], dict[str, Any]], bool] | None:
    """Whether a call of this function could be slower through us, which only the device and the format decide."""
    if name == "flash_mla_with_kvcache":
        return _is_v4_on_gpu
    return _is_off_hopper if "topk" in name or "logits" in name else None


def without_idle_descales(
    args: tuple[Any, ...], kwargs: dict[str, Any], position: int
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """FA3 reads descales only for FP8, and SGLang passes a checkpoint's scales with a 16-bit cache too.

    `position` is that of `q_descale` among the arguments.
    """
    given = args[position : position + 3]
    for descale in (*given, kwargs.get("q_descale"), kwargs.get("k_descale"), kwargs.get("v_descale")):
        if descale is not None:
            break
    else:
        return args, kwargs
    q = args[0] if args else kwargs.get("q")
    v = args[2] if len(args) > 2 else kwargs.get("v_cache", kwargs.get("v"))
    if getattr(v, "dtype", None) not in _HALF or (q is not None and getattr(q, "dtype", None) not in _HALF):
        return args, kwargs
    others = {name: value for name, value in kwargs.items() if name not in _DESCALES}
    return (*args[:position], *[None] * len(given), *args[position + 3 :]), others


def with_own_plan(module: ModuleType, name: str) -> Callable[..., Any]:
    """A real package's function. Its MLA decodes get a plan of its own in place of our placeholder."""
    function: Callable[..., Any] = getattr(module, name)
    if name not in _PLANNERS:
        return function

    def planned(*args: Any, **kwargs: Any) -> Any:
        named = dict(zip(_DECODE, args, strict=False)) | kwargs
        rest, given = args[len(_DECODE) :], named.get("tile_scheduler_metadata")
        if isinstance(given, flash_mla.FlashMLASchedMeta):
            plan = module.get_mla_metadata()
        elif isinstance(given, Tensor) and given.shape == _PLACEHOLDER_SHAPE:
            planner = next(getattr(module, each) for each in _PLANNERS[name] if hasattr(module, each))
            plan = planner(*_plan_sizes(named, rest))
        else:
            return function(*args, **kwargs)
        named["tile_scheduler_metadata"], named["num_splits"] = plan
        by_position = [named.pop(each) for each in _DECODE[: len(args)]]
        return function(*by_position, *rest, **named)

    return planned


def _plan_sizes(named: dict[str, Any], rest: tuple[Any, ...]) -> tuple[Any, ...]:
    (_, queries, heads, _), cache = named["q"].shape, named["k_cache"]
    dense = named["cache_seqlens"], queries * heads // cache.shape[2], cache.shape[2]
    # Releases differ in where `indices` comes, but it is the first such tensor in all.
    candidates = (each for each in (named.get("indices"), *rest) if isinstance(each, Tensor))
    indices = next((each for each in candidates if each.dim() == 3 and each.dtype == torch.int32), None)
    return dense if indices is None else (*dense, heads, cache.element_size() == 1, indices.shape[-1])
