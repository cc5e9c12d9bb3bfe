"""The portable attention kernel. A tile's rows are one KV head's whole query group, so each key is read once."""

from typing import NamedTuple

import triton
import triton.language as tl

from attn_hal.fallbacks.triton import compat
from attn_hal.fallbacks.triton.common.arguments import INF, PLAN_WIDTH, Value
from attn_hal.fallbacks.triton.common.mask import apply_mask, logit_scale, row_mask, transform_scores
from attn_hal.fallbacks.triton.common.results import (
    clear_tokens_outside_sequences,
    finish_work,
    store_out,
    store_partial,
)
from attn_hal.fallbacks.triton.common.schedule import first_cursor, has_work, take_work
from attn_hal.fallbacks.triton.common.sequence import is_slot, load_scales, look_up_keys
from attn_hal.fallbacks.triton.common.softmax import along_keys, online_softmax, scaling_of, sign_of
from attn_hal.fallbacks.triton.common.work import ceil_div
from attn_hal.fallbacks.triton.portable.operands import (
    empty_acc,
    in_column_order,
    load_keys,
    load_queries,
    span_columns,
)

_CAN_STOP_HOISTING = tl.constexpr(compat.can_stop_hoisting())
# Sums against a maximum that was not raised are as exact as any others, and have room for the combine kernel's.
_LARGEST_SUM = tl.constexpr(2.0**100)


class Queries(NamedTuple):
    """A tile of rows, ready to multiply."""

    rows: Value
    q: Value  # in spans
    qv: Value
    k_scale: Value
    v_scale: Value
    sign: Value  # of the scale that transformed scores need
    scaling: Value
    mask: Value


@triton.jit
def _queries(P: Value, S: Value, C: tl.constexpr, work: Value) -> Value:
    rows = work.first_row + tl.arange(0, C.tile.block_m)
    k_scale, v_scale, _ = load_scales(P, S, C, work.seq, work.kv_head)
    q, qv, factor = load_queries(P, S, C, work, rows)
    k_scale, v_scale = k_scale * factor, v_scale * factor
    scale = logit_scale(S, C, k_scale if C.one_scale else tl.cast(1.0, tl.float32))
    mask = row_mask(P, S, C, work, rows[:, None])
    return Queries(rows, q, qv, k_scale, v_scale, sign_of(scale), scaling_of(scale), mask)


