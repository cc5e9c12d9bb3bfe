"""Where a sequence's queries and keys lie.

Every index read from a tensor is clamped, so that a bad one cannot reach outside a tensor. These functions take scalars
or blocks alike, and make no block of their own, so the Gluon kernels call them too.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attn_hal.fallbacks.triton.common.arguments import LOG2E, Value


class Sequence(NamedTuple):
    batch: Value
    q_start: Value
    q_len: Value
    cache_row: Value  # of a dense cache, or of the page table
    k_start: Value  # in that row; with two caches, the number of the second's first key
    k_len: Value
    # Its queries meet the keys before this one in a group with a shared prefix. -1 where it stands for such a group,
    # whose query tokens are listed in the scratch memory from `q_start` on.
    first_key: Value


@triton.jit
def clamp(x: Value, low: Value, high: Value) -> Value:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def load_span(offsets: Value, index: Value, total: Value) -> Value:
    """The start and length of one entry of a varlen tensor."""
    start = clamp(tl.load(offsets + index), 0, total)
    return start, clamp(tl.load(offsets + index + 1), start, total) - start


@triton.jit
def row_capacity(S: Value, cache_row: Value) -> Value:
    return tl.where(cache_row == S.cache_rows - 1, S.last_k_capacity, S.k_capacity)


@triton.jit
def load_sequence(P: Value, S: Value, C: tl.constexpr, index: Value) -> Value:
    zero = index * 0
    batch, q_start, q_len = index, zero, zero + S.q_tokens
    if C.sparse:
        batch, q_start, q_len = index // S.q_tokens, index % S.q_tokens, zero + 1
    if C.varlen_q:
        q_start, q_len = load_span(P.cu_seqlens_q, batch, S.q_tokens)
    if C.has_seqused_q:
        q_len = clamp(tl.load(P.seqused_q + batch), 0, q_len)
    cache_row, k_start, k_len = batch, zero, zero + S.k_tokens
    if C.has_batch_idx:
        cache_row = clamp(tl.load(P.cache_batch_idx + batch), 0, S.cache_rows - 1)
    capacity = row_capacity(S, cache_row)
    if C.varlen_k:
        if C.page_size > 0:
            k_len = tl.load(P.cu_seqlens_k + batch + 1) - tl.load(P.cu_seqlens_k + batch)
        else:
            k_start, k_len = load_span(P.cu_seqlens_k, batch, S.k_capacity)
            capacity = k_len
    if C.has_seqused_k:
        k_len = tl.load(P.seqused_k + batch)
    k_len = clamp(k_len, 0, capacity)
    if C.has_extra_cache:
        extra_len = tl.load(P.extra_topk_length + batch, mask=is_given(P.extra_topk_length), other=S.extra.topk)
        k_start = tl.minimum(k_len, capacity - S.extra.topk)
        k_len = k_start + clamp(extra_len, 0, S.extra.topk)
    if C.has_leftpad:
        k_start = clamp(tl.load(P.cache_leftpad + batch), 0, k_len)
        k_len -= k_start
    return Sequence(batch, q_start, q_len, cache_row, k_start, k_len, zero)


@triton.jit
def scratch_integers(P: Value) -> Value:
    return P.scratch.to(tl.pointer_type(tl.int32), bitcast=True)


@triton.jit
def listed_token(P: Value, S: Value, place: Value) -> Value:
    """The batch entry of one of the groups' query tokens is here, and its token just after it."""
    return scratch_integers(P) + S.schedule.tokens_at + 2 * place


@triton.jit
def _offset(batch: Value, token: Value, head: Value, strides: Value) -> Value:
    return batch.to(tl.int64) * strides[0] + token.to(tl.int64) * strides[1] + head.to(tl.int64) * strides[2]


