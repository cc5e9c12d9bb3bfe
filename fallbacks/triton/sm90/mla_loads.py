"""The MLA kernel's producer. It takes the work, and brings the queries and keys to shared memory."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from attn_hal.fallbacks.triton.common.arguments import INF, PACKED_TOKEN_BYTES, Value
from attn_hal.fallbacks.triton.common.results import clear_tokens_outside_sequences
from attn_hal.fallbacks.triton.common.schedule import has_work, take_work
from attn_hal.fallbacks.triton.common.sequence import locate_queries
from attn_hal.fallbacks.triton.common.work import block_count
from attn_hal.fallbacks.triton.sm90.mailbox import send_end, send_work
from attn_hal.fallbacks.triton.sm90.mla_fp8 import (
    V4_DATA_BYTES,
    copy_plain,
    copy_v4,
    copy_v32,
    locate_v4,
    look_up_v4,
    widen_plain,
    widen_v4,
    widen_v32,
)
from attn_hal.fallbacks.triton.sm90.pipeline import (
    copy_layout,
    copy_rows,
    finish_copies,
    locate_block,
    look_up_block,
    mark_ready,
    plan_threads,
    prefetch_rows,
    ready_when_copied,
    rows_of,
    wait_free,
)
from attn_hal.fallbacks.triton.sm90.rows import GROUP_ROWS


@gluon.jit
def _look_up(P: Value, S: Value, C: gl.constexpr, work: Value, block: Value) -> Value:
    return look_up_v4(P, S, C, work, block) if C.v4_tokens else look_up_block(P, S, C, work, block)


@gluon.jit
def _locate(P: Value, S: Value, C: gl.constexpr, work: Value, block: Value, entries: Value) -> Value:
    return locate_v4(P, S, C, work, block, entries) if C.v4_tokens else locate_block(P, S, C, work, block, entries)


@gluon.jit
def _load_queries(P: Value, S: Value, C: gl.constexpr, buffers: Value, work: Value, turn: Value) -> None:
    stage = wait_free(buffers.q_pipe, turn)
    rows = work.first_row + rows_of(GROUP_ROWS, copy_layout(P.q.dtype.element_ty))
    q, qv, wanted = locate_queries(P, S, C, work, rows)
    if P.q.dtype.element_ty == buffers.v.dtype:
        if C.dim > 0:
            copy_rows(buffers.q.index(0), q + C.score_offset, wanted, 0, C.dim)
        if C.has_qv:
            copy_rows(buffers.qv.index(0), qv, wanted, 0, C.dim_v)
        ready_when_copied(buffers.q_pipe, turn)
    else:
        copy_plain(C, buffers.qv, buffers.q, stage, qv, q + C.score_offset, wanted)
        widen_plain(C, buffers.qv, buffers.q, stage, C.q_fp8)
        fence_async_shared()
        mark_ready(buffers.q_pipe, turn)


@gluon.jit
def _load_keys(
    P: Value, S: Value, C: gl.constexpr, buffers: Value, work: Value, block: Value, ahead: Value, turn: Value
) -> Value:
    """Load one block. `ahead` is its rows and the next one's table entries; the same is returned for the next."""
    WIDENS: gl.constexpr = P.k.dtype.element_ty != buffers.v.dtype
    located, entries = ahead
    k, v, wanted = located
    stage = wait_free(buffers.kv_pipe, turn)
    if C.v4_tokens:
        scales = copy_v4(buffers.v.index(stage), located)
    elif C.packed_tokens:
        scales = copy_v32(C, buffers.v.index(stage), buffers.k.index(stage), v, wanted)
    elif WIDENS:
        copy_plain(C, buffers.v, buffers.k, stage, v, k + C.score_offset, wanted)
    else:
        copy_rows(buffers.v.index(stage), v, wanted, 0, C.dim_v)
        if C.dim > 0:
            copy_rows(buffers.k.index(stage), k + C.score_offset, wanted, 0, C.dim)
        ready_when_copied(buffers.kv_pipe, turn)
    if C.sparse:
        buffers.missing.index(stage).store(gl.where(wanted, 0.0, -INF))
    located = _locate(P, S, C, work, block + 1, entries)
    entries = _look_up(P, S, C, work, block + 2)
    if WIDENS:
        # Nothing more is copied until this block is widened, so the next must then be near.
        STORED: gl.constexpr = PACKED_TOKEN_BYTES if C.packed_tokens else C.dim_v + C.dim * C.v_in_k
        prefetch_rows(located[1], located[2], V4_DATA_BYTES if C.v4_tokens else STORED)
        if C.v4_tokens:
            prefetch_rows(located[0], located[2], 1)
            widen_v4(C, buffers.v.index(stage), scales)
        elif C.packed_tokens:
            widen_v32(C, buffers.v.index(stage), buffers.k.index(stage), scales)
        else:
            widen_plain(C, buffers.v, buffers.k, stage, C.kv_fp8)
        fence_async_shared()
    if WIDENS or C.sparse:
        mark_ready(buffers.kv_pipe, turn)
    return located, entries


@gluon.jit
def produce(P: Value, S: Value, C: gl.constexpr, buffers: Value, cursor: Value) -> None:
    q_turn, turn = gl.to_tensor(0), gl.to_tensor(0)
    while tl.condition(has_work(S, C, cursor), disable_licm=True):
        work, cursor = take_work(P, S, C, cursor)
        if work.first_row >= 0:
            first, second = _look_up(P, S, C, work, 0), _look_up(P, S, C, work, 1)
            # The first queries can come while the table is read. Later, a stage comes free before they do.
            if q_turn == 0:
                _load_queries(P, S, C, buffers, work, q_turn)
            send_work(buffers.mailbox, q_turn, work)
            ahead = _locate(P, S, C, work, 0, first), second
            # Hoisting would spill registers.
            for block in tl.range(block_count(C, work), disable_licm=True):
                ahead = _load_keys(P, S, C, buffers, work, block, ahead, turn)
                turn += 1
                if (block == 0) & (q_turn > 0):
                    _load_queries(P, S, C, buffers, work, q_turn)
            q_turn += 1
    send_end(buffers.mailbox, q_turn)
    clear_tokens_outside_sequences(P, S, C, plan_threads())
    finish_copies()
