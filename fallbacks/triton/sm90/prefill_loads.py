"""The prefill kernel's producers. One claims each tile, and tells all the other warps of it.

With TMA, K, V and Q each have warps of their own, and those of Q claim, since they have time to spare.
Without it, one warp group loads all three.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from attn_hal.fallbacks.triton.common.arguments import Value
from attn_hal.fallbacks.triton.common.schedule import has_work, start_work, take_work
from attn_hal.fallbacks.triton.common.sequence import locate_queries
from attn_hal.fallbacks.triton.common.work import block_count
from attn_hal.fallbacks.triton.sm90.mailbox import make_mailbox, receive_work, send_end, send_work
from attn_hal.fallbacks.triton.sm90.pipeline import (
    GROUP_THREADS,
    copy_layout,
    copy_rows,
    copy_spans,
    finish_copies,
    locate_block,
    look_up_block,
    make_pipeline,
    make_signal,
    mark_ready,
    operand_buffers,
    plan_threads,
    ready_when_copied,
    rows_of,
    wait_free,
    wait_ready,
)
from attn_hal.fallbacks.triton.sm90.prefill_fp8 import STAGING_STAGES, stage_k, stage_v, widen_block
from attn_hal.fallbacks.triton.sm90.rows import GROUP_ROWS
from attn_hal.fallbacks.triton.sm90.tma_loads import describe, load_block, look_up_pieces

QUERY_WARPS = gl.constexpr(2)
_CLAIM_AHEAD = gl.constexpr(2)  # key blocks


class Buffers(NamedTuple):
    """The stages of Q are the consumers' shares of a tile."""

    mailbox: Value
    q_head: Value
    q_tail: Value
    k_head: Value
    k_tail: Value
    v: Value
    staged_k: Value  # FP8 that is yet to be widened
    staged_v: Value
    q_pipe: Value
    k_pipe: Value
    v_pipe: Value
    ending: Value  # a phase for each work, which ends shortly before its last block of K is loaded


@gluon.jit
def make_buffers(P: Value, C: gl.constexpr) -> Value:
    CONSUMERS: gl.constexpr = C.tile.block_m // GROUP_ROWS
    TMA: gl.constexpr = C.tile.tma_keys > 0
    STORED: gl.constexpr = P.k.dtype.element_ty
    WIDENS_V: gl.constexpr = C.kv_fp8 != ""
    WIDENS_K: gl.constexpr = C.widens_keys
    K_STAGES: gl.constexpr = C.tile.stages + (STAGING_STAGES if C.q_fp8 != "" else 0)
    Q_STAGES: gl.constexpr = CONSUMERS * C.tile.query_stages
    return Buffers(
        make_mailbox(CONSUMERS + 2 * TMA),
        operand_buffers(P.q.dtype.element_ty, Q_STAGES, GROUP_ROWS, C.dim_head),
        operand_buffers(P.q.dtype.element_ty, Q_STAGES, GROUP_ROWS, C.dim_tail),
        operand_buffers(gl.float16 if WIDENS_K else STORED, K_STAGES, C.tile.block_n, C.dim_head),
        operand_buffers(STORED, K_STAGES, C.tile.block_n, C.dim_tail),
        operand_buffers(gl.float16 if WIDENS_V else STORED, C.tile.stages, C.tile.block_n, C.dim_v_padded),
        operand_buffers(STORED, STAGING_STAGES, C.tile.block_n, C.dim_head * WIDENS_K),
        operand_buffers(STORED, STAGING_STAGES, C.tile.block_n, C.dim_v_padded * WIDENS_V),
        make_pipeline(Q_STAGES, 32 * QUERY_WARPS if TMA else GROUP_THREADS, 1),
        make_pipeline(K_STAGES, 1 if TMA or WIDENS_K else GROUP_THREADS, CONSUMERS),
        make_pipeline(C.tile.stages, 1 if TMA or WIDENS_V else GROUP_THREADS, CONSUMERS),
        make_signal() if TMA else gl.to_tensor(0),
    )


