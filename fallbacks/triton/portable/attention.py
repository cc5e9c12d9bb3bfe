"""The portable attention kernel. A tile's rows are one KV head's whole query group, so each key is read once."""

from typing import NamedTuple

import triton
import triton.language as tl

from attn_hal.fallbacks.triton.common.arguments import INF, PACKED_ROPE_OFFSET, PACKED_SCALE_GROUP, PLAN_WIDTH, Value
from attn_hal.fallbacks.triton.common.fp8 import fp8_to_half, half_range_scale, to_float
from attn_hal.fallbacks.triton.common.mask import apply_mask, logit_scale, row_mask, transform_scores
from attn_hal.fallbacks.triton.common.results import (
    clear_tokens_outside_sequences,
    finish_work,
    store_out,
    store_partial,
)
from attn_hal.fallbacks.triton.common.schedule import first_cursor, has_work, take_work
from attn_hal.fallbacks.triton.common.sequence import (
    is_slot,
    load_pages,
    load_scales,
    locate_keys,
    locate_queries,
)
from attn_hal.fallbacks.triton.common.softmax import along_keys, online_softmax, scaling_of, sign_of
from attn_hal.fallbacks.triton.common.work import ceil_div


class Queries(NamedTuple):
    """A tile of rows, ready to multiply."""

    rows: Value
    head: Value  # the two spans of q
    tail: Value
    qv: Value
    k_scale: Value
    v_scale: Value
    sign: Value  # of the scale that transformed scores need
    scaling: Value
    mask: Value


@triton.jit
def _load_columns(rows: Value, wanted: Value, START: tl.constexpr, WIDTH: tl.constexpr, END: tl.constexpr) -> Value:
    """Columns [START, START + WIDTH) of each row; 0 from END on, and in rows that are not wanted."""
    if WIDTH == 0:
        block = 0
    else:
        columns = START + tl.arange(0, WIDTH)[None, :]
        pointers = rows[:, None] + columns
        if START + WIDTH > END:
            mask = columns < END if wanted is None else wanted[:, None] & (columns < END)
            block = tl.load(pointers, mask=mask, other=0)
        elif wanted is None:
            block = tl.load(pointers)
        else:
            block = tl.load(pointers, mask=wanted[:, None], other=0)
    return block


@triton.jit
def _load_spans(C: tl.constexpr, rows: Value, wanted: Value) -> Value:
    rows += C.score_offset
    return _load_columns(rows, wanted, 0, C.dim_head, C.dim), _load_columns(rows, wanted, C.dim_head, C.dim_tail, C.dim)


@triton.jit
def _largest(block: Value, so_far: Value) -> Value:
    if len(block.shape) == 2:
        so_far = tl.maximum(so_far, tl.max(tl.abs(block.to(tl.float32)), 1))
    return so_far


@triton.jit
def _as_half(C: tl.constexpr, block: Value, factor: Value) -> Value:
    if len(block.shape) == 2:
        block = (to_float(block, C.q_fp8, C) * factor).to(tl.float16)
    return block


@triton.jit
def _load_queries(P: Value, S: Value, C: tl.constexpr, work: Value) -> Value:
    seq, kv_head, rows = work.seq, work.kv_head, work.first_row + tl.arange(0, C.tile.block_m)
    q_rows, qv_rows, wanted = locate_queries(P, S, C, work, rows)
    head, tail = _load_spans(C, q_rows, wanted)
    qv = _load_columns(qv_rows, wanted, 0, C.dim_v_padded if C.has_qv else 0, C.dim_v)
    k_scale, v_scale, _ = load_scales(P, S, C, seq, kv_head)
    if C.packed_tokens:
        if C.q_fp8 != "":
            head, qv = to_float(head, C.q_fp8, C).to(tl.bfloat16), to_float(qv, C.q_fp8, C).to(tl.bfloat16)
    elif C.kv_fp8 != "":
        # FP8 widens to float16 far faster than to bfloat16, so q goes to meet it.
        factor = 1.0
        if P.q.dtype.element_ty == tl.bfloat16:
            largest = _largest(head, _largest(tail, _largest(qv, tl.zeros([C.tile.block_m], tl.float32))))
            factor, inverse = half_range_scale(largest)
            factor, k_scale, v_scale = factor[:, None], k_scale * inverse, v_scale * inverse
        head, tail, qv = _as_half(C, head, factor), _as_half(C, tail, factor), _as_half(C, qv, factor)
    scale = logit_scale(S, C, k_scale if C.one_scale else tl.cast(1.0, tl.float32))
    return Queries(
        rows,
        head,
        tail,
        qv,
        k_scale,
        v_scale,
        sign_of(scale),
        scaling_of(scale),
        row_mask(P, S, C, work, rows[:, None]),
    )


