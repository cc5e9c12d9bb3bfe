"""Joins partial results: the splits of a sequence, and the two sides of `merge_state`."""

import triton
import triton.language as tl

from attn_hal.fallbacks.triton.common.arguments import INF, LN2, LOG2E, Value
from attn_hal.fallbacks.triton.common.dependent_launch import wait_for_previous_kernel
from attn_hal.fallbacks.triton.common.results import (
    finish_rows,
    finite_max,
    out_rows,
    partial_stats,
    partial_sums,
)
from attn_hal.fallbacks.triton.common.schedule import splits_of
from attn_hal.fallbacks.triton.common.sequence import load_scales, load_sequence


@triton.jit
def _load_split(P: Value, S: Value, C: tl.constexpr, place: Value, splits: Value, split: Value) -> Value:
    """Where the sums of these splits lie, whether they exist, and their peaks and totals."""
    kv_head, rows, wanted = place
    first_slot, second_slot, count = splits
    slot, exists = tl.where(split == 0, first_slot, second_slot + split - 1), (split < count) & wanted
    stats = partial_stats(P, S, C, slot, kv_head, rows)
    maxes, row_sums = tl.load(stats, mask=exists, other=-INF), tl.load(stats + 1, mask=exists, other=0.0)
    return partial_sums(P, S, C, slot, kv_head, rows), exists, maxes, row_sums


@triton.jit
def _fold_across_threads(
    P: Value, S: Value, C: tl.constexpr, place: Value, columns: Value, splits: Value, first: Value, row_max: Value
) -> Value:
    """The sums and total of `tile.block_n` splits of one row, against a new peak."""
    sums, exists, maxes, row_sums = _load_split(P, S, C, place, splits, first + tl.arange(0, C.tile.block_n)[:, None])
    sums = tl.load(sums + columns, mask=exists, other=0.0)
    row_max = tl.maximum(row_max, tl.max(maxes, 0, keep_dims=True))
    p = tl.exp2(maxes - finite_max(row_max))
    return tl.sum(sums * p, 0, keep_dims=True), tl.sum(row_sums * p, 0, keep_dims=True), row_max


@triton.jit
def _fold_in_threads(
    P: Value, S: Value, C: tl.constexpr, place: Value, columns: Value, splits: Value, first: Value, row_max: Value
) -> Value:
    """The same for several rows. All loads start at once, and nothing passes between threads."""
    parts: Value = ()
    for split in tl.static_range(C.tile.block_n):
        sums, exists, maxes, row_sums = _load_split(P, S, C, place, splits, first + split)
        parts += ((tl.load(sums + columns, mask=exists, other=0.0), maxes, row_sums),)
        row_max = tl.maximum(row_max, maxes)
    acc, row_sum = tl.zeros_like(parts[0][0]), tl.zeros_like(row_max)
    for split in tl.static_range(C.tile.block_n):
        weight = tl.exp2(parts[split][1] - finite_max(row_max))
        acc, row_sum = acc + parts[split][0] * weight, row_sum + parts[split][2] * weight
    return acc, row_sum, row_max


@triton.jit
def _combine_block(P: Value, S: Value, C: tl.constexpr, seq: Value, block: Value, splits: Value) -> None:
    """A block is `block_m` rows by `columns` columns of one KV head. It takes `block_n` splits at a time."""
    ROWS: tl.constexpr = C.tile.block_m
    COLUMNS: tl.constexpr = C.tile.columns
    column_block, block = block % (C.dim_v_padded // COLUMNS), block // (C.dim_v_padded // COLUMNS)
    kv_head, rows = block % C.kv_heads, block // C.kv_heads * ROWS + tl.arange(0, ROWS)[:, None]
    columns, wanted = column_block * COLUMNS + tl.arange(0, COLUMNS)[None, :], rows < seq.q_len * C.group
    _, _, v_descale = load_scales(P, S, C, seq, kv_head)
    acc, row_sum = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, 1], tl.float32)
    row_max, place = row_sum - INF, (kv_head, rows, wanted)
    for first in range(0, splits[2], C.tile.block_n):
        if C.tile.splits_across_threads:
            more_acc, more_sum, new_max = _fold_across_threads(P, S, C, place, columns, splits, first, row_max)
        else:
            more_acc, more_sum, new_max = _fold_in_threads(P, S, C, place, columns, splits, first, row_max)
        alpha = tl.exp2(row_max - finite_max(new_max))
        acc, row_sum, row_max = acc * alpha + more_acc, row_sum * alpha + more_sum, new_max
    factor = finish_rows(P, S, C, seq, kv_head, rows, wanted & (column_block == 0), row_max, row_sum) * v_descale
    pointers = out_rows(P, S, C, seq, kv_head, rows) + columns
    tl.store(pointers, acc * factor, mask=wanted & (columns < C.dim_v))


