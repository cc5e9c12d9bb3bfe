"""64 rows against values 512 wide: MLA with many heads, dense or sparse, and plain attention at head size 512.

Their `acc` fills two warp groups' registers. The first computes the scores, hands `p` to the second through shared
memory, and each multiplies it by half of V. A third takes the work, loads the keys, and widens them if they are FP8.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from attn_hal.fallbacks.triton.common.arguments import (
    INF,
    PACKED_ROPE_OFFSET,
    PACKED_SCALE_GROUP,
    PACKED_TOKEN_BYTES,
    Value,
)
from attn_hal.fallbacks.triton.common.fp8 import to_float
from attn_hal.fallbacks.triton.common.results import clear_tokens_outside_sequences, finish_work
from attn_hal.fallbacks.triton.common.schedule import first_cursor, has_work, take_work
from attn_hal.fallbacks.triton.common.sequence import load_scales, locate_queries
from attn_hal.fallbacks.triton.common.work import block_count
from attn_hal.fallbacks.triton.sm90.mailbox import make_mailbox, receive_work, send_end, send_work
from attn_hal.fallbacks.triton.sm90.pipeline import (
    GROUP_THREADS,
    PLAIN,
    copy_layout,
    copy_rows,
    finish_copies,
    locate_block,
    look_up_block,
    make_pipeline,
    mark_free,
    mark_ready,
    mma_layout,
    operand_buffers,
    plan_threads,
    prefetch_rows,
    ready_when_copied,
    row_pieces,
    rows_of,
    wait_free,
    wait_ready,
)
from attn_hal.fallbacks.triton.sm90.rows import (
    GROUP_ROWS,
    as_left_operand,
    block_logits,
    empty_softmax,
    finish_row_sum,
    scale_rows,
    scales_of,
    softmax_step,
    store_acc,
)

_HALF = gl.constexpr(256)
_PIECE = PACKED_SCALE_GROUP
_PIECES = gl.constexpr(4)


class Buffers(NamedTuple):
    mailbox: Value
    q: Value
    qv: Value
    k: Value
    v: Value
    missing: Value  # sparse attention: -inf for each index that names no key, else 0
    p: Value
    factors: Value  # for the second group's `acc`: each block's `alpha`, then the final factor
    q_pipe: Value
    kv_pipe: Value
    p_pipe: Value


@gluon.jit
def _load_piece(rows: Value, wanted: Value, START: gl.constexpr, WIDTH: gl.constexpr, END: gl.constexpr) -> Value:
    pointers, mask = row_pieces(rows, wanted, START, WIDTH, END)
    return gl.load(pointers, mask, other=0, cache_modifier=".cg")


@gluon.jit
def _load_narrow(C: gl.constexpr, rope_rows: Value, latent_rows: Value, wanted: Value, PACKED: gl.constexpr) -> Value:
    """FP8 rows in registers: the rotary part, the latent's pieces, and those pieces' scales."""
    pieces: Value = ()
    scales: Value = ()
    for piece in gl.static_range(_PIECES):
        pieces += (_load_piece(latent_rows, wanted, piece * _PIECE, _PIECE, C.dim_v),)
        if PACKED:
            scales += (gl.load((latent_rows + C.dim_v).to(gl.pointer_type(gl.float32)) + piece, wanted, other=0),)
    if PACKED:
        rope_rows = (latent_rows + PACKED_ROPE_OFFSET).to(gl.pointer_type(gl.bfloat16))
        rope_rows = gl.convert_layout(rope_rows, gl.SliceLayout(1, copy_layout(gl.bfloat16)), assert_trivial=True)
        wanted = gl.convert_layout(wanted, rope_rows.type.layout, assert_trivial=True)
    return _load_piece(rope_rows, wanted, 0, C.dim_head, C.dim), pieces, scales


@gluon.jit
def _store_widened(
    C: gl.constexpr, rope: Value, latent: Value, narrow: Value, FORMAT: gl.constexpr, PACKED: gl.constexpr
) -> None:
    rope_values, pieces, scales = narrow
    rope.store(to_float(rope_values, "" if PACKED else FORMAT, C).to(rope.dtype))
    for piece in gl.static_range(_PIECES):
        values = to_float(pieces[piece], FORMAT, C)
        if PACKED:
            values *= scales[piece][:, None]
        latent.slice(piece * _PIECE, _PIECE, 1).store(values.to(latent.dtype))
    fence_async_shared()


@gluon.jit
def _load_queries(P: Value, S: Value, C: gl.constexpr, buffers: Value, work: Value, turn: Value) -> None:
    rows = work.first_row + rows_of(GROUP_ROWS, copy_layout(P.q.dtype.element_ty))
    q, qv, wanted = locate_queries(P, S, C, work, rows)
    q += C.score_offset
    wait_free(buffers.q_pipe, turn)
    if C.q_fp8 == "":
        copy_rows(buffers.q.index(0), q, wanted, 0, C.dim)
        if C.has_qv:
            copy_rows(buffers.qv.index(0), qv, wanted, 0, C.dim_v)
        ready_when_copied(buffers.q_pipe, turn)
    else:
        _store_widened(
            C, buffers.q.index(0), buffers.qv.index(0), _load_narrow(C, q, qv, wanted, False), C.q_fp8, False
        )
        mark_ready(buffers.q_pipe, turn)


@gluon.jit
def _load_keys(
    P: Value, S: Value, C: gl.constexpr, buffers: Value, work: Value, block: Value, ahead: Value, turn: Value
) -> Value:
    """Load one block. `ahead` is its rows and the next one's table entries; the same is returned for the next."""
    WIDENS: gl.constexpr = P.k.dtype.element_ty.primitive_bitwidth == 8
    located, entries = ahead
    k, v, wanted = located
    if WIDENS:
        narrow = _load_narrow(C, k + C.score_offset, v, wanted, C.packed_tokens)
    located = locate_block(P, S, C, work, block + 1, entries)
    entries = look_up_block(P, S, C, work, block + 2)
    if WIDENS:
        # Registers hold only one block, so the next can come no nearer than L2 while this one is widened.
        BYTES: gl.constexpr = PACKED_TOKEN_BYTES if C.packed_tokens else C.dim_v + C.dim * C.v_in_k
        prefetch_rows(located[1], located[2], BYTES)
    stage = wait_free(buffers.kv_pipe, turn)
    if WIDENS:
        FORMAT: gl.constexpr = "e4m3fn" if C.packed_tokens else C.kv_fp8
        _store_widened(C, buffers.k.index(stage), buffers.v.index(stage), narrow, FORMAT, C.packed_tokens)
    else:
        copy_rows(buffers.v.index(stage), v, wanted, 0, C.dim_v)
        copy_rows(buffers.k.index(stage), k + C.score_offset, wanted, 0, C.dim)
    if C.sparse:
        buffers.missing.index(stage).store(gl.where(wanted, 0.0, -INF))
    ready_when_copied(buffers.kv_pipe, turn)
    mark_ready(buffers.kv_pipe, turn)
    return located, entries