@triton.jit
def query_offsets(C: tl.constexpr, seq: Value, kv_head: Value, rows: Value, strides: Value) -> Value:
    """Offsets of a KV head's rows in a tensor with these (batch, token, head) strides."""
    return _offset(seq.batch, seq.q_start + rows // C.group, kv_head * C.group + rows % C.group, strides)


@triton.jit
def locate_queries(P: Value, S: Value, C: tl.constexpr, work: Value, rows: Value) -> Value:
    """Where each row starts in q and in qv, and whether it exists."""
    seq, wanted = work.seq, rows < work.seq.q_len * C.group
    batch, token, head = seq.batch, seq.q_start + rows // C.group, work.kv_head * C.group + rows % C.group
    if C.shares_prefixes and C.tile.queued:
        entry, listed = listed_token(P, S, token), wanted & (seq.first_key < 0)
        batch, token = tl.load(entry, listed, batch), tl.load(entry + 1, listed, token)
    q = P.q + _offset(batch, token, head, (S.q_batch, S.q_token, S.q_head))
    return q, P.qv + _offset(batch, token, head, (S.qv_batch, S.qv_token, S.qv_head)), wanted


@triton.jit
def load_pages(P: Value, S: Value, C: tl.constexpr, seq: Value, keys: Value, wanted: Value) -> Value:
    """What the table says of these keys: their pages, or in sparse attention their slots (-1 for none)."""
    row = P.table + seq.cache_row.to(tl.int64) * S.table_batch
    if C.sparse:
        entries = tl.load(row + seq.q_start.to(tl.int64) * S.table_token + keys, mask=wanted, other=-1)
    else:
        columns = (seq.k_start + keys).to(tl.uint32) // C.page_size
        entries = tl.load(row + columns.to(tl.int32), mask=wanted, other=0)
    return entries


@triton.jit
def look_up_keys(P: Value, S: Value, C: tl.constexpr, work: Value, start: Value, places: Value) -> Value:
    """The table's entries for the block of keys `start + places`. Ask a block ahead, to hide the wait."""
    if C.page_size == 0:
        entries = start
    else:
        keys = start if C.tile_in_one_page else start + places
        entries = load_pages(P, S, C, work.seq, keys, keys < work.high)
    return entries


@triton.jit
def is_slot(S: Value, C: tl.constexpr, entries: Value) -> Value:
    return (entries >= 0) & (entries // C.page_size < S.pages)


@triton.jit
def locate_keys(S: Value, C: tl.constexpr, seq: Value, keys: Value, entries: Value) -> Value:
    """The outer and token index in the cache of each key, given `load_pages`' entries where there are pages."""
    if C.page_size == 0:
        outer, token = seq.cache_row, seq.k_start + keys
    else:
        if C.sparse:
            outer, token = entries.to(tl.uint32) // C.page_size, entries.to(tl.uint32) % C.page_size
        else:
            outer, token = entries.to(tl.uint32), (seq.k_start + keys).to(tl.uint32) % C.page_size
        outer = tl.minimum(outer, (S.pages - 1).to(tl.uint32))
    return outer.to(tl.int64), token.to(tl.int64)


@triton.jit
def is_given(pointer: Value) -> Value:
    return pointer.to(tl.int64) != 0


@triton.jit
def load_descale(pointer: Value, S: Value, C: tl.constexpr, WHICH: tl.constexpr, batch: Value, head: Value) -> Value:
    descale = 1.0
    if C.descaled:
        offset = batch * S.descale_strides[2 * WHICH] + head * S.descale_strides[2 * WHICH + 1]
        descale = tl.load(pointer + offset, mask=is_given(pointer), other=1.0)
    return descale


@triton.jit
def load_scales(P: Value, S: Value, C: tl.constexpr, seq: Value, kv_head: Value) -> Value:
    """The factors of q·k and of qv·v in a base-2 score, and of the output."""
    scale = S.scale * LOG2E * load_descale(P.q_descale, S, C, 0, seq.batch, kv_head)
    k_descale = load_descale(P.k_descale, S, C, 1, seq.batch, kv_head)
    v_descale = load_descale(P.v_descale, S, C, 2, seq.batch, kv_head)
    return scale * k_descale, scale * v_descale, v_descale