@triton.jit
def combine_splits(P: Value, S: Value, C: tl.constexpr) -> None:
    plan = S.schedule
    index, block = plan.first_sequence + tl.program_id(0) // plan.combiners, tl.program_id(0) % plan.combiners
    # The split kernel has waited for the inputs already, so they can be read while it runs.
    seq = load_sequence(P, S, C, index)
    rows = seq.q_len * C.group
    blocks = (rows + C.tile.block_m - 1) // C.tile.block_m * (C.kv_heads * C.dim_v_padded // C.tile.columns)
    wait_for_previous_kernel(C)
    if (block < blocks) & (rows <= plan.slot_rows):
        splits = splits_of(P, S, C, index)
        while (splits[2] > 1) & (block < blocks):
            _combine_block(P, S, C, seq, block, splits)
            block += plan.combiners


@triton.jit
def _at(pointer: Value, strides: Value, token: Value, head: Value) -> Value:
    return pointer + token * strides[0] + head * strides[1]


@triton.jit
def _row(pointer: Value, strides: Value, C: tl.constexpr, token: Value, head: Value, columns: Value) -> Value:
    return _at(pointer, strides, token, head)[:, None] + (columns if C.unit_rows else columns.to(tl.int64) * strides[2])


@triton.jit
def merge_states(P: Value, S: Value, C: tl.constexpr) -> None:
    """P and S.strides run over v_a, s_a, v_b, s_b, v_merged and s_merged."""
    rows = tl.program_id(0).to(tl.int64) * C.rows + tl.arange(0, C.rows)
    token, head, wanted = rows // C.heads, rows % C.heads, rows < S.rows
    TO_BASE2: tl.constexpr = 1.0 if C.base2 else LOG2E
    lse_a = tl.load(_at(P[1], S.strides[1], token, head), mask=wanted, other=0.0).to(tl.float32)
    lse_b = tl.load(_at(P[3], S.strides[3], token, head), mask=wanted, other=0.0).to(tl.float32)
    lse_a, lse_b = tl.where(lse_a == INF, -INF, lse_a), tl.where(lse_b == INF, -INF, lse_b)
    base = finite_max(tl.maximum(lse_a, lse_b))
    weight_a, weight_b = tl.exp2((lse_a - base) * TO_BASE2), tl.exp2((lse_b - base) * TO_BASE2)
    row_sum = weight_a + weight_b
    factor = tl.where(row_sum == 0, 0.0, 1.0 / row_sum)
    for first in range(0, C.dim, C.columns):
        columns = first + tl.arange(0, C.columns)[None, :]
        inside = wanted[:, None] & (columns < C.dim)
        # An empty side's values may be anything.
        a = tl.load(_row(P[0], S.strides[0], C, token, head, columns), inside & (lse_a != -INF)[:, None], 0.0)
        b = tl.load(_row(P[2], S.strides[2], C, token, head, columns), inside & (lse_b != -INF)[:, None], 0.0)
        merged = a.to(tl.float32) * (weight_a * factor)[:, None] + b.to(tl.float32) * (weight_b * factor)[:, None]
        tl.debug_barrier()  # The outputs may be the inputs.
        tl.store(_row(P[4], S.strides[4], C, token, head, columns), merged, mask=inside)
    tl.debug_barrier()
    tl.store(_at(P[5], S.strides[5], token, head), base + tl.log2(row_sum) * (1.0 if C.base2 else LN2), mask=wanted)
