"""Writes new keys and values into the cache, and turns them and the queries by the rotary tables."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from attn_hal.fallbacks.triton.common.arguments import Value
from attn_hal.fallbacks.triton.common.fp8 import float_to_fp8, to_float
from attn_hal.fallbacks.triton.common.sequence import (
    Sequence,
    clamp,
    load_descale,
    load_pages,
    load_sequence,
    load_span,
    row_capacity,
)


class AppendPointers(NamedTuple):
    k_new: Value
    v_new: Value
    cu_seqlens_k_new: Value
    cos: Value
    sin: Value
    rotary_seqlens: Value
    turned_q: Value  # contiguous
    new_lengths: Value


class AppendSizes(NamedTuple):
    k_strides: Value  # (batch, token, head)
    v_strides: Value
    cos_stride: Value
    sin_stride: Value
    positions: Value
    new_tokens: Value  # per sequence, or in all when varlen
    programs: Value  # per sequence


@dataclass(frozen=True)
class AppendConfig:
    varlen: bool
    new_fp8: str
    rotary_pairs: int
    interleaved: bool
    has_rotary_seqlens: bool
    queries_advance: bool  # otherwise every query turns at the first new position
    head_block: int
    dim_padded: int


@triton.jit
def _load_turned(
    A: Value,
    N: Value,
    C: tl.constexpr,
    F: tl.constexpr,
    rows: Value,
    mask: Value,
    position: Value,
    FORMAT: tl.constexpr,
) -> Value:
    """A block of heads in float32, with the rotary columns turned."""
    columns = tl.arange(0, F.dim_padded)[None, :]
    x = to_float(tl.load(rows + columns, mask=mask, other=0), FORMAT, C)
    if F.rotary_pairs > 0:
        if F.interleaved:
            pair, leads, partner = columns // 2, columns % 2 == 0, columns ^ 1
        else:
            pair, leads = columns % F.rotary_pairs, columns < F.rotary_pairs
            partner = tl.where(leads, pair + F.rotary_pairs, pair)
        turns, position = columns < 2 * F.rotary_pairs, clamp(position, 0, N.positions - 1).to(tl.int64)
        cos = tl.load(A.cos + position * N.cos_stride + pair, mask=turns, other=0).to(tl.float32)
        sin = tl.load(A.sin + position * N.sin_stride + pair, mask=turns, other=0).to(tl.float32)
        other = to_float(tl.load(rows + partner, mask=mask & turns, other=0), FORMAT, C)
        x = tl.where(turns, x * cos + other * tl.where(leads, -sin, sin), x)
    return x


@triton.jit
def _store_in_cache(C: tl.constexpr, F: tl.constexpr, pointers: Value, x: Value, mask: Value, descale: Value) -> None:
    if C.kv_fp8 != "":
        if F.new_fp8 == "":
            x = tl.div_rn(x, descale + tl.zeros_like(x))
        x = float_to_fp8(x, C.kv_fp8)
    tl.store(pointers, x, mask=mask)


@triton.jit
def append_to_cache(P: Value, A: Value, S: Value, N: Value, C: tl.constexpr, F: tl.constexpr) -> None:
    """A few programs share each sequence's tokens. A token with no place in the cache is dropped."""
    batch, own = tl.program_id(0) // N.programs, tl.program_id(0) % N.programs
    seq = load_sequence(P, S, C, batch)
    length = tl.load(P.seqused_k + batch) if C.has_seqused_k else S.k_tokens
    first_new, count = batch * 0, N.new_tokens
    if F.varlen:
        first_new, count = load_span(A.cu_seqlens_k_new, batch, N.new_tokens)
    tl.store(A.new_lengths + batch, length + count, mask=own == 0)
    turn = tl.load(A.rotary_seqlens + batch) if F.has_rotary_seqlens else length
    row_exists = tl.load(P.cache_batch_idx + batch) == seq.cache_row if C.has_batch_idx else True
    unpadded = Sequence(seq.batch, seq.q_start, seq.q_len, seq.cache_row, batch * 0, seq.k_len, batch * 0)
    columns, v_columns = tl.arange(0, F.dim_padded)[None, :], tl.arange(0, C.dim_v_padded)[None, :]
    wide_batch = batch.to(tl.int64)

    for new in range(own, count, N.programs):
        slot = length + new
        fits = (slot >= 0) & (slot < row_capacity(S, seq.cache_row)) & row_exists
        outer = seq.cache_row
        if C.page_size > 0:
            outer, slot = load_pages(P, S, C, unpadded, slot, fits), slot % C.page_size
            fits &= (outer >= 0) & (outer < S.pages)
        outer, token, source = outer.to(tl.int64), slot.to(tl.int64), (first_new + new).to(tl.int64)
        for first_head in range(0, C.kv_heads, F.head_block):
            heads = tl.minimum(first_head + tl.arange(0, F.head_block), C.kv_heads - 1)[:, None].to(tl.int64)
            wanted = (first_head + tl.arange(0, F.head_block) < C.kv_heads)[:, None] & fits
            if C.dim > 0:
                rows = A.k_new + wide_batch * N.k_strides[0] + source * N.k_strides[1] + heads * N.k_strides[2]
                k = _load_turned(A, N, C, F, rows, wanted & (columns < C.dim), turn + new, F.new_fp8)
                cached = P.k + outer * S.k_outer + token * S.k_token + heads * S.k_head + columns
                descale = load_descale(P.k_descale, S, C, 1, batch, heads)
                _store_in_cache(C, F, cached, k, wanted & (columns < C.dim), descale)
            rows = A.v_new + wide_batch * N.v_strides[0] + source * N.v_strides[1] + heads * N.v_strides[2]
            v = to_float(tl.load(rows + v_columns, mask=wanted & (v_columns < C.dim_v), other=0), F.new_fp8, C)
            cached = P.v + outer * S.v_outer + token * S.v_token + heads * S.v_head + v_columns
            descale = load_descale(P.v_descale, S, C, 2, batch, heads)
            _store_in_cache(C, F, cached, v, wanted & (v_columns < C.dim_v), descale)

    if F.rotary_pairs > 0:
        for query in range(own, seq.q_len, N.programs):
            token = (seq.q_start + query).to(tl.int64)
            flat = token if C.varlen_q else wide_batch * S.q_tokens + token
            for first_head in range(0, C.heads, F.head_block):
                heads = (first_head + tl.arange(0, F.head_block))[:, None].to(tl.int64)
                inside = (heads < C.heads) & (columns < C.dim)
                rows = P.q + wide_batch * S.q_batch + token * S.q_token + heads * S.q_head
                q = _load_turned(A, N, C, F, rows, inside, turn + query if F.queries_advance else turn, C.q_fp8)
                tl.store(A.turned_q + (flat * C.heads + heads) * C.dim + columns, q, mask=inside)
