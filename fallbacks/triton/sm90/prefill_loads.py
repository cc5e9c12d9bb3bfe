"""The prefill kernel's producers. One claims each tile, and tells all the other warps in a note where it lies.

With the bulk copy engine, K, V and Q each have warps of their own. Without it, one warp group loads all three.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attn_hal.fallbacks.triton.common.arguments import Value
from attn_hal.fallbacks.triton.common.schedule import locate_tile, tile_counter, tile_work
from attn_hal.fallbacks.triton.common.sequence import load_sequence, query_offsets
from attn_hal.fallbacks.triton.sm90.pipeline import (
    GROUP_THREADS,
    PLAIN,
    block_count,
    copy_layout,
    copy_rows,
    copy_spans,
    finish_copies,
    locate_block,
    look_up_block,
    make_pipeline,
    mark_free,
    mark_ready,
    operand_buffers,
    ready_when_copied,
    rows_of,
    wait_free,
    wait_ready,
)
from attn_hal.fallbacks.triton.sm90.rows import GROUP_ROWS
from attn_hal.fallbacks.triton.sm90.tma_loads import describe, load_blocks

QUERY_WARPS = gl.constexpr(2)


class Buffers(NamedTuple):
    """The stages of Q are the consumers' shares of a tile."""

    notes: Value
    q_head: Value
    q_tail: Value
    k_head: Value
    k_tail: Value
    v: Value
    note_pipe: Value
    q_pipe: Value
    k_pipe: Value
    v_pipe: Value


@gluon.jit
def make_buffers(DTYPE: gl.constexpr, C: gl.constexpr) -> Value:
    STAGES: gl.constexpr = C.tile.stages
    CONSUMERS: gl.constexpr = C.tile.block_m // GROUP_ROWS
    TMA: gl.constexpr = C.tile.tma_keys > 0
    return Buffers(
        gl.allocate_shared_memory(gl.int32, [6, 1], PLAIN),
        operand_buffers(DTYPE, CONSUMERS, GROUP_ROWS, C.dim_head),
        operand_buffers(DTYPE, CONSUMERS, GROUP_ROWS, C.dim_tail),
        operand_buffers(DTYPE, STAGES, C.tile.block_n, C.dim_head),
        operand_buffers(DTYPE, STAGES, C.tile.block_n, C.dim_tail),
        operand_buffers(DTYPE, STAGES, C.tile.block_n, C.dim_v_padded),
        make_pipeline(2, 1, CONSUMERS + 2 * TMA),
        make_pipeline(CONSUMERS, 32 * QUERY_WARPS if TMA else GROUP_THREADS, 1),
        make_pipeline(STAGES, 1 if TMA else GROUP_THREADS, CONSUMERS),
        make_pipeline(STAGES, 1 if TMA else GROUP_THREADS, CONSUMERS),
    )


@gluon.jit
def _send_note(buffers: Value, count: Value, note: Value) -> None:
    first = wait_free(buffers.note_pipe, count) * 3
    cell = gl.zeros([1], gl.int32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    for field in gl.static_range(3):
        buffers.notes.index(first + field).store(cell + note[field])
    mark_ready(buffers.note_pipe, count)


@gluon.jit
def receive_note(buffers: Value, count: Value) -> Value:
    """The sequence, KV head and first row of this program's tile number `count`. After the last, the row is -1."""
    first = wait_ready(buffers.note_pipe, count) * 3
    note: Value = ()
    for field in gl.static_range(3):
        note += (buffers.notes.index(first + field).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])).item(),)
    mark_free(buffers.note_pipe, count)
    return note


@gluon.jit
def _load_queries(
    P: Value, S: Value, C: gl.constexpr, buffers: Value, seq: Value, kv_head: Value, first_row: Value, count: Value
) -> None:
    CONSUMERS: gl.constexpr = C.tile.block_m // GROUP_ROWS
    for consumer in range(CONSUMERS):
        rows = (
            first_row + consumer * GROUP_ROWS + rows_of(GROUP_ROWS, copy_layout(P.q.dtype.element_ty, gl.num_warps()))
        )
        queries = P.q + query_offsets(C, seq, kv_head, rows, (S.q_batch, S.q_token, S.q_head))
        stage = wait_free(buffers.q_pipe, CONSUMERS * count + consumer)
        copy_spans(C, buffers.q_head, buffers.q_tail, stage, queries, rows < seq.q_len * C.group)
        ready_when_copied(buffers.q_pipe, CONSUMERS * count + consumer)


