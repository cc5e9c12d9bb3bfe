"""The indexer's logits, in both generations of DeepGEMM's spelling, and an exact top-k."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from attn_hal.dialects.arguments import require_tensor
from attn_hal.hal.dispatch import dispatch
from attn_hal.hal.formats import index_format
from attn_hal.hal.ops import LogitsRequest, Op, TopkRequest
from attn_hal.hal.ops.attention import MAX_LENGTH
from attn_hal.hal.tensors import FLOAT_DTYPES

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
    "pack_keys",
    "topk",
]

_ROW_BYTES = 1024  # DeepGEMM pads each row of its result to a multiple of this, and engines' kernels rely on it.


def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """Each row's logits for its range of packed keys: key j in column j, or in j - start with `max_seqlen_k`."""
    (k, scales), clean = _pair("kv", kv), _flag("clean_logits", clean_logits)
    relative = _count("max_seqlen_k", max_seqlen_k) != 0
    if relative and clean:
        raise ValueError("clean_logits is True, expected False with max_seqlen_k")
    logits = _new_logits(weights, max_seqlen_k if relative else _length("kv[0]", k), torch.float32, clean)
    starts, ends = cu_seq_len_k_start, cu_seq_len_k_end
    return _served(LogitsRequest(q, k, weights, ends, logits, starts, scales, relative=relative, clean=clean))


def fp8_fp4_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    max_seqlen_k: int,
    logits_dtype: torch.dtype = torch.float32,
    schedule_meta: Any = None,
) -> Tensor:
    """The later spelling. `q` is `(q, q_sf)`, with None for FP8, and key j always goes to column j - start."""
    (values, q_scales), (k, scales) = _pair("q", q), _pair("kv", kv)
    logits = _new_logits(weights, _count("max_seqlen_k", max_seqlen_k, least=1), logits_dtype, False)
    starts, ends = cu_seq_len_k_start, cu_seq_len_k_end
    return _served(LogitsRequest(values, k, weights, ends, logits, starts, scales, q_scales=q_scales, relative=True))


def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Any,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """The logits of each sequence's n tokens for its paged keys, as (B × n, max_context_len)."""
    width, clean = _count("max_context_len", max_context_len), _flag("clean_logits", clean_logits)
    logits = _new_logits(weights, width, clean=clean)
    return _paged(q, None, kv_cache, weights, context_lens, block_table, logits, clean)


def fp8_fp4_paged_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Any,
    max_context_len: int,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
) -> Tensor:
    """The later spelling. `q` is `(q, q_sf)`, with None for FP8."""
    logits = _new_logits(weights, _count("max_context_len", max_context_len), logits_dtype)
    return _paged(*_pair("q", q), kv_cache, weights, context_lens, block_table, logits)


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """A placeholder of the shape that callers copy into graph buffers. Every provider plans inside the call."""
    _length("context_lens", context_lens)
    return context_lens.new_zeros((_count("num_sms", num_sms) + 1, 2), dtype=torch.int32)


def get_num_sms() -> int:
    """The current GPU's multiprocessors, or 1 where torch.cuda sees none. It only sizes the placeholder."""
    if not torch.cuda.is_available():
        return 1
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)


def topk(
    scores: Tensor,
    lengths: Tensor,
    k: int,
    *,
    row_starts: Tensor | None = None,
    page_table: Tensor | None = None,
    page_size: int = 1,
    row_to_batch: Tensor | None = None,
    offsets: Tensor | None = None,
    out: Tensor | None = None,
    positions: Tensor | None = None,
) -> Tensor:
    """The positions of each row's k largest scores, rising, then -1. Ties go to the smallest position.

    A position counts from the row's start. `page_table` turns it into a slot, and `offsets` adds to it.
    `positions`, shaped like the result, is filled with them as they were before either.
    """
    shape = _length("scores", scores), _count("k", k)
    if out is None:
        out = scores.new_empty(shape, dtype=torch.int32)
    elif isinstance(out, Tensor) and out.shape != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, expected {shape} to match scores and k")
    dispatch(TopkRequest(scores, lengths, out, row_starts, page_table, row_to_batch, offsets, page_size, positions))
    return out


def pack_keys(keys: Tensor) -> Tensor:
    """(pages, P, 1, D) values as a `kv_cache` of (pages, P, 1, D + 4) bytes."""
    _length("keys", keys)
    require_tensor("keys", keys, FLOAT_DTYPES)
    if keys.dim() != 4 or keys.shape[2] != 1 or keys.shape[3] % 4 or not keys.shape[3]:
        raise ValueError(f"keys has shape {tuple(keys.shape)}, expected (pages, page size, 1, a multiple of 4)")
    return index_format(keys.shape[3]).pack(keys)


def _paged(
    q: Tensor,
    q_scales: Tensor | None,
    cache: Tensor,
    weights: Tensor,
    lengths: Tensor,
    table: Tensor,
    logits: Tensor,
    clean: bool = False,
) -> Tensor:
    if isinstance(lengths, Tensor) and isinstance(q, Tensor) and lengths.dim() == 1 and q.dim() == 4:
        lengths = lengths[:, None]  # The older form, which gives the last token's length.
        if q.shape[1] != 1:
            later_tokens = torch.arange(q.shape[1] - 1, -1, -1, dtype=lengths.dtype, device=lengths.device)
            lengths = lengths - torch.minimum(later_tokens, lengths.clamp(min=0))
    return _served(
        LogitsRequest(q, cache, weights, lengths, logits, None, None, table, q_scales, Op.PAGED_LOGITS, False, clean)
    )


def _served(request: LogitsRequest) -> Tensor:
    logits: Tensor = dispatch(request)[0]
    return logits


def _new_logits(weights: Tensor, width: int, dtype: torch.dtype = torch.float32, clean: bool = False) -> Tensor:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"logits_dtype is {dtype!r}, expected {' or '.join(map(str, FLOAT_DTYPES))}")
    step = _ROW_BYTES // dtype.itemsize
    shape = _length("weights", weights), (width + step - 1) // step * step
    padded = weights.new_full(shape, -torch.inf, dtype=dtype) if clean else weights.new_empty(shape, dtype=dtype)
    return padded[:, :width]


def _pair(name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} is of type {type(value).__name__}, expected a pair of values and their scales")
    return value[0], value[1]


def _length(name: str, tensor: Tensor) -> int:
    require_tensor(name, tensor)
    if not tensor.dim():
        raise ValueError(f"{name} has shape (), expected at least one dimension")
    return tensor.shape[0]


def _count(name: str, value: Any, least: int = 0) -> int:
    # A bool is turned away, since one release of DeepGEMM had `clean_logits` where the next has `max_seqlen_k`.
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, Integral)):
        raise TypeError(f"{name} is {value!r}, expected an int")
    count: Any = value
    if not least <= count <= MAX_LENGTH:
        raise ValueError(f"{name} is {value}, expected an int from {least} to {MAX_LENGTH}")
    return count


def _flag(name: str, value: Any) -> bool:
    if isinstance(value, Tensor) or value not in (False, True):
        raise TypeError(f"{name} is {value!r}, expected a bool")
    return bool(value)