@triton.jit
def _widen(C: tl.constexpr, block: Value) -> Value:
    if C.kv_fp8 != "" and len(block.shape) == 2:
        block = fp8_to_half(block, C.kv_fp8, C)
    return block


@triton.jit
def _load_packed_tokens(C: tl.constexpr, tokens: Value, wanted: Value, DTYPE: tl.constexpr) -> Value:
    """The rotary part and the latent of 656-byte tokens."""
    GROUPS: tl.constexpr = C.dim_v // PACKED_SCALE_GROUP
    scales = _load_columns((tokens + C.dim_v).to(tl.pointer_type(tl.float32)), wanted, 0, GROUPS, GROUPS)
    rope = _load_columns((tokens + PACKED_ROPE_OFFSET).to(tl.pointer_type(tl.bfloat16)), wanted, 0, C.dim, C.dim)
    latent = to_float(_load_columns(tokens, wanted, 0, C.dim_v, C.dim_v), "e4m3fn", C)
    latent = tl.reshape(latent, [C.tile.block_n, GROUPS, PACKED_SCALE_GROUP]) * scales[:, :, None]
    return rope.to(tl.float32).to(DTYPE), tl.reshape(latent, [C.tile.block_n, C.dim_v]).to(DTYPE)


@triton.jit
def _look_up(P: Value, S: Value, C: tl.constexpr, seq: Value, start: Value, high: Value) -> Value:
    if C.page_size == 0:
        entries = 0
    elif C.tile_in_one_page:
        entries = load_pages(P, S, C, seq, start, start < high)
    else:
        keys = start + tl.arange(0, C.tile.block_n)
        entries = load_pages(P, S, C, seq, keys, keys < high)
    return entries