@gluon.jit
def _produce(P: Value, S: Value, C: gl.constexpr, buffers: Value, cursor: Value) -> None:
    q_turn, turn = gl.to_tensor(0), gl.to_tensor(0)
    while tl.condition(has_work(S, C, cursor), disable_licm=True):
        work, cursor = take_work(P, S, C, cursor)
        if work.first_row >= 0:
            send_work(buffers.mailbox, q_turn, work)
            first = look_up_block(P, S, C, work, 0)
            ahead = locate_block(P, S, C, work, 0, first), look_up_block(P, S, C, work, 1)
            # Hoisting would spill registers.
            for block in tl.range(block_count(C, work), disable_licm=True):
                ahead = _load_keys(P, S, C, buffers, work, block, ahead, turn)
                turn += 1
                # The first stage comes free before the queries do.
                if block == 0:
                    _load_queries(P, S, C, buffers, work, q_turn)
            q_turn += 1
    send_end(buffers.mailbox, q_turn)
    clear_tokens_outside_sequences(P, S, C, plan_threads())
    finish_copies()


@gluon.jit
def _scores(C: gl.constexpr, buffers: Value, stage: Value, k_scale: Value, v_scale: Value) -> Value:
    """A block's scores, which still need `k_scale` if q·k and qv·v have that one scale."""
    zeros = gl.zeros([GROUP_ROWS, C.tile.block_n], gl.float32, mma_layout(C.tile.block_n))
    k, v = buffers.k.index(stage).permute((1, 0)), buffers.v.index(stage).permute((1, 0))
    pending = warpgroup_mma(buffers.q.index(0), k, zeros, use_acc=False, is_async=True)
    if C.has_qv and C.one_scale:
        pending = warpgroup_mma(buffers.qv.index(0), v, pending, is_async=True)
    scores = warpgroup_mma_wait(0, deps=[pending])
    if not C.one_scale:
        scores = gl.fma(scores, k_scale, warpgroup_mma(buffers.qv.index(0), v, zeros, use_acc=False) * v_scale)
    return scores


