"""FlashMLA, as DeepSeek, SGLang, vLLM and Hygon spell it."""

import math
from typing import Any

import torch
from torch import Tensor

from attn_hal.dialects.arguments import require_tensor
from attn_hal.hal.dispatch import dispatch
from attn_hal.hal.errors import UnsupportedError
from attn_hal.hal.formats import BYTE_DTYPES, FORMATS, LEGACY, CacheFormat, format_of
from attn_hal.hal.ops import Op, Request
from attn_hal.hal.tensors import FLOAT_DTYPES, FP8_DTYPES

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "flash_mla_with_kvcache_fp8",
    "flash_mla_with_kvcache_quantization",
    "get_mla_metadata",
    "get_mla_metadata_dense_fp8",
    "pack_fp8_cache",
    "unpack_fp8_cache",
]

_MLA, _SPARSE_DECODE, _SPARSE_PREFILL = Op.MLA, Op.SPARSE_DECODE, Op.SPARSE_PREFILL
# What follows the ninth argument in DeepSeek's order, and then in vLLM's and in sgl-flash-mla's.
_DEEPSEEK = (
    "is_fp8_kvcache", "indices", "attn_sink", "extra_k_cache", "extra_indices_in_kvcache", "topk_length",
    "extra_topk_length",
)  # fmt: skip
_VLLM = (*_DEEPSEEK, "out", "enable_batch_invariant")
_SGL = (*_DEEPSEEK, "enable_batch_invariant", "use_legacy", "kv_format", "descale_q", "descale_k")
_FP8_NAMES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
    **{str(dtype).removeprefix("torch.").replace("float8", "fp8"): dtype for dtype in FP8_DTYPES},
}


class FlashMLASchedMeta:
    """The object style of metadata. Callers may store anything on it; no provider reads it."""

    def __init__(self, tile_scheduler_metadata: Tensor | None = None, num_splits: Tensor | None = None) -> None:
        self.tile_scheduler_metadata = tile_scheduler_metadata
        self.num_splits = num_splits


def get_mla_metadata(
    cache_seqlens: Tensor | None = None,
    num_q_tokens_per_head_k: int | None = None,
    num_heads_k: int | None = None,
    num_heads_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
) -> tuple[Any, Any]:
    """Placeholders of the shapes that callers copy into graph buffers: (1, 8) and (B + 1,), or an object and None.

    A copied plan may be stale or made for another token count, so every provider plans inside the call instead.
    """
    if cache_seqlens is None:
        return FlashMLASchedMeta(), None
    require_tensor("cache_seqlens", cache_seqlens)
    if cache_seqlens.dim() != 1:
        raise ValueError(f"cache_seqlens has shape {tuple(cache_seqlens.shape)}, expected (batch,)")
    zeros = cache_seqlens.new_zeros
    return zeros((1, 8), dtype=torch.int32), zeros(cache_seqlens.shape[0] + 1, dtype=torch.int32)


def get_mla_metadata_dense_fp8(
    cache_seqlens: Tensor, num_q_tokens_per_head_k: int, num_heads_k: int
) -> tuple[Any, Any]:
    """vLLM's name for the metadata of `flash_mla_with_kvcache_fp8`."""
    return get_mla_metadata(cache_seqlens, num_q_tokens_per_head_k, num_heads_k)


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Any = None,
    descale_k: Any = None,
    is_fp8_kvcache: Any = False,
    indices: Tensor | None = None,
    *more: Any,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
    kv_format: str | None = None,
    enable_batch_invariant: bool = False,
    use_legacy: bool = False,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    **extra: Any,
) -> tuple[Tensor, Tensor]:
    """Attend to a paged latent cache whose first `head_dim_v` columns are V, or with `indices` to chosen slots of it.

    It also takes DeepSeek's order, which goes on `is_fp8_kvcache, indices, attn_sink`. Returns `(out, lse)`.
    """
    if more or type(descale_q) is bool or (descale_q is None and descale_k is not None and _is_int32(descale_k)):
        named = _in_deepseeks_order(descale_q, descale_k, is_fp8_kvcache, indices, *more)
        keywords = {
            "attn_sink": attn_sink, "topk_length": topk_length, "out": out, "kv_format": kv_format,
            "enable_batch_invariant": enable_batch_invariant, "use_legacy": use_legacy, "extra_k_cache": extra_k_cache,
            "extra_indices_in_kvcache": extra_indices_in_kvcache, "extra_topk_length": extra_topk_length,
        }  # fmt: skip
        return flash_mla_with_kvcache(
            q, k_cache, block_table, cache_seqlens, head_dim_v, None, None, softmax_scale, causal,
            **_given(named), **_given(keywords), **extra,
        )  # fmt: skip
    if type(is_fp8_kvcache) is not bool and isinstance(is_fp8_kvcache, Tensor):  # Asking Tensor is slow.
        raise TypeError("is_fp8_kvcache is a tensor, expected a bool")
    if extra:
        _refuse_extra("flash_mla_with_kvcache", extra)
    op = _MLA
    if indices is not None:
        op, block_table, cache_seqlens, causal = _SPARSE_DECODE, None, None, False
    request = Request(
        q, k_cache, None, op=op, head_dim_v=head_dim_v, out=out, empty_lse=math.inf, sinks_in_lse=False,
        page_table=block_table, seqused_k=cache_seqlens, indices=indices, topk_length=topk_length,
        kv_format=kv_format, q_descale=descale_q, k_descale=descale_k, softmax_scale=softmax_scale, causal=causal,
        sinks=attn_sink, batch_invariant=enable_batch_invariant, use_legacy=use_legacy, extra_k=extra_k_cache,
        extra_indices=extra_indices_in_kvcache, extra_topk_length=extra_topk_length,
    )  # fmt: skip
    result, lse = dispatch(request)
    return result, lse


