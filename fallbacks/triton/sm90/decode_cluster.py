"""Decode over so few keys that latency sets the pace: one launch, no plan and no producer.

A cluster of programs takes one KV head of one sequence. Each attends to a piece of the keys, and after the cluster's
barrier each joins a share of the outputs.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attn_hal.fallbacks.triton.common.arguments import INF, MAX_CLUSTER, Value
from attn_hal.fallbacks.triton.common.dependent_launch import wait_for_previous_kernel
from attn_hal.fallbacks.triton.common.results import (
    clear_tokens_outside_sequences,
    finish_rows,
    finite_max,
    partial_stats,
    partial_sums,
    store_out,
)
from attn_hal.fallbacks.triton.common.schedule import Work, rows_work
from attn_hal.fallbacks.triton.common.sequence import load_scales, load_sequence, row_capacity
from attn_hal.fallbacks.triton.sm90.pipeline import (
    GROUP_THREADS,
    block_count,
    columns_of,
    look_up_block,
    plan_lanes,
    rows_of,
)
from attn_hal.fallbacks.triton.sm90.transposed import attend, load_block, make_buffers


@gluon.jit
def _log2(power_of_two: Value) -> Value:
    return gl.inline_asm_elementwise("bfind.u32 $0, $1;", "=r,r", [power_of_two], gl.int32, is_pure=True, pack=1)


@gluon.jit
def _narrowed(whole: Value, origin: Value, high: Value, slot: Value) -> Value:
    exists, seq, kv_head, first_row, _, low, _, shared_low, shared_high, _ = whole
    return Work(exists, seq, kv_head, first_row, origin, low, high, shared_low, gl.minimum(shared_high, high), slot)


@gluon.jit
def _piece_of(C: gl.constexpr, whole: Value, ordinal: Value, pieces: Value, slot: Value) -> Value:
    grain = ((block_count(C, whole) + pieces - 1) >> _log2(pieces)) * C.tile.block_n
    origin = whole.origin + ordinal * grain
    return _narrowed(whole, origin, gl.minimum(whole.high, origin + grain), slot)


@gluon.jit
def _join(P: Value, S: Value, C: gl.constexpr, work: Value, ordinal: Value, pieces: Value) -> None:
    """A thread takes two columns of a row from every piece, so nothing passes between threads."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 2], [32, 1], [4, 1], [1, 0])
    PAIRS: gl.constexpr = C.dim_v_padded // 2
    _, _, v_descale = load_scales(P, S, C, work.seq, work.kv_head)
    barrier: gl.constexpr = "barrier.cluster.arrive; barrier.cluster.wait; mov.u32 $0, 0;"
    gl.inline_asm_elementwise(barrier, "=r,~{memory}", [], gl.int32, is_pure=False, pack=1)
    for first in range(ordinal * GROUP_THREADS, work.seq.q_len * C.group * PAIRS, pieces * GROUP_THREADS):
        pair = first + rows_of(GROUP_THREADS, LAYOUT)[:, None]
        rows, columns = pair // PAIRS, pair % PAIRS * 2 + columns_of(2, LAYOUT)[None, :]
        wanted = rows < work.seq.q_len * C.group
        parts: Value = ()
        row_max = gl.full(rows.shape, -INF, gl.float32, LAYOUT)
        for piece in gl.static_range(MAX_CLUSTER):
            slot, exists = work.seq.batch * pieces + piece, wanted & (piece < pieces)
            stats = partial_stats(P, S, C, slot, work.kv_head, rows)
            sums = gl.load(partial_sums(P, S, C, slot, work.kv_head, rows) + columns, exists, other=0.0)
            parts += ((sums, gl.load(stats, exists, other=-INF), gl.load(stats + 1, exists, other=0.0)),)
            row_max = gl.maximum(row_max, parts[piece][1])
        acc, row_sum = gl.zeros([GROUP_THREADS, 2], gl.float32, LAYOUT), gl.zeros_like(row_max)
        for piece in gl.static_range(MAX_CLUSTER):
            weight = gl.exp2(parts[piece][1] - finite_max(row_max))
            acc, row_sum = acc + parts[piece][0] * weight, row_sum + parts[piece][2] * weight
        factor = finish_rows(P, S, C, work.seq, work.kv_head, rows, wanted & (pair % PAIRS == 0), row_max, row_sum)
        store_out(P, S, C, work, rows, columns, acc * (factor * v_descale))


@gluon.jit
def decode_cluster_attention(P: Value, S: Value, C: gl.constexpr) -> None:
    buffers, pieces = make_buffers(P, C), S.schedule.sequence_slots
    cluster, ordinal = gl.program_id(0) >> _log2(pieces), gl.program_id(0) & (pieces - 1)
    index, kv_head = cluster // C.kv_heads, cluster % C.kv_heads
    wait_for_previous_kernel(C)
    seq = load_sequence(P, S, C, index)
    rows = seq.q_len * C.group
    # Most pieces are one block. Looking it up by the row's capacity does not wait for the length.
    capacity = row_capacity(S, seq.cache_row) - seq.k_start
    early = _narrowed(rows_work(S, C, seq, kv_head, 0), ordinal * C.tile.block_n, capacity, index)
    early_entries = look_up_block(P, S, C, early, 0)
    # A sequence with more rows than expected falls to the cluster's first program alone.
    shared = (pieces > 1) & (rows <= S.schedule.slot_rows)
    if (rows <= S.schedule.short_rows) & (shared | (ordinal == 0)):
        turn = gl.to_tensor(0)
        for first_row in tl.range(0, rows, C.tile.block_m, disable_licm=True):
            work = rows_work(S, C, seq, kv_head, first_row)
            if shared:
                work = _piece_of(C, work, ordinal, pieces, index * pieces + ordinal)
            entries = early_entries
            if C.has_left_edge or work.origin != early.origin:
                entries = look_up_block(P, S, C, work, 0)
            load_block(P, S, C, buffers, work, 0, entries, turn)
            turn = attend(P, S, C, buffers, work, turn, True)
            if shared:
                _join(P, S, C, work, ordinal, pieces)
    clear_tokens_outside_sequences(P, S, C, plan_lanes())