@triton.jit
def _sum_now(C: tl.constexpr, a: Value, b: Value) -> Value:
    """Triton would turn a plain sum into a chain of products, and LLVM would put it off, with every term kept."""
    return tl.inline_asm_elementwise("add.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, False, 1) if C.ptx else a + b


@triton.jit
def _products(C: tl.constexpr, q: Value, k: Value) -> Value:
    """The sum of q·k over the spans of q."""
    scores = tl.zeros([C.tile.block_m, C.tile.block_n], tl.float32)
    for span in tl.static_range(len(q)):
        if len(q[span].shape) == 3:
            scores += tl.sum(tl.dot(q[span], tl.trans(k[span], 0, 2, 1)), 0)
        elif C.tile.split_scores and span > 0:
            scores = _sum_now(C, scores, tl.dot(q[span], tl.trans(k[span])))
        else:
            scores = tl.dot(q[span], tl.trans(k[span]), scores)
    return scores


@triton.jit
def _scores(
    P: Value, S: Value, C: tl.constexpr, work: Value, queries: Value, start: Value, k: Value, v: Value
) -> Value:
    scale = along_keys(queries.k_scale, 1)
    if C.one_scale:
        scores = _products(C, queries.q + queries.qv, k + v)
    else:
        from_v = _products(C, queries.qv, v) * along_keys(queries.v_scale, 1)
        scores, scale = tl.fma(_products(C, queries.q, k), scale, from_v), 1.0
    keys = start + tl.arange(0, C.tile.block_n)
    scores = transform_scores(P, S, C, work, queries.rows[:, None], keys[None, :], scores, scale)
    if not C.positive_scale:
        scores *= along_keys(queries.sign, 1)
    return scores


@triton.jit
def _fold(C: tl.constexpr, softmax: Value, scaling: Value, scores: Value, v: Value, FIXED_MAX: tl.constexpr) -> Value:
    acc, row_max, row_sum = softmax
    if FIXED_MAX:
        p, _, _ = online_softmax(scores, scaling, row_max, row_max, 1)
    else:
        p, alpha, row_max = online_softmax(scores, scaling, tl.max(scores, 1), row_max, 1)
        row_sum *= alpha[:, None] if C.tile.late_sums else alpha
        scaled: Value = ()
        for span in tl.static_range(len(acc)):
            scaled += (acc[span] * alpha[:, None],)
        acc = scaled
    weights = p.to(v[0].dtype)
    if C.tile.slices:
        weights = tl.broadcast_to(weights[None, :, :], [C.tile.slices, C.tile.block_m, C.tile.block_n])
    summed: Value = ()
    for span in tl.static_range(len(acc)):
        summed += (tl.dot(weights, v[span], acc[span]),)
    return summed, row_max, row_sum + (p if C.tile.late_sums else tl.sum(p, 1))


@triton.jit
def _attend_block(
    P: Value, S: Value, C: tl.constexpr, work: Value, queries: Value, state: Value, start: Value, MASKED: tl.constexpr
) -> Value:
    """`state` is the softmax, and the table's entries for this block."""
    softmax, entries = state
    places = tl.arange(0, C.tile.block_n)
    upcoming = look_up_keys(P, S, C, work, start + C.tile.block_n, places)
    k, v = load_keys(P, S, C, work, start + places, entries, MASKED)
    scores = _scores(P, S, C, work, queries, start, k, v)
    # Triton gives each warp whole rows of a product that feeds another, so with few rows the warps repeat one another's
    # work. It does not follow the scores out of a branch, so here is one that is always taken.
    if start < work.high if C.tile.split_scores else MASKED:
        if C.sparse:
            scores = tl.where(is_slot(S, C, entries)[None, :], scores, -INF)
        else:
            scores = apply_mask(C, queries.mask, start, places[None, :], scores)
    # It starts the next block's loads before a last branch, where they would otherwise wait for the last product.
    if start >= work.origin if C.tile.split_scores and C.tile.stages > 1 else True:
        softmax = _fold(C, softmax, queries.scaling, scores, v, C.tile.fixed_max and not MASKED)
    return softmax, upcoming


@triton.jit
def _attend_blocks(
    P: Value, S: Value, C: tl.constexpr, work: Value, queries: Value, softmax: Value, keys: Value, MASKED: tl.constexpr
) -> Value:
    """Fold in the blocks of a range of keys."""
    begin, end = keys
    state = softmax, look_up_keys(P, S, C, work, begin, tl.arange(0, C.tile.block_n))
    if _CAN_STOP_HOISTING and C.tile.split_scores:
        # Hoisted, the addresses of each product's operands would not fit in registers.
        for start in tl.range(begin, end, C.tile.block_n, disable_licm=True):
            state = _attend_block(P, S, C, work, queries, state, start, MASKED)
    else:
        for start in range(begin, end, C.tile.block_n):
            state = _attend_block(P, S, C, work, queries, state, start, MASKED)
    return state[0]


@triton.jit
def _empty_softmax(C: tl.constexpr) -> Value:
    zeros = tl.zeros([C.tile.block_m], tl.float32)
    sums = tl.zeros([C.tile.block_m, C.tile.block_n], tl.float32) if C.tile.late_sums else zeros
    return empty_acc(C), zeros - INF, sums


@triton.jit
def _attend_edges_first(P: Value, S: Value, C: tl.constexpr, work: Value, queries: Value) -> Value:
    """With many rows arithmetic sets the pace, so only the blocks at the edges are masked."""
    KEYS: tl.constexpr = C.tile.block_n
    softmax, begin = _empty_softmax(C), work.origin
    if C.has_left_edge:
        begin += ceil_div(tl.maximum(tl.minimum(work.high, work.shared_low) - begin, 0), KEYS) * KEYS
        softmax = _attend_blocks(P, S, C, work, queries, softmax, (work.origin, begin), True)
    # The last edge gets a key that every row sees, and so gives each a maximum.
    end = begin + tl.maximum(work.shared_high - 1 - begin, 0) // KEYS * KEYS
    softmax = _attend_blocks(P, S, C, work, queries, softmax, (end, work.high), True)
    softmax = _attend_blocks(P, S, C, work, queries, softmax, (begin, end), False)
    if C.tile.fixed_max:
        # The blocks between the edges kept that maximum and rescaled nothing, for which bfloat16 weights have the
        # range. Where a score passed it by about 70 they have not, and the tile is done again.
        acc, row_max, row_sum = softmax
        sound = (row_sum + tl.sum(tl.abs(acc[0]), 1) < _LARGEST_SUM) & (row_max > -INF)
        if (begin < end) & (tl.min(sound.to(tl.int32), 0) == 0):
            softmax = _attend_blocks(P, S, C, work, queries, _empty_softmax(C), (work.origin, work.high), True)
    return softmax


@triton.jit
def _attend(P: Value, S: Value, C: tl.constexpr, work: Value) -> None:
    queries = _queries(P, S, C, work)
    if C.tile.queued and not (C.single_split or C.tile.columns or C.tile.slices):
        acc, row_max, row_sum = _attend_edges_first(P, S, C, work, queries)  # Its loops round differently.
    else:
        acc, row_max, row_sum = _attend_blocks(
            P, S, C, work, queries, _empty_softmax(C), (work.origin, work.high), True
        )
    if C.tile.late_sums:
        row_sum = tl.sum(row_sum, 1)
    factor = finish_work(P, S, C, work, queries.rows, row_max * queries.scaling.size, row_sum)
    acc, rows, columns = in_column_order(C, acc), queries.rows[:, None], span_columns(C)
    if work.slot < 0:
        for span in tl.static_range(len(acc)):
            store_out(P, S, C, work, rows, span * C.v_span + columns, acc[span] * factor[:, None])
    else:
        for span in tl.static_range(len(acc)):
            store_partial(P, S, C, work, rows, span * C.v_span + columns, acc[span])


@triton.jit
def portable_attention(P: Value, S: Value, C: tl.constexpr) -> None:
    threads = tl.arange(0, PLAN_WIDTH)
    cursor = first_cursor(P, S, C, threads)
    while has_work(S, C, cursor):
        work, cursor = take_work(P, S, C, cursor)
        if work.first_row >= 0:
            _attend(P, S, C, work)
    clear_tokens_outside_sequences(P, S, C, threads)
