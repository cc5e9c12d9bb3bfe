"""64 rows against values 512 wide: MLA with many heads, dense or sparse, and plain attention at head size 512.

Their `acc` fills two warp groups' registers. The first computes the scores, hands `p` to the second through shared
memory, and each multiplies it by half of V. A third takes the work, loads the keys, and widens them if they are FP8.
Where q has their FP8 type, the scores need no widening, and the second group widens V while it waits for `p`.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from attn_hal.fallbacks.triton.common.arguments import Value
from attn_hal.fallbacks.triton.common.fp8 import fp8_to_half
from attn_hal.fallbacks.triton.common.results import finish_work
from attn_hal.fallbacks.triton.common.schedule import first_cursor
from attn_hal.fallbacks.triton.common.sequence import load_scales
from attn_hal.fallbacks.triton.common.work import block_count
from attn_hal.fallbacks.triton.sm90.fp8_runs import FP8_RUN, start_fp8_run
from attn_hal.fallbacks.triton.sm90.mailbox import make_mailbox, receive_work
from attn_hal.fallbacks.triton.sm90.mla_fp8 import widening_layout
from attn_hal.fallbacks.triton.sm90.mla_loads import produce
from attn_hal.fallbacks.triton.sm90.pipeline import (
    GROUP_THREADS,
    PLAIN,
    as_fp8,
    make_pipeline,
    mark_free,
    mark_ready,
    mma_layout,
    operand_buffers,
    plan_threads,
    rows_of,
    wait_free,
    wait_ready,
)
from attn_hal.fallbacks.triton.sm90.rows import (
    GROUP_ROWS,
    block_logits,
    empty_softmax,
    finish_row_sum,
    rescale_rows,
    scales_of,
    softmax_step,
    store_acc,
)

_HALF = gl.constexpr(256)
# A smaller scale of qv·v, against that of q·k, is raised to this.
_LEAST_RATIO = gl.constexpr(2.0**-40)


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
    wide_v: Value  # where q and k are multiplied in FP8: a block's V as float16, in two halves
    wide_pipe: Value  # of its first half


@gluon.jit
def _score_scales(P: Value, S: Value, C: gl.constexpr, work: Value) -> Value:
    """The scores' scale, and the factor of q·k before qv·v is added. There are no registers to sum the two apart."""
    k_scale, scale, _ = load_scales(P, S, C, work.seq, work.kv_head)
    least = k_scale * _LEAST_RATIO
    scale = k_scale if C.one_scale else gl.where(gl.abs(scale) < gl.abs(least), least, scale)
    return scale, gl.where(scale == 0, 0.0, k_scale / scale)


@gluon.jit
def _operand(C: gl.constexpr, buffer: Value) -> Value:
    return as_fp8(C, buffer) if C.tile.fp8_scores else buffer


@gluon.jit
def _widen_half(C: gl.constexpr, narrow: Value, wide: Value) -> None:
    layout: gl.constexpr = widening_layout(narrow.shape[0])
    for first in gl.static_range(0, _HALF, 128):
        wide.slice(first, 128, 1).store(fp8_to_half(narrow.slice(first, 128, 1).load(layout), C.kv_fp8, C))
    fence_async_shared()


@gluon.jit
def _scores(C: gl.constexpr, buffers: Value, stage: Value, k_factor: Value) -> Value:
    layout: gl.constexpr = mma_layout(C.tile.block_n, 32 if C.tile.fp8_scores else 16)
    scores = gl.zeros([GROUP_ROWS, C.tile.block_n], gl.float32, layout)
    if C.dim > 0:
        k = _operand(C, buffers.k.index(stage)).permute((1, 0))
        scores = warpgroup_mma(_operand(C, buffers.q.index(0)), k, scores, use_acc=False, is_async=True)
    if not C.one_scale:
        scores = warpgroup_mma_wait(0, deps=[scores]) * k_factor
    if C.has_qv:
        qv, v = _operand(C, buffers.qv.index(0)), _operand(C, buffers.v.index(stage))
        WIDTH: gl.constexpr = FP8_RUN if C.tile.fp8_scores else C.dim_v
        left, right = qv.slice(0, WIDTH, 1), v.slice(0, WIDTH, 1).permute((1, 0))
        scores = warpgroup_mma(left, right, scores, use_acc=C.dim > 0, is_async=True)
    if C.tile.fp8_scores:
        second = start_fp8_run(C, buffers.qv.index(0), buffers.v.index(stage), FP8_RUN)
        scores, second = warpgroup_mma_wait(0, deps=[scores, second])
        scores += second
    else:
        scores = warpgroup_mma_wait(0, deps=[scores])
    return gl.convert_layout(scores, mma_layout(C.tile.block_n), assert_trivial=True)