@gluon.jit
def _lead(P: Value, S: Value, C: gl.constexpr, buffers: Value) -> None:
    SCORES: gl.constexpr = mma_layout(C.tile.block_n)
    ACC: gl.constexpr = mma_layout(_HALF)
    q_turn, turn, handed = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    work = receive_work(buffers.mailbox, q_turn)
    while tl.condition(work.first_row >= 0, disable_licm=True):
        k_scale, v_scale, _ = load_scales(P, S, C, work.seq, work.kv_head)
        scale = k_scale if C.one_scale else gl.to_tensor(1.0)
        scales = scales_of(S, C, scale, scale)
        row_max, row_sum = empty_softmax(SCORES)
        acc = gl.zeros([GROUP_ROWS, _HALF], gl.float32, ACC)
        blocks = block_count(C, work)
        wait_ready(buffers.q_pipe, q_turn)
        # Hoisting would hold each of Q's 36 WGMMA descriptors in registers.
        for block in tl.range(blocks, disable_licm=True):
            stage = wait_ready(buffers.kv_pipe, turn)
            scores = _scores(C, buffers, stage, k_scale, v_scale)
            if block == blocks - 1:
                mark_free(buffers.q_pipe, q_turn)
            if C.sparse:
                if not C.positive_scale:
                    scores *= scales.sign
                scores += buffers.missing.index(stage).load(gl.SliceLayout(0, SCORES))[None, :]
            else:
                start = work.origin + block * C.tile.block_n
                scores = block_logits(P, S, C, work, work.first_row, start, scores, scales)
            p, alpha, row_max, row_sum = softmax_step(C, scores, scales, row_max, row_sum)
            p = as_left_operand(p, buffers.v.dtype, ACC)
            v = buffers.v.index(stage).slice(0, _HALF, 1)
            pending = warpgroup_mma(p, v, scale_rows(acc, alpha), is_async=True)
            wait_free(buffers.p_pipe, handed)
            buffers.p.index(0).store(p)
            buffers.factors.store(alpha)
            fence_async_shared()
            mark_ready(buffers.p_pipe, handed)
            acc, p = warpgroup_mma_wait(0, deps=[pending, p])
            mark_free(buffers.kv_pipe, turn)
            turn, handed = turn + 1, handed + 1
        rows = work.first_row + rows_of(GROUP_ROWS, SCORES)
        factor = finish_work(P, S, C, work, rows, row_max * scales.scaling.size, finish_row_sum(row_sum, SCORES))
        wait_free(buffers.p_pipe, handed)
        buffers.factors.store(factor)
        mark_ready(buffers.p_pipe, handed)
        store_acc(P, S, C, work, work.first_row, 0, acc, factor)
        q_turn, handed = q_turn + 1, handed + 1
        work = receive_work(buffers.mailbox, q_turn)


@gluon.jit
def _follow(P: Value, S: Value, C: gl.constexpr, buffers: Value) -> None:
    ACC: gl.constexpr = mma_layout(_HALF)
    count, turn, handed = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    work = receive_work(buffers.mailbox, count)
    while tl.condition(work.first_row >= 0, disable_licm=True):
        acc = gl.zeros([GROUP_ROWS, _HALF], gl.float32, ACC)
        for _ in range(block_count(C, work)):
            v = buffers.v.index(wait_ready(buffers.kv_pipe, turn)).slice(_HALF, _HALF, 1)
            wait_ready(buffers.p_pipe, handed)
            acc = scale_rows(acc, buffers.factors.load(gl.SliceLayout(1, ACC)))
            acc = warpgroup_mma_wait(0, deps=[warpgroup_mma(buffers.p.index(0), v, acc, is_async=True)])
            mark_free(buffers.kv_pipe, turn)
            mark_free(buffers.p_pipe, handed)
            turn, handed = turn + 1, handed + 1
        wait_ready(buffers.p_pipe, handed)
        factor = buffers.factors.load(gl.SliceLayout(1, ACC))
        mark_free(buffers.p_pipe, handed)
        store_acc(P, S, C, work, work.first_row, _HALF, acc, factor)
        count, handed = count + 1, handed + 1
        work = receive_work(buffers.mailbox, count)


@gluon.jit
def mla_attention(P: Value, S: Value, C: gl.constexpr) -> None:
    DTYPE: gl.constexpr = P.out.dtype.element_ty
    STAGES: gl.constexpr = C.tile.stages
    buffers = Buffers(
        make_mailbox(2),
        operand_buffers(DTYPE, 1, GROUP_ROWS, C.dim_head),
        operand_buffers(DTYPE, 1, GROUP_ROWS, C.dim_v * C.has_qv),
        operand_buffers(DTYPE, STAGES, C.tile.block_n, C.dim_head),
        operand_buffers(DTYPE, STAGES, C.tile.block_n, C.dim_v),
        gl.allocate_shared_memory(gl.float32, [STAGES, C.tile.block_n], PLAIN),
        operand_buffers(DTYPE, 1, GROUP_ROWS, C.tile.block_n),
        gl.allocate_shared_memory(gl.float32, [GROUP_ROWS], PLAIN),
        make_pipeline(1, GROUP_THREADS if C.q_fp8 == "" else 1, 1),
        make_pipeline(STAGES, GROUP_THREADS + 1, 2),
        make_pipeline(1, 1, 1),
    )
    cursor = first_cursor(P, S, C, plan_threads())
    PRODUCER: gl.constexpr = 144 if P.k.dtype.element_ty.primitive_bitwidth == 8 else 88
    FOLLOWER: gl.constexpr = 160 if PRODUCER > 88 else 184
    gl.warp_specialize(
        [(_produce, (P, S, C, buffers, cursor)), (_lead, (P, S, C, buffers)), (_follow, (P, S, C, buffers))],
        [4, 4],
        [3 * C.tile.registers - PRODUCER - FOLLOWER, FOLLOWER],
    )