def _is_int32(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.int32


def _in_deepseeks_order(*values: Any) -> dict[str, Any]:
    """The arguments from the tenth on, by name. The first four arrive under our names, and may be our defaults."""
    names = _SGL if len(values) > len(_DEEPSEEK) and type(values[len(_DEEPSEEK)]) is bool else _VLLM
    if len(values) > len(names) or isinstance(values[0], Tensor):
        raise TypeError(
            f"flash_mla_with_kvcache() got {9 + len(values)} positional arguments in no order that it knows"
        )
    named = dict(zip(names[1:], values[1:], strict=False))
    if named["indices"] is None and len(values) == 4:  # Then what stands in the thirteenth place was given by keyword.
        named["indices"], named["extra_k_cache"] = named["extra_k_cache"], None
    return named


def _given(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None and value is not False}


def flash_mla_with_kvcache_fp8(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """vLLM's spelling of dense MLA on an FP8 cache."""
    return flash_mla_with_kvcache(
        q, k_cache, block_table, cache_seqlens, head_dim_v, None, None, softmax_scale, causal, descale_q, descale_k
    )


def flash_mla_with_kvcache_quantization(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    k_scale: Tensor | None = None,
    kv_cache_dtype: str | torch.dtype | None = None,
    is_fp8_kvcache: bool = True,
) -> tuple[Tensor, Tensor]:
    """Hygon's spelling of dense MLA on an FP8 cache. `kv_cache_dtype` names the type of a cache of raw bytes."""
    if kv_cache_dtype not in (None, "auto") and isinstance(k_cache, Tensor):
        k_cache = _as_named_fp8(k_cache, kv_cache_dtype)
    return flash_mla_with_kvcache(
        q, k_cache, block_table, cache_seqlens, head_dim_v, None, None, softmax_scale, causal, None, k_scale
    )


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    *,
    out: Tensor | None = None,
    return_log2_lse: bool = False,
    **extra: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attend each query token to its own rows of `kv`. Returns `(out, max_logits, lse)`."""
    if extra:
        _refuse_extra("flash_mla_sparse_fwd", extra)
    request = Request(
        q, kv, None, op=_SPARSE_PREFILL, head_dim_v=d_v, out=out, indices=indices, topk_length=topk_length,
        softmax_scale=sm_scale, sinks=attn_sink, empty_lse=math.inf, sinks_in_lse=False, log2_lse=bool(return_log2_lse),
    )  # fmt: skip
    result, max_logits, lse = dispatch(request)
    return result, max_logits, lse


def pack_fp8_cache(kv: Tensor, kv_format: str = "V32", use_legacy: bool = False) -> Tensor:
    """Values as a cache in a packed format, by default (..., 576) as (..., 656) bytes."""
    require_tensor("kv", kv, FLOAT_DTYPES)
    packed = _named_format(kv_format, use_legacy)
    return packed.pack(_shaped("kv", kv, packed.dim, packed))


def unpack_fp8_cache(
    packed: Tensor, dtype: torch.dtype = torch.bfloat16, kv_format: str | None = None, use_legacy: bool = False
) -> Tensor:
    """A packed cache as values of `dtype`. Its width tells its format, as in sparse decode."""
    require_tensor("packed", packed, BYTE_DTYPES)
    by_width = format_of(packed, 0) if packed.dim() else None
    found = _named_format((by_width.name if by_width else "V32") if kv_format is None else kv_format, use_legacy)
    return found.unpack(_shaped("packed", packed, found.token_bytes, found), dtype)


def _named_format(name: str, legacy: bool) -> CacheFormat:
    if name not in tuple(FORMATS):
        raise ValueError(f"kv_format is {name!r}, expected one of: {', '.join(FORMATS)}")
    return LEGACY.get(FORMATS[name], FORMATS[name]) if legacy else FORMATS[name]


def _shaped(name: str, tensor: Tensor, width: int, packed: CacheFormat) -> Tensor:
    if packed.page_multiple and tensor.shape[2:] != (1, width):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, expected (pages, page size, 1, {width})")
    if tensor.shape[-1:] != (width,):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, expected (..., {width})")
    return tensor


def _refuse_extra(function: str, extra: dict[str, Any]) -> None:
    """Newer FlashMLA releases add keywords that engines pass as None. In prefill, `use_legacy` only picks a build."""
    for name, value in extra.items():
        if not name.startswith("extra_") and name not in ("kv_format", "use_legacy"):
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")
        if value is not None and name != "use_legacy":
            raise UnsupportedError(f"{name} is not supported by any provider: expected None")


def _as_named_fp8(k_cache: Tensor, name: Any) -> Tensor:
    dtype = name if name in FP8_DTYPES else _FP8_NAMES.get(name)
    if dtype is None:
        raise ValueError(f"kv_cache_dtype is {name!r}, expected None, 'auto' or one of: {', '.join(_FP8_NAMES)}")
    if k_cache.dtype in (torch.uint8, torch.int8):
        return k_cache.view(dtype)
    # Engines say "fp8_e4m3" for the fnuz type too, so only the exponent's width has to agree.
    same_family = ("e5m2" in str(k_cache.dtype)) == ("e5m2" in str(dtype))
    if k_cache.dtype not in FP8_DTYPES or not (same_family or name == "fp8"):
        raise ValueError(f"kv_cache_dtype is {name!r}, expected it to agree with k_cache, which is {k_cache.dtype}")
    return k_cache