@gluon.jit
def _load_queries(P: Value, S: Value, C: gl.constexpr, buffers: Value, work: Value, count: Value) -> None:
    CONSUMERS: gl.constexpr = C.tile.block_m // GROUP_ROWS
    layout: gl.constexpr = copy_layout(P.q.dtype.element_ty, gl.num_warps())
    for consumer in range(CONSUMERS):
        rows = work.first_row + consumer * GROUP_ROWS + rows_of(GROUP_ROWS, layout)
        queries, _, wanted = locate_queries(P, S, C, work, rows)
        stage = wait_free(buffers.q_pipe, CONSUMERS * count + consumer)
        copy_spans(C, buffers.q_head, buffers.q_tail, stage, queries, wanted)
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
    _load_queries(P, S, C, buffers, work, count)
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
def _load_and_widen(
    P: Value, S: Value, C: gl.constexpr, buffers: Value, work: Value, count: Value, turn: Value
) -> Value:
    """The same from an FP8 cache. Copies of K and of V alternate, each a group of its own, even past the last block."""
    blocks = block_count(C, work)
    # Triton would not carry two names for one value around the loop.
    entries, upcoming = look_up_block(P, S, C, work, 0), look_up_block(P, S, C, work, 0)
    # The first three rounds only start copies.
    for block in tl.range(-3, blocks, disable_licm=True):
        later = look_up_block(P, S, C, work, block + 4)
        if C.q_fp8 == "" and (block + 1 >= 0) & (block + 1 < blocks):
            widen_block(C, buffers.staged_k, buffers.k_head, buffers.k_pipe, turn + block + 1)
        if block + 3 < blocks:
            stage_k(P, S, C, buffers, work, block + 3, upcoming, turn + block + 3)
        async_copy.commit_group()
        if block >= 0:
            widen_block(C, buffers.staged_v, buffers.v, buffers.v_pipe, turn + block)
        if (block + 2 >= 0) & (block + 2 < blocks):
            stage_v(P, S, C, buffers, work, block + 2, entries, turn + block + 2)
        if block == -2:
            _load_queries(P, S, C, buffers, work, count)
        async_copy.commit_group()
        entries, upcoming = upcoming, later
    return turn + blocks


@gluon.jit
def claim_and_load(P: Value, S: Value, C: gl.constexpr, buffers: Value) -> None:
    """Loads Q, and without TMA K and V too."""
    cursor = start_work(P, S, C, plan_threads())
    count, turn = gl.to_tensor(0), gl.to_tensor(0)
    while tl.condition(has_work(S, C, cursor), disable_licm=True):
        work, cursor = take_work(P, S, C, cursor)
        if work.first_row >= 0:
            send_work(buffers.mailbox, count, work)
            if C.tile.tma_keys > 0:
                _load_queries(P, S, C, buffers, work, count)
                # To claim any sooner would keep work from an idle program.
                wait_ready(buffers.ending, count, S.schedule.programs > 0)
            elif C.kv_fp8 == "":
                turn = _load_by_thread(P, S, C, buffers, work, count, turn)
            else:
                turn = _load_and_widen(P, S, C, buffers, work, count, turn)
            count += 1
    send_end(buffers.mailbox, count)
    finish_copies()


@gluon.jit
def _load_by_tma(
    P: Value, S: Value, C: gl.constexpr, buffers: Value, source: Value, COLUMNS: gl.constexpr, ending: Value
) -> None:
    count, turn = gl.to_tensor(0), gl.to_tensor(0)
    work = receive_work(buffers.mailbox, count)
    while work.first_row >= 0:
        blocks = block_count(C, work)
        upcoming = look_up_pieces(P, S, C, work, work.origin)
        for block in range(blocks):
            start = work.origin + block * C.tile.block_n
            entries, upcoming = upcoming, look_up_pieces(P, S, C, work, start + C.tile.block_n)
            if ending is not None and block == gl.maximum(blocks - _CLAIM_AHEAD, 0):
                mark_ready(ending, count)
            load_block(P, S, C, source, COLUMNS, work, start, entries, turn + block)
        count, turn = count + 1, turn + blocks
        work = receive_work(buffers.mailbox, count)
    finish_copies()


@gluon.jit
def load_keys(P: Value, S: Value, C: gl.constexpr, buffers: Value) -> None:
    spans = (buffers.k_head, buffers.k_tail) if C.dim_tail > 0 else (buffers.k_head,)
    source = describe(C, P.k, (S.k_outer, S.k_token, S.k_head), C.dim, spans, buffers.k_pipe)
    _load_by_tma(P, S, C, buffers, source, C.dim, buffers.ending)


@gluon.jit
def load_values(P: Value, S: Value, C: gl.constexpr, buffers: Value) -> None:
    source = describe(C, P.v, (S.v_outer, S.v_token, S.v_head), C.dim_v, (buffers.v,), buffers.v_pipe)
    _load_by_tma(P, S, C, buffers, source, C.dim_v, None)
