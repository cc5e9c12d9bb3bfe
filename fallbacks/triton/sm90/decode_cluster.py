"""Decode over so few keys that latency sets the pace: one launch, no plan and no producer.

A cluster of programs takes one KV head of one sequence. Each attends to a piece of the keys, and after the cluster's
barrier each joins a share of the outputs.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attn_hal.fallbacks.triton.common.arguments import INF, MAX_CLUSTER, Value
from attn_hal.fallbacks.triton.common.dependent_launch import wait_for_previous_kernel
from attn_hal.fallbacks.triton.common.line import slot_row
from attn_hal.fallbacks.triton.common.results import (
    Splits,
    clear_tokens_outside_sequences,
    finish_rows,
    store_out,
    sum_partials,
)
from attn_hal.fallbacks.triton.common.sequence import load_scales, load_sequence, row_capacity
from attn_hal.fallbacks.triton.common.work import block_count, key_range, split_of, whole_tile
from attn_hal.fallbacks.triton.sm90.pipeline import GROUP_THREADS, columns_of, look_up_block, plan_threads, rows_of
from attn_hal.fallbacks.triton.sm90.transposed import attend, load_block, make_buffers


@gluon.jit
def _log2(power_of_two: Value) -> Value:
    return gl.inline_asm_elementwise("bfind.u32 $0, $1;", "=r,r", [power_of_two], gl.int32, is_pure=True, pack=1)


@gluon.jit
def wait_for_splits(S: Value, C: gl.constexpr, index: Value, pieces: Value) -> Value:
    """Where a sequence's partial results lie, once every program of the cluster has stored its own."""
    runs = Splits(0, 0, 0), Splits(slot_row(S, C, index * pieces, 0), S.schedule.slot_rows, pieces)
    barrier: gl.constexpr = "barrier.cluster.arrive; barrier.cluster.wait; mov.u32 $0, 0;"
    gl.inline_asm_elementwise(barrier, "=r,~{memory}", [], gl.int32, is_pure=False, pack=1)
    return runs


@gluon.jit
def _join(P: Value, S: Value, C: gl.constexpr, work: Value, ordinal: Value, pieces: Value) -> None:
    """A thread takes two columns of a row from every piece, so nothing passes between threads."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 2], [32, 1], [4, 1], [1, 0])
    PAIRS: gl.constexpr = C.dim_v_padded // 2
    _, _, v_descale = load_scales(P, S, C, work.seq, work.kv_head)
    runs = wait_for_splits(S, C, work.seq.batch, pieces)
    for first in range(ordinal * GROUP_THREADS, work.seq.q_len * C.group * PAIRS, pieces * GROUP_THREADS):
        pair = first + rows_of(GROUP_THREADS, LAYOUT)[:, None]
        rows, columns = pair // PAIRS, pair % PAIRS * 2 + columns_of(2, LAYOUT)[None, :]
        wanted = rows < work.seq.q_len * C.group
        acc, row_max, row_sum = sum_partials(P, S, C, runs, 0, MAX_CLUSTER, (work.kv_head, rows, columns, wanted), -INF)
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
    early = key_range(whole_tile(P, S, C, seq, kv_head, 0), ordinal * C.tile.block_n, capacity, index)
    early_entries = look_up_block(P, S, C, early, 0)
    # A sequence with more rows than expected falls to the cluster's first program alone.
    shared = (pieces > 1) & (rows <= S.schedule.slot_rows)
    if (rows <= S.schedule.short_rows) & (shared | (ordinal == 0)):
        turn = gl.to_tensor(0)
        for first_row in tl.range(0, rows, C.tile.block_m, disable_licm=True):
            work = whole_tile(P, S, C, seq, kv_head, first_row)
            if shared:
                blocks = (block_count(C, work) + pieces - 1) >> _log2(pieces)
                work = split_of(C, work, ordinal, blocks, slot_row(S, C, index * pieces + ordinal, kv_head))
            entries = early_entries
            if C.has_left_edge or work.origin != early.origin:
                entries = look_up_block(P, S, C, work, 0)
            load_block(P, S, C, buffers, work, 0, entries, turn)
            turn = attend(P, S, C, buffers, work, turn, True)
            if shared:
                _join(P, S, C, work, ordinal, pieces)
    clear_tokens_outside_sequences(P, S, C, plan_threads())
