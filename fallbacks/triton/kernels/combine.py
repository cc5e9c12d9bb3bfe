"""Joins partial results: the splits of a sequence, and the two sides of `merge_state`."""

import triton
import triton.language as tl

from attn_hal.fallbacks.triton.kernels.arguments import INF, LN2, LOG2E, Value
from attn_hal.fallbacks.triton.kernels.dependent_launch import wait_for_previous_kernel
from attn_hal.fallbacks.triton.kernels.results import (
    finish_rows,
    finite_peak,
    out_rows,
    partial_stats,
    partial_sums,
)
from attn_hal.fallbacks.triton.kernels.schedule import splits_of
from attn_hal.fallbacks.triton.kernels.sequence import load_scales, load_sequence


@triton.jit
def _combine_block(P: Value, S: Value, C: tl.constexpr, seq: Value, block: Value, splits: Value) -> None:
    """A block is `tile.rows` rows by `tile.columns` columns of one KV head. It takes `tile.keys` splits at a time."""
    ROWS: tl.constexpr = C.tile.rows
    COLUMNS: tl.constexpr = C.tile.columns
    first_slot, second_slot, count = splits
    column_block, block = block % (C.dim_v_padded // COLUMNS), block // (C.dim_v_padded // COLUMNS)
    kv_head, rows = block % C.kv_heads, block // C.kv_heads * ROWS + tl.arange(0, ROWS)
    columns, wanted = column_block * COLUMNS + tl.arange(0, COLUMNS), rows < seq.q_len * C.group
    _, _, v_descale = load_scales(P, S, C, seq, kv_head)
    weighted, total = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS], tl.float32)
    peak = total - INF
    for first in range(0, count, C.tile.keys):
        split = first + tl.arange(0, C.tile.keys)[:, None]
        slots, exists = tl.where(split == 0, first_slot, second_slot + split - 1), (split < count) & wanted[None, :]
        stats = partial_stats(P, S, C, slots, kv_head, rows[None, :])
        sums = partial_sums(P, S, C, slots, kv_head, rows[None, :])[:, :, None] + columns[None, None, :]
        sums = tl.load(sums, mask=exists[:, :, None], other=0.0)
        peaks, totals = tl.load(stats, mask=exists, other=-INF), tl.load(stats + 1, mask=exists, other=0.0)
        new_peak = tl.maximum(peak, tl.max(peaks, 0))
        base = finite_peak(new_peak)
        weights, decay = tl.exp2(peaks - base[None, :]), tl.exp2(peak - base)
        weighted = weighted * decay[:, None] + tl.sum(sums * weights[:, :, None], 0)
        peak, total = new_peak, total * decay + tl.sum(totals * weights, 0)
    factor = finish_rows(P, S, C, seq, kv_head, rows, wanted & (column_block == 0), peak, total) * v_descale
    pointers = out_rows(P, S, C, seq, kv_head, rows)[:, None] + columns[None, :]
    tl.store(pointers, weighted * factor[:, None], mask=wanted[:, None] & (columns[None, :] < C.dim_v))


@triton.jit
def combine_splits(P: Value, S: Value, C: tl.constexpr) -> None:
    plan = S.schedule
    index, block = plan.first_sequence + tl.program_id(0) // plan.combiners, tl.program_id(0) % plan.combiners
    # The split kernel has waited for the inputs already, so they can be read while it runs.
    seq = load_sequence(P, S, C, index)
    rows = seq.q_len * C.group
    blocks = (rows + C.tile.rows - 1) // C.tile.rows * (C.kv_heads * C.dim_v_padded // C.tile.columns)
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
    base = finite_peak(tl.maximum(lse_a, lse_b))
    weight_a, weight_b = tl.exp2((lse_a - base) * TO_BASE2), tl.exp2((lse_b - base) * TO_BASE2)
    total = weight_a + weight_b
    factor = tl.where(total == 0, 0.0, 1.0 / total)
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
    tl.store(_at(P[5], S.strides[5], token, head), base + tl.log2(total) * (1.0 if C.base2 else LN2), mask=wanted)
