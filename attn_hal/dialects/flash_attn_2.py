"""FlashAttention 2, the package `flash_attn`."""

import math
from typing import Any

import torch
from torch import Tensor

from attn_hal.dialects.arguments import Window, length_hint, lengths_or_length, unpacked, window_sides
from attn_hal.dialects.real_builds import real_function
from attn_hal.hal.dispatch import dispatch
from attn_hal.hal.errors import UnsupportedError
from attn_hal.hal.gradients import dispatch_with_gradients, gradients, needs_gradients
from attn_hal.hal.ops import Op, Request


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Window = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """Attention over a batch of (B, S, H, D). Returns the output, or `(out, lse, empty)` with `return_attn_probs`."""
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    request = _request(q, k, v, *scores, return_attn_probs)
    training = needs_gradients(request)
    if (training or dropout_p) and (real := real_function(2, "flash_attn_func", q, v, softcap)):
        return real(q, k, v, dropout_p, *scores, deterministic, return_attn_probs)
    return _attend(request, training, dropout_p)


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False, window_size: Window = (-1, -1),
    softcap: float = 0.0, alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False, block_table: Tensor | None = None,
) -> Any:  # fmt: skip
    """As `flash_attn_func`, for sequences laid end to end. With `block_table`, k and v are a paged cache."""
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    request = _request(
        q, k, v, *scores, return_attn_probs, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=length_hint(max_seqlen_q), max_seqlen_k=length_hint(max_seqlen_k), page_table=block_table,
    )  # fmt: skip
    training = needs_gradients(request)
    for_real = dropout_p or (training and block_table is None)  # Its backward pass forgets the table.
    if for_real and (real := real_function(2, "flash_attn_varlen_func", q, v, softcap)):
        lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        return real(q, k, v, *lengths, dropout_p, *scores, deterministic, return_attn_probs, block_table)
    return _attend(request, training, dropout_p)


