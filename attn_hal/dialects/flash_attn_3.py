"""FlashAttention 3, the module `flash_attn_interface`."""

import math
from typing import Any

import torch
from torch import Tensor

from attn_hal.dialects.arguments import Window, length_hint, lengths_or_length, split_heads, window_sides
from attn_hal.dialects.real_builds import real_function
from attn_hal.hal.dispatch import dispatch
from attn_hal.hal.gradients import dispatch_with_gradients, needs_gradients
from attn_hal.hal.ops import Op, Request
from attn_hal.hal.tensors import FP8_DTYPES


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None = None, causal: bool = False, qv: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None, v_descale: Tensor | None = None,
    window_size: Window = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0, num_splits: int = 1,
    pack_gqa: bool | None = None, deterministic: bool = False, sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """Attention over a batch of (B, S, H, D). Returns the output, or `(out, lse)` with `return_attn_probs`."""
    options = softmax_scale, causal, qv, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap
    request = _request(q, k, v, *options, num_splits, return_attn_probs)
    if (training := needs_gradients(request)) and (real := _real("flash_attn_func", request)):
        return real(q, k, v, *options, num_splits, pack_gqa, deterministic, sm_margin, return_attn_probs)
    return _attend(request, training)


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    seqused_q: Tensor | None = None, seqused_k: Tensor | None = None, softmax_scale: float | None = None,
    causal: bool = False, qv: Tensor | None = None, q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, window_size: Window = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0,
    num_splits: int = 1, pack_gqa: bool | None = None, deterministic: bool = False, sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """As `flash_attn_func`, for sequences laid end to end."""
    options = softmax_scale, causal, qv, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap
    request = _request(
        q, k, v, *options, num_splits, return_attn_probs, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=length_hint(max_seqlen_q), max_seqlen_k=length_hint(max_seqlen_k), seqused_q=seqused_q,
        seqused_k=seqused_k,
    )  # fmt: skip
    if (training := needs_gradients(request)) and (real := _real("flash_attn_varlen_func", request)):
        lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k
        return real(q, k, v, *lengths, *options, num_splits, pack_gqa, deterministic, sm_margin, return_attn_probs)
    return _attend(request, training)


def flash_attn_qkvpacked_func(
    qkv: Tensor, softmax_scale: float | None = None, causal: bool = False, q_descale: Tensor | None = None,
    k_descale: Tensor | None = None, v_descale: Tensor | None = None, window_size: Window = (-1, -1),
    attention_chunk: int = 0, softcap: float = 0.0, deterministic: bool = False, num_heads_q: int | None = None,
    sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_func` on (B, S, 3, H, D), or on (B, S, H + 2 * Hk, D) with `num_heads_q`."""
    q, k, v = split_heads(qkv, num_heads_q)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap,
        deterministic=deterministic, sm_margin=sm_margin, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    qv: Tensor | None = None, rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None, cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None, page_table: Tensor | None = None, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None, max_seqlen_q: int | None = None, rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None, v_descale: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: Window = (-1, -1), attention_chunk: int = 0,
    softcap: float = 0.0, rotary_interleaved: bool = True, scheduler_metadata: Tensor | None = None,
    num_splits: int = 0, pack_gqa: bool | None = None, sm_margin: int = 0, return_softmax_lse: bool = False,
) -> Any:  # fmt: skip
    """Attend to a dense or paged cache, after appending `k` and `v` to it.

    Returns the output, or with `return_softmax_lse` out, lse and two empty tensors in the place of FA3's scratch.
    """
    request = _request(
        q, k_cache, v_cache, softmax_scale, causal, qv, q_descale, k_descale, v_descale, window_size, attention_chunk,
        softcap, num_splits, return_softmax_lse, Op.KVCACHE, k_new=k, v_new=v,
        cu_seqlens_k_new=None if k is None and v is None else cu_seqlens_k_new, rotary_cos=rotary_cos,
        rotary_sin=rotary_sin, rotary_interleaved=rotary_interleaved,
        rotary_seqlens=None if rotary_cos is None else rotary_seqlens, cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad, page_table=page_table, cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=length_hint(max_seqlen_q), **lengths_or_length(cache_seqlens),
    )  # fmt: skip
    result = _attend(request, needs_gradients(request))
    return (*result, result[1].new_empty(0), result[1].new_empty(0)) if return_softmax_lse else result


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merge (splits, B, S, H, D) outputs by their (splits, B, S, H) LSEs. An infinite LSE marks an empty part."""
    if out_partial.dim() != 5 or lse_partial.shape != out_partial.shape[:-1]:
        raise ValueError(
            f"out_partial and lse_partial have shapes {tuple(out_partial.shape)} and {tuple(lse_partial.shape)}, "
            "expected (splits, batch, queries, heads, dim) and the first four of those"
        )
    if out is not None and out.shape != out_partial.shape[1:]:
        raise ValueError(f"out has shape {tuple(out.shape)}, expected {tuple(out_partial.shape[1:])}")
    empty = lse_partial.isinf()
    lse = lse_partial.float().masked_fill(empty, -math.inf).logsumexp(0)
    parts = (out_partial * (lse_partial - lse).exp()[..., None]).masked_fill(empty[..., None], 0)
    return parts.sum(0).to(out_dtype or out_partial.dtype) if out is None else out.copy_(parts.sum(0)), lse


def _request(
    q: Any, k: Any, v: Any, scale: Any, causal: Any, qv: Any, q_descale: Any, k_descale: Any, v_descale: Any,
    window_size: Any, chunk: Any, softcap: Any, num_splits: Any, lse: Any, op: Op = Op.VARLEN, **others: Any,
) -> Request:  # fmt: skip
    if getattr(v, "dtype", None) in FP8_DTYPES:  # FA3 reads descales for nothing else.
        others.update(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    left, right = window_sides(window_size)
    return Request(
        q, k, v, op=op, qv=qv, softmax_scale=scale, causal=causal, window_left=left, window_right=right,
        attention_chunk=0 if chunk is None else chunk, softcap=0.0 if softcap is None else softcap,
        num_splits=0 if num_splits is None else num_splits, return_lse=bool(lse), **others,
    )  # fmt: skip


def _real(name: str, request: Request) -> Any:
    """FA3's backward pass has no chunks, and leaves qv out."""
    if request.qv is None and not request.attention_chunk:
        return real_function(3, name, request.q, request.v, request.softcap)
    return None


def _attend(request: Request, training: bool) -> Any:
    result = dispatch_with_gradients(request) if training else dispatch(request)
    return result if request.return_lse else result[0]