@gluon.jit
def _lead(P: Value, S: Value, C: gl.constexpr, buffers: Value) -> None:
    SCORES: gl.constexpr = mma_layout(C.tile.block_n)
    ACC: gl.constexpr = mma_layout(_HALF)
    q_turn, turn, handed = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    work = receive_work(buffers.mailbox, q_turn)
    while tl.condition(work.first_row >= 0, disable_licm=True):
        scale, k_factor = _score_scales(P, S, C, work)
        scales = scales_of(S, C, scale, scale)
        row_max, row_sum = empty_softmax(SCORES)
        acc = gl.zeros([GROUP_ROWS, _HALF], gl.float32, ACC)
        blocks = block_count(C, work)
        wait_ready(buffers.q_pipe, q_turn)
        # Hoisting would hold each of Q's 36 WGMMA descriptors in registers.
        for block in tl.range(blocks, disable_licm=True):
            stage = wait_ready(buffers.kv_pipe, turn)
            scores = _scores(C, buffers, stage, k_factor)
            if block == blocks - 1:
                mark_free(buffers.q_pipe, q_turn)
            if C.sparse:
                if not C.positive_scale:
                    scores *= scales.sign
                scores += buffers.missing.index(stage).load(gl.SliceLayout(0, SCORES))[None, :]
            else:
                start = work.origin + block * C.tile.block_n
                scores = block_logits(P, S, C, work, work.first_row, start, scores, scales)
            if C.tile.fp8_scores:
                mark_free(buffers.kv_pipe, turn)
            p = gl.zeros([GROUP_ROWS, C.tile.block_n], buffers.p.dtype, gl.DotOperandLayout(0, ACC, 2))
            p, alpha, state = softmax_step(C, scores, scales, (acc, row_max, row_sum), p, block > 0)
            acc, row_max, row_sum = state
            if C.tile.fp8_scores:
                v = buffers.wide_v.index(wait_ready(buffers.wide_pipe, turn))
            else:
                v = buffers.v.index(stage).slice(0, _HALF, 1)
            pending = warpgroup_mma(p, v, acc, is_async=True)
            wait_free(buffers.p_pipe, handed)
            buffers.p.index(0).store(p)
            buffers.factors.store(alpha)
            fence_async_shared()
            mark_ready(buffers.p_pipe, handed)
            acc, p = warpgroup_mma_wait(0, deps=[pending, p])
            mark_free(buffers.wide_pipe if C.tile.fp8_scores else buffers.kv_pipe, turn)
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
            stored = buffers.v.index(wait_ready(buffers.kv_pipe, turn))
            if C.tile.fp8_scores:
                _widen_half(C, stored.slice(0, _HALF, 1), buffers.wide_v.index(wait_free(buffers.wide_pipe, turn)))
                mark_ready(buffers.wide_pipe, turn)
                v = buffers.wide_v.index(1)
                _widen_half(C, stored.slice(_HALF, _HALF, 1), v)
                mark_free(buffers.kv_pipe, turn)
            else:
                v = stored.slice(_HALF, _HALF, 1)
            wait_ready(buffers.p_pipe, handed)
            acc = rescale_rows(C, acc, buffers.factors.load(gl.SliceLayout(1, ACC)))
            acc = warpgroup_mma_wait(0, deps=[warpgroup_mma(buffers.p.index(0), v, acc, is_async=True)])
            if not C.tile.fp8_scores:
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
    # FP8 becomes float16 in one step, and bfloat16 in four.
    DTYPE: gl.constexpr = gl.float16 if C.q_fp8 != "" and C.kv_fp8 != "" else P.out.dtype.element_ty
    STORED: gl.constexpr = P.k.dtype.element_ty if C.tile.fp8_scores else DTYPE
    WIDENS: gl.constexpr = P.k.dtype.element_ty != STORED
    STAGES: gl.constexpr = C.tile.stages
    buffers = Buffers(
        make_mailbox(2),
        operand_buffers(STORED, 1, GROUP_ROWS, C.dim_head),
        operand_buffers(STORED, 1, GROUP_ROWS, C.dim_v * C.has_qv),
        operand_buffers(STORED, STAGES, C.tile.block_n, C.dim_head),
        operand_buffers(STORED, STAGES, C.tile.block_n, C.dim_v),
        gl.allocate_shared_memory(gl.float32, [STAGES, C.tile.block_n], PLAIN),
        operand_buffers(DTYPE, 1, GROUP_ROWS, C.tile.block_n),
        gl.allocate_shared_memory(gl.float32, [GROUP_ROWS], PLAIN),
        make_pipeline(1, GROUP_THREADS if P.q.dtype.element_ty == STORED else 1, 1),
        make_pipeline(STAGES, 1 if WIDENS else GROUP_THREADS + C.sparse, 2),
        make_pipeline(1, 1, 1),
        operand_buffers(DTYPE, 2, C.tile.block_n, _HALF * C.tile.fp8_scores),
        make_pipeline(1, 1, 1) if C.tile.fp8_scores else (),
    )
    cursor = first_cursor(P, S, C, plan_threads())
    PRODUCER: gl.constexpr = 136 if WIDENS else 96 if C.tile.fp8_scores else 88
    FOLLOWER: gl.constexpr = 160 if WIDENS else 184
    gl.warp_specialize(
        [(produce, (P, S, C, buffers, cursor)), (_lead, (P, S, C, buffers)), (_follow, (P, S, C, buffers))],
        [4, 4],
        [3 * C.tile.registers - PRODUCER - FOLLOWER, FOLLOWER],
    )
