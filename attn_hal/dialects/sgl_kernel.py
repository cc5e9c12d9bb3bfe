"""`sgl_kernel.flash_attn`, which is FlashAttention 3 as SGLang calls it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attn_hal.dialects.arguments import Window, length_hint, window_sides
from attn_hal.hal.dispatch import dispatch
from attn_hal.hal.ops import Op, Request

_KVCACHE, _VARLEN = Op.KVCACHE, Op.VARLEN  # Reading an enum's member is slow.


def flash_attn_with_kvcache(
    q: Tensor | None,
    k_cache: Tensor | None,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int | None = None,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    score_mod: Callable[..., Any] | None = None,
    aux_tensors: Sequence[Tensor] | None = None,
    ver: int = 3,
    *,
    only_qv: bool = False,
    out: Tensor | None = None,
    max_seqlen_k: int | None = None,
    mask_mod: Callable[..., Any] | None = None,
    alibi_slopes: Tensor | None = None,
    mm_prefix_range: Tensor | None = None,
    mm_prefix_clamp_sliding_window: bool = False,
) -> Any:
    """Attend to a dense or paged KV cache, after appending `k` and `v` to it in place if they are given.

    Returns the output, or `(out, lse)` with `return_softmax_lse`.
    """
    if only_qv or q is None:
        _check_only_qv(only_qv, qv)
        q = k_cache = k = None
    lengths: Any = cache_seqlens
    length = None
    if type(lengths) is not Tensor and not isinstance(lengths, (Tensor, list, tuple)):
        lengths, length = None, lengths
    left, right = window_sides(window_size)
    request = Request(
        q, k_cache, v_cache, op=_KVCACHE, qv=qv, out=out, return_lse=bool(return_softmax_lse),
        page_table=page_table, seqused_k=lengths, uniform_seqlen_k=length, cu_seqlens_q=cu_seqlens_q,
        cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad,
        k_new=k, v_new=v, cu_seqlens_k_new=None if k is None and v is None else cu_seqlens_k_new,
        rotary_cos=rotary_cos, rotary_sin=rotary_sin, rotary_interleaved=rotary_interleaved,
        rotary_seqlens=None if rotary_cos is None else rotary_seqlens,
        q_descale=q_descale, k_descale=k_descale, v_descale=v_descale,
        softmax_scale=softmax_scale, softcap=0.0 if softcap is None else softcap, sinks=sinks,
        alibi_slopes=alibi_slopes, mm_prefix_range=mm_prefix_range,
        mm_prefix_clamp_sliding_window=mm_prefix_clamp_sliding_window,
        causal=causal, window_left=left, window_right=right,
        attention_chunk=0 if attention_chunk is None else attention_chunk,
        max_seqlen_q=length_hint(max_seqlen_q), max_seqlen_k=length_hint(max_seqlen_k),
        num_splits=0 if num_splits is None else num_splits,
        score_mod=score_mod, mask_mod=mask_mod, aux_tensors=tuple(aux_tensors) if aux_tensors else None,
    )  # fmt: skip
    result = dispatch(request)
    return result if return_softmax_lse else result[0]


def flash_attn_varlen_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    score_mod: Callable[..., Any] | None = None,
    aux_tensors: Sequence[Tensor] | None = None,
    ver: int = 3,
    *,
    only_qv: bool = False,
    out: Tensor | None = None,
    mask_mod: Callable[..., Any] | None = None,
    scheduler_metadata: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    mm_prefix_range: Tensor | None = None,
    mm_prefix_clamp_sliding_window: bool = False,
) -> Any:
    """Attend within each of a batch of sequences, laid end to end between their offsets.

    Returns the output, or `(out, lse)` with `return_softmax_lse`.
    """
    if only_qv or q is None:
        _check_only_qv(only_qv, qv)
        q = k = None
    left, right = window_sides(window_size)
    request = Request(
        q, k, v, op=_VARLEN, qv=qv, out=out, return_lse=bool(return_softmax_lse),
        cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, seqused_q=seqused_q, seqused_k=seqused_k,
        page_table=page_table, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale,
        softmax_scale=softmax_scale, softcap=0.0 if softcap is None else softcap, sinks=sinks,
        alibi_slopes=alibi_slopes, mm_prefix_range=mm_prefix_range,
        mm_prefix_clamp_sliding_window=mm_prefix_clamp_sliding_window,
        causal=causal, window_left=left, window_right=right,
        attention_chunk=0 if attention_chunk is None else attention_chunk,
        max_seqlen_q=length_hint(max_seqlen_q), max_seqlen_k=length_hint(max_seqlen_k),
        num_splits=0 if num_splits is None else num_splits,
        score_mod=score_mod, mask_mod=mask_mod, aux_tensors=tuple(aux_tensors) if aux_tensors else None,
    )  # fmt: skip
    result = dispatch(request)
    return result if return_softmax_lse else result[0]


def is_fa3_supported(device: torch.device | str | int | None = None) -> bool:
    """Always True: some provider serves every device."""
    return True


def get_scheduler_metadata(*args: Any, **kwargs: Any) -> None:
    """None, which is a valid `scheduler_metadata`: every provider plans inside the call."""


def _check_only_qv(only_qv: bool, qv: Tensor | None) -> None:
    if not only_qv:
        raise TypeError("q is None, expected a tensor unless only_qv is True")
    if qv is None:
        raise ValueError("qv is None, expected a tensor when only_qv is True")