@triton.jit
def _attend_blocks(
    P: Value,
    S: Value,
    C: tl.constexpr,
    work: Value,
    queries: Value,
    softmax: Value,
    begin: Value,
    end: Value,
    MASKED: tl.constexpr,
) -> Value:
    """Fold in the key blocks from `begin` to `end`. Keys outside [low, high) are never read: they may hold NaN."""
    acc, row_max, row_sum = softmax
    seq, low, high, kv_head = work.seq, work.low, work.high, work.kv_head.to(tl.int64)
    k_base, v_base = P.k + kv_head * S.k_head, P.v + kv_head * S.v_head
    upcoming = _look_up(P, S, C, seq, begin, high)
    for start in range(begin, end, C.tile.block_n):
        if C.tile.prefetch_pages:
            entries, upcoming = upcoming, _look_up(P, S, C, seq, start + C.tile.block_n, high)
        else:
            entries = _look_up(P, S, C, seq, start, high)
        keys = start + tl.arange(0, C.tile.block_n)
        if C.sparse:
            wanted = is_slot(S, C, entries)
        elif not MASKED:
            wanted = None
        elif C.has_left_edge and C.block_alignment > 1:
            wanted = (keys >= low) & (keys < high)
        else:
            wanted = keys < high
        outer, token = locate_keys(S, C, seq, keys, entries)
        k_rows = k_base + outer * S.k_outer + token * S.k_token
        if C.packed_tokens:
            k_head, v = _load_packed_tokens(C, k_rows, wanted, queries.qv.dtype)
        else:
            k_head, k_tail = _load_spans(C, k_rows, wanted)
            k_head, k_tail = _widen(C, k_head), _widen(C, k_tail)
            v_rows = k_rows if C.v_in_k else v_base + outer * S.v_outer + token * S.v_token
            v = _widen(C, _load_columns(v_rows, wanted, 0, C.dim_v_padded, C.dim_v))

        scores = tl.zeros([C.tile.block_m, C.tile.block_n], tl.float32)
        if C.dim_head > 0:
            scores = tl.dot(queries.head, tl.trans(k_head), scores)
        if C.dim_tail > 0:
            scores = tl.dot(queries.tail, tl.trans(k_tail), scores)
        scale = along_keys(queries.k_scale, 1)
        if C.has_qv and C.one_scale:
            scores = tl.dot(queries.qv, tl.trans(v), scores)
        elif C.has_qv:
            from_v = tl.dot(queries.qv, tl.trans(v)) * along_keys(queries.v_scale, 1)
            scores, scale = tl.fma(scores, scale, from_v), 1.0
        scores = transform_scores(P, S, C, work, queries.rows[:, None], keys[None, :], scores, scale)
        if not C.positive_scale:
            scores *= along_keys(queries.sign, 1)
        if C.sparse:
            scores = tl.where(wanted[None, :], scores, -INF)
        elif MASKED:
            scores = apply_mask(C, queries.mask, start, tl.arange(0, C.tile.block_n)[None, :], scores)

        p, alpha, row_max = online_softmax(scores, queries.scaling, tl.max(scores, 1), row_max, 1)
        acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None])
        row_sum = row_sum * alpha + tl.sum(p, 1)
    return acc, row_max, row_sum


@triton.jit
def _empty_softmax(C: tl.constexpr) -> Value:
    zeros = tl.zeros([C.tile.block_m], tl.float32)
    return tl.zeros([C.tile.block_m, C.dim_v_padded], tl.float32), zeros - INF, zeros


@triton.jit
def _attend(P: Value, S: Value, C: tl.constexpr, work: Value) -> None:
    KEYS: tl.constexpr = C.tile.block_n
    queries = _load_queries(P, S, C, work)
    rows, columns = queries.rows, tl.arange(0, C.dim_v_padded)
    start, softmax = work.origin, _empty_softmax(C)
    # With many rows, arithmetic sets the pace, so only the blocks at the edges are masked. The two loops may round
    # differently.
    if C.tile.queued and not C.single_split:
        if C.has_left_edge:
            edge = start + ceil_div(tl.maximum(tl.minimum(work.high, work.shared_low) - start, 0), KEYS) * KEYS
            softmax = _attend_blocks(P, S, C, work, queries, softmax, start, edge, True)
            start = edge
        edge = start + tl.maximum(work.shared_high - start, 0) // KEYS * KEYS
        softmax = _attend_blocks(P, S, C, work, queries, softmax, start, edge, False)
        start = edge
    acc, row_max, row_sum = _attend_blocks(P, S, C, work, queries, softmax, start, work.high, True)
    factor = finish_work(P, S, C, work, rows, row_max * queries.scaling.size, row_sum)
    if work.slot < 0:
        store_out(P, S, C, work, rows[:, None], columns[None, :], acc * factor[:, None])
    else:
        store_partial(P, S, C, work, rows[:, None], columns[None, :], acc)


@triton.jit
def portable_attention(P: Value, S: Value, C: tl.constexpr) -> None:
    threads = tl.arange(0, PLAN_WIDTH)
    cursor = first_cursor(P, S, C, threads)
    while has_work(S, C, cursor):
        work, cursor = take_work(P, S, C, cursor)
        if work.first_row >= 0:
            _attend(P, S, C, work)
    clear_tokens_outside_sequences(P, S, C, threads)
