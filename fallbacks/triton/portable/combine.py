"""Joins partial results: the splits of a sequence, and the two sides of `merge_state`."""

import triton
import triton.language as tl

from attn_hal.fallbacks.triton.common.arguments import INF, LN2, LOG2E, Value
from attn_hal.fallbacks.triton.common.dependent_launch import wait_for_previous_kernel
from attn_hal.fallbacks.triton.common.line import splits_on_line
from attn_hal.fallbacks.triton.common.queue import ROW_MULTIPLE, SPLIT_ROWS, find_split_row
from attn_hal.fallbacks.triton.common.results import finish_rows, load_partial, out_rows, sum_partials
from attn_hal.fallbacks.triton.common.sequence import load_scales, load_sequence, scratch_integers
from attn_hal.fallbacks.triton.common.softmax import finite_max, online_softmax
from attn_hal.fallbacks.triton.common.work import ceil_div


@triton.jit
def _combine_block(P: Value, S: Value, C: tl.constexpr, seq: Value, block: Value, runs: Value) -> None:
    """A block is `block_m` rows by `columns` columns of one KV head. It takes `block_n` splits at a time."""
    ROWS: tl.constexpr = C.tile.block_m
    COLUMNS: tl.constexpr = C.tile.columns
    column_block, block = block % (C.dim_v_padded // COLUMNS), block // (C.dim_v_padded // COLUMNS)
    kv_head, rows = block % C.kv_heads, block // C.kv_heads * ROWS + tl.arange(0, ROWS)[:, None]
    columns, wanted = column_block * COLUMNS + tl.arange(0, COLUMNS)[None, :], rows < seq.q_len * C.group
    _, _, v_descale = load_scales(P, S, C, seq, kv_head)
    acc, row_sum = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, 1], tl.float32)
    row_max, place = row_sum - INF, (kv_head, rows, columns, wanted)
    for first in range(0, runs[0].count + runs[1].count, C.tile.block_n):
        if C.tile.splits_across_threads:
            accs, maxes, sums = load_partial(P, S, C, runs, first + tl.arange(0, C.tile.block_n)[:, None], place)
            p, alpha, new_max = online_softmax(maxes, None, tl.max(maxes, 0, keep_dims=True), row_max, 0)
            more_acc, more_sum = tl.sum(accs * p, 0, keep_dims=True), tl.sum(sums * p, 0, keep_dims=True)
        else:
            more_acc, new_max, more_sum = sum_partials(P, S, C, runs, first, C.tile.block_n, place, row_max)
            alpha = tl.exp2(row_max - finite_max(new_max))
        acc, row_max, row_sum = acc * alpha + more_acc, new_max, row_sum * alpha + more_sum
    factor = finish_rows(P, S, C, seq, kv_head, rows, wanted & (column_block == 0), row_max, row_sum) * v_descale
    pointers = out_rows(P, S, C, seq, kv_head, rows) + columns
    tl.store(pointers, acc * factor, mask=wanted & (columns < C.dim_v))


@triton.jit
def _combine_line(P: Value, S: Value, C: tl.constexpr) -> None:
    plan = S.schedule
    index, block = plan.first_sequence + tl.program_id(0) // plan.combiners, tl.program_id(0) % plan.combiners
    # The attention kernel has waited for the inputs already, so they can be read while it runs.
    seq = load_sequence(P, S, C, index)
    rows = seq.q_len * C.group
    blocks = ceil_div(rows, C.tile.block_m) * (C.kv_heads * C.dim_v_padded // C.tile.columns)
    wait_for_previous_kernel(C)
    if (block < blocks) & (rows <= plan.slot_rows):
        runs = splits_on_line(P, S, C, index)
        while (runs[1].count > 0) & (block < blocks):
            _combine_block(P, S, C, seq, block, runs)
            block += plan.combiners


@triton.jit
def _combine_queues(P: Value, S: Value, C: tl.constexpr) -> None:
    COLUMN_BLOCKS: tl.constexpr = C.dim_v_padded // C.tile.columns
    tl.static_assert(ROW_MULTIPLE % C.tile.block_m == 0)
    # The attention kernel has waited for the plan already, so it can be read while that runs.
    blocks = tl.load(scratch_integers(P) + SPLIT_ROWS) // C.tile.block_m * COLUMN_BLOCKS
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        seq, place, runs = find_split_row(P, S, C, block // COLUMN_BLOCKS * C.tile.block_m)
        wait_for_previous_kernel(C)
        _combine_block(P, S, C, seq, place // C.tile.block_m * COLUMN_BLOCKS + block % COLUMN_BLOCKS, runs)
    wait_for_previous_kernel(C)  # The next kernel waits for this one alone.


@triton.jit
def combine_splits(P: Value, S: Value, C: tl.constexpr) -> None:
    if S.schedule.programs > 0:
        _combine_queues(P, S, C)
    else:
        _combine_line(P, S, C)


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