def flash_attn_qkvpacked_func(
    qkv: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Window = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_func` on (B, S, 3, H, D)."""
    q, k, v = unpacked("qkv", qkv, 3, 5)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Window = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_func` on a kv of (B, Sk, 2, Hk, D)."""
    k, v = unpacked("kv", kv, 2, 5)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, window_size: Window = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_varlen_func` on (T, 3, H, D)."""
    q, k, v = unpacked("qkv", qkv, 3, 4)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout_p, softmax_scale, causal, window_size, softcap,
        alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False, window_size: Window = (-1, -1),
    softcap: float = 0.0, alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_varlen_func` on a kv of (Tk, 2, Hk, D)."""
    k, v = unpacked("kv", kv, 2, 4)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal, window_size,
        softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None, cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None, cache_leftpad: Tensor | None = None, block_table: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: Window = (-1, -1), softcap: float = 0.0,
    rotary_interleaved: bool = True, alibi_slopes: Tensor | None = None, num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:  # fmt: skip
    """Attend to a dense or paged cache, after appending `k` and `v` to it. Returns the output, or `(out, lse)`."""
    request = _request(
        q, k_cache, v_cache, softmax_scale, causal, window_size, softcap, alibi_slopes, return_softmax_lse, Op.KVCACHE,
        k_new=k, v_new=v, rotary_cos=rotary_cos, rotary_sin=rotary_sin, rotary_interleaved=rotary_interleaved,
        cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad, page_table=block_table, num_splits=num_splits,
        **lengths_or_length(cache_seqlens),
    )  # fmt: skip
    result = _attend(request, needs_gradients(request), 0.0)
    return result[:2] if return_softmax_lse else result


def _wrapped_flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int,
    window_size_right: int, softcap: float, alibi_slopes: Tensor | None, return_softmax: bool,
) -> Any:  # fmt: skip
    """The op under `flash_attn_func`, from which diffusers builds ring attention: out, lse, empty, random state."""
    window = window_size_left, window_size_right
    if dropout_p and (real := real_function(2, "_wrapped_flash_attn_forward", q, v, softcap)):
        return real(q, k, v, dropout_p, softmax_scale, causal, *window, softcap, alibi_slopes, return_softmax)
    with torch.no_grad():
        request = _request(q, k, v, softmax_scale, causal, window, softcap, alibi_slopes, True)
        return *_attend(request, False, dropout_p), q.new_zeros(2, dtype=torch.int64)


def _wrapped_flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, dq: Tensor | None,
    dk: Tensor | None, dv: Tensor | None, dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int,
    window_size_right: int, softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Fills dq, dk and dv, and returns each row's dout·out as (B, H, Sq)."""
    window = window_size_left, window_size_right
    if real := real_function(2, "_wrapped_flash_attn_backward", q, v, softcap):
        options = dropout_p, softmax_scale, causal, *window, softcap, alibi_slopes, deterministic, rng_state
        return real(dout, q, k, v, out, softmax_lse, dq, dk, dv, *options)
    _refuse_dropout(dropout_p)
    with torch.no_grad():
        request = _request(q, k, v, softmax_scale, causal, window, softcap, alibi_slopes, True)
        found = gradients(request, out, softmax_lse - _lse_excess(request), dout)
        for given, gradient in zip((dq, dk, dv), found, strict=True):
            if given is not None:
                given.copy_(gradient)
        return (dout.float() * out).sum(-1).mT


def _request(
    q: Any, k: Any, v: Any, scale: Any, causal: Any, window_size: Any, softcap: Any, alibi_slopes: Any, lse: Any,
    op: Op = Op.VARLEN, **others: Any,
) -> Request:  # fmt: skip
    left, right = window_sides(window_size)
    return Request(
        q, k, v, op=op, softmax_scale=scale, causal=causal, window_left=left, window_right=right,
        softcap=0.0 if softcap is None else softcap, alibi_slopes=alibi_slopes, return_lse=bool(lse), **others,
    )  # fmt: skip


def _refuse_dropout(dropout_p: Any) -> None:
    if dropout_p:
        raise UnsupportedError(
            f"dropout_p is {dropout_p!r}, expected 0: dropout needs a real flash-attn build that serves this call"
        )


def _attend(request: Request, training: bool, dropout_p: Any) -> Any:
    _refuse_dropout(dropout_p)
    out, lse = dispatch_with_gradients(request) if training else dispatch(request)
    if not request.return_lse:
        return out
    # Here, and not as a convention in the request, which would turn every vendor's kernel away.
    return out, (lse + _lse_excess(request)).masked_fill(lse == -math.inf, math.inf), out.new_empty(0)


def _lse_excess(request: Request) -> Tensor | float:
    """Under a plain causal mask FA2 adds slope × j to a score, so its LSE is ours plus slope × the query's position."""
    slopes, offsets, cache = request.alibi_slopes, request.cu_seqlens_q, request.cache
    if slopes is None or request.window != (-1, 0):
        return 0.0
    rows = torch.arange(request.query.shape[-3], device=slopes.device)
    if offsets is not None and request.cu_seqlens_k is not None:
        sequences = torch.searchsorted(offsets[1:-1].contiguous(), rows, right=True)
        positions = rows - offsets[1:][sequences] + request.cu_seqlens_k.diff()[sequences]
        return (slopes[sequences].T if slopes.dim() == 2 else slopes[:, None]) * positions
    lengths: Any = request.seqused_k if request.seqused_k is not None else request.uniform_seqlen_k
    if lengths is None:
        lengths = cache.shape[1] * (1 if request.page_table is None else request.page_table.shape[1])
    lengths = lengths + (0 if request.v_new is None else request.v_new.shape[1])
    lengths = lengths - (0 if request.cache_leftpad is None else request.cache_leftpad)
    return slopes[..., None] * (torch.as_tensor(lengths, device=slopes.device).reshape(-1, 1, 1) - len(rows) + rows)
