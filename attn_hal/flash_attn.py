"""In place of `sgl_kernel.flash_attn`: the same names, order and defaults. See docs/api.md for the rules."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from attn_hal.hal.dispatch import dispatch
from attn_hal.hal.request import Op

__all__ = ["flash_attn_varlen_func", "flash_attn_with_kvcache", "get_scheduler_metadata", "is_fa3_supported"]

_KVCACHE, _VARLEN = Op.KVCACHE, Op.VARLEN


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
    window_size: Sequence[int] = (-1, -1),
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
) -> Any:
    """Attend to a dense or paged KV cache, after appending `k` and `v` to it in place if they are given.

    Returns the output, or `(out, lse)` with `return_softmax_lse`.
    """
    if only_qv or q is None:
        _check_only_qv(only_qv, qv)
        q = k_cache = k = None
    if k is None and v is None:
        cu_seqlens_k_new = None
    if rotary_cos is None:
        rotary_seqlens = None
    lengths: Any = cache_seqlens
    uniform_length = None
    if type(lengths) is not Tensor and isinstance(lengths, Integral):
        lengths, uniform_length = None, int(lengths)
    try:
        left, right = window_size
    except (TypeError, ValueError):
        raise _bad_window(window_size) from None
    if (max_seqlen_q is not None and type(max_seqlen_q) is not int) or max_seqlen_k is not None:
        max_seqlen_q, max_seqlen_k = _length_hint(max_seqlen_q), _length_hint(max_seqlen_k)
    # A Request's fields, in order: making one would cost more than the rest of the dispatch.
    result = dispatch((
        q, k_cache, v_cache, page_table, lengths, cu_seqlens_q, None, None, qv, q_descale, k_descale, v_descale, sinks,
        out, cache_batch_idx, cache_leftpad, k, v, cu_seqlens_k_new, rotary_cos, rotary_sin, rotary_seqlens, None, None,
        _KVCACHE, softmax_scale, causal, left, right, attention_chunk or 0, softcap or 0.0, bool(return_softmax_lse),
        max_seqlen_q, max_seqlen_k, num_splits or 0, uniform_length, rotary_interleaved, None, False,
        score_mod, mask_mod, tuple(aux_tensors) if aux_tensors else None,
    ))  # fmt: skip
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
    window_size: Sequence[int] = (-1, -1),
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
) -> Any:
    """Attend within each of a batch of sequences, packed end to end between their offsets.

    Returns the output, or `(out, lse)` with `return_softmax_lse`.
    """
    if only_qv or q is None:
        _check_only_qv(only_qv, qv)
        q = k = None
    try:
        left, right = window_size
    except (TypeError, ValueError):
        raise _bad_window(window_size) from None
    result = dispatch((
        q, k, v, page_table, seqused_k, cu_seqlens_q, cu_seqlens_k, seqused_q, qv, q_descale, k_descale, v_descale,
        sinks, out, None, None, None, None, None, None, None, None, None, None,
        _VARLEN, softmax_scale, causal, left, right, attention_chunk or 0, softcap or 0.0, bool(return_softmax_lse),
        _length_hint(max_seqlen_q), _length_hint(max_seqlen_k), num_splits or 0, None, True, None, False,
        score_mod, mask_mod, tuple(aux_tensors) if aux_tensors else None,
    ))  # fmt: skip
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


def _bad_window(window_size: object) -> Exception:
    return ValueError(f"window_size is {window_size!r}, expected a pair of ints (left, right)")


def _length_hint(length: Any) -> Any:
    """Some callers pass a maximum as a tensor. It is only a hint, so it is not worth a sync."""
    return None if isinstance(length, Tensor) else length