@gluon.jit
def _load_k(
    P: Value, S: Value, C: gl.constexpr, buffers: Value, work: Value, block: Value, entries: Value, turn: Value
) -> None:
    rows, _, wanted = locate_block(P, S, C, work, block, entries)
    copy_spans(C, buffers.k_head, buffers.k_tail, wait_free(buffers.k_pipe, turn), rows, wanted)
    ready_when_copied(buffers.k_pipe, turn)


@gluon.jit
def _load_by_thread(
    P: Value, S: Value, C: gl.constexpr, buffers: Value, work: Value, count: Value, turn: Value
) -> Value:
    """All of a tile. K runs a block ahead of V, as the consumers use them."""
    entries, blocks = look_up_block(P, S, C, work, 0), block_count(C, work)
    upcoming = look_up_block(P, S, C, work, 1)
    _load_k(P, S, C, buffers, work, 0, entries, turn)
    _load_queries(P, S, C, buffers, work.seq, work.kv_head, work.first_row, count)
    for block in range(blocks):
        if block + 1 < blocks:
            _load_k(P, S, C, buffers, work, block + 1, upcoming, turn + 1)
        _, rows, wanted = locate_block(P, S, C, work, block, entries)
        entries, upcoming = upcoming, look_up_block(P, S, C, work, block + 2)
        copy_rows(buffers.v.index(wait_free(buffers.v_pipe, turn)), rows, wanted, 0, C.dim_v)
        ready_when_copied(buffers.v_pipe, turn)
        turn += 1
    return turn


@gluon.jit
def claim_and_load(P: Value, S: Value, C: gl.constexpr, buffers: Value) -> None:
    """Loads K, and without the bulk copy engine Q and V too."""
    if C.tile.tma_keys > 0:
        spans = (buffers.k_head, buffers.k_tail) if C.dim_tail > 0 else (buffers.k_head,)
        source = describe(C, P.k, (S.k_outer, S.k_token, S.k_head), C.dim, spans, buffers.k_pipe)
    tile = gl.program_id(0)
    count, turn = tile * 0, tile * 0
    while tl.condition(tile < S.schedule.tiles, disable_licm=True):
        index, kv_head, first_row = locate_tile(P, S, C, tile)
        if first_row >= 0:
            _send_note(buffers, count, (index, kv_head, first_row))
            work = tile_work(P, S, C, index, kv_head, first_row)
            if C.tile.tma_keys > 0:
                turn = load_blocks(P, S, C, source, C.dim, work, turn)
            else:
                turn = _load_by_thread(P, S, C, buffers, work, count, turn)
            count += 1
        tile = gl.num_programs(0) + gl.atomic_add(tile_counter(P), 1, sem="relaxed")
    _send_note(buffers, count, (0, 0, -1))
    finish_copies()


@gluon.jit
def load_values(P: Value, S: Value, C: gl.constexpr, buffers: Value) -> None:
    source = describe(C, P.v, (S.v_outer, S.v_token, S.v_head), C.dim_v, (buffers.v,), buffers.v_pipe)
    count, turn = gl.to_tensor(0), gl.to_tensor(0)
    index, kv_head, first_row = receive_note(buffers, count)
    while first_row >= 0:
        turn = load_blocks(P, S, C, source, C.dim_v, tile_work(P, S, C, index, kv_head, first_row), turn)
        count += 1
        index, kv_head, first_row = receive_note(buffers, count)
    finish_copies()


@gluon.jit
def load_queries(P: Value, S: Value, C: gl.constexpr, buffers: Value) -> None:
    count = gl.to_tensor(0)
    index, kv_head, first_row = receive_note(buffers, count)
    while first_row >= 0:
        _load_queries(P, S, C, buffers, load_sequence(P, S, C, index), kv_head, first_row, count)
        count += 1
        index, kv_head, first_row = receive_note(buffers, count)
    finish_copies()
