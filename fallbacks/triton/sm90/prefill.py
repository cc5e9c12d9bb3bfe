"""Any mix of prefill, extend, verify and decode: producer warps, and one to three consumer warp groups of 64 rows.

A consumer starts one block's scores together with the product of the block before it and V. The consumers take turns at
that, so one's softmax runs beside another's products. One with no rows in a tile stands aside, so a decoding sequence
streams at the pace of memory. Programs are persistent: the producer claims the next tile and loads it while the
consumers finish the last.
"""

from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from attn_hal.fallbacks.triton.common.arguments import Value
from attn_hal.fallbacks.triton.common.dependent_launch import wait_for_previous_kernel
from attn_hal.fallbacks.triton.common.results import clear_tokens_outside_sequences, finish_work
from attn_hal.fallbacks.triton.common.sequence import load_scales
from attn_hal.fallbacks.triton.common.work import block_count
from attn_hal.fallbacks.triton.sm90.mailbox import receive_work
from attn_hal.fallbacks.triton.sm90.pipeline import (
    as_fp8,
    mark_free,
    mark_multiplied,
    mma_layout,
    plan_threads,
    rows_of,
    wait_ready,
)
from attn_hal.fallbacks.triton.sm90.prefill_fp8 import queries_for_fp8
from attn_hal.fallbacks.triton.sm90.prefill_loads import (
    QUERY_WARPS,
    claim_and_load,
    load_keys,
    load_values,
    make_buffers,
)
from attn_hal.fallbacks.triton.sm90.rows import (
    GROUP_ROWS,
    block_logits,
    empty_softmax,
    finish_row_sum,
    scales_of,
    softmax_step,
    store_acc,
)

# Hardware barriers above those that Triton takes.
_FIRST_TURN_BARRIER = gl.constexpr(10)


@gluon.constexpr_function
def _turn_code(action: Any) -> Any:
    return f"{{ .reg .pred p; setp.ne.u32 p, $2, 0; @p bar.{action} $1, 256; mov.u32 $0, 0; }}"


@gluon.jit
def _turn_barrier(C: gl.constexpr, ACTION: gl.constexpr, CONSUMER: gl.constexpr, wanted: Value) -> None:
    if C.tile.block_m > GROUP_ROWS:
        barrier = gl.to_tensor(_FIRST_TURN_BARRIER + CONSUMER % (C.tile.block_m // GROUP_ROWS))
        operands = [barrier, gl.to_tensor(wanted).to(gl.int32)]
        gl.inline_asm_elementwise(_turn_code(ACTION), "=r,r,r", operands, gl.int32, is_pure=False, pack=1)


@gluon.jit
def _take_turn(C: gl.constexpr, CONSUMER: gl.constexpr, wanted: Value) -> None:
    _turn_barrier(C, "sync", CONSUMER, wanted)


@gluon.jit
def _pass_turn(C: gl.constexpr, CONSUMER: gl.constexpr, wanted: Value) -> None:
    _turn_barrier(C, "arrive", CONSUMER + 1, wanted)


@gluon.jit
def _start_scores(C: gl.constexpr, buffers: Value, queries: Value, stage: Value) -> Value:
    scores = gl.zeros([GROUP_ROWS, C.tile.block_n], gl.float32, mma_layout(C.tile.block_n, 32 if C.q_fp8 != "" else 16))
    k = as_fp8(C, buffers.k_head.index(stage)) if C.q_fp8 != "" else buffers.k_head.index(stage)
    scores = warpgroup_mma(queries[0], k.permute((1, 0)), scores, use_acc=False, is_async=True)
    if C.dim_tail > 0:
        scores = warpgroup_mma(queries[1], buffers.k_tail.index(stage).permute((1, 0)), scores, is_async=True)
    return scores


@gluon.jit
def _wait_for_scores(C: gl.constexpr, OTHERS: gl.constexpr, pending: Value) -> Value:
    scores = warpgroup_mma_wait(OTHERS, deps=[pending])
    return gl.convert_layout(scores, mma_layout(C.tile.block_n), assert_trivial=True)


@gluon.jit
def _take_queries(C: gl.constexpr, buffers: Value, CONSUMER: gl.constexpr, q_turn: Value, scale: Value) -> Value:
    """The spans of q as WGMMA's operands, and the scale of each row's scores."""
    SCORES: gl.constexpr = mma_layout(C.tile.block_n)
    stage = wait_ready(buffers.q_pipe, q_turn)
    if C.tile.query_stages == 1:
        stage = CONSUMER
    head = buffers.q_head.index(stage)
    if C.kv_fp8 != "":
        head, scale = queries_for_fp8(C, head, scale, gl.SliceLayout(1, SCORES))
    return (head, buffers.q_tail.index(stage)) if C.dim_tail > 0 else (head,), scale


@gluon.jit
def _wait_for_values(C: gl.constexpr, buffers: Value, turn: Value, wanted: Value) -> Value:
    stage = wait_ready(buffers.v_pipe, turn, wanted)
    if C.widens_keys:
        fence_async_shared()  # For all that has been widened so far.
    return buffers.v.index(stage)


@gluon.jit
def _attend(
    P: Value, S: Value, C: gl.constexpr, buffers: Value, CONSUMER: gl.constexpr, work: Value, q_turn: Value, turn: Value
) -> Value:
    DTYPE: gl.constexpr = buffers.v.dtype
    SCORES: gl.constexpr = mma_layout(C.tile.block_n)
    ACC: gl.constexpr = mma_layout(C.dim_v_padded)
    first_row = work.first_row + CONSUMER * GROUP_ROWS
    in_turns = work.first_row + C.tile.block_m - GROUP_ROWS < work.seq.q_len * C.group
    scale, _, _ = load_scales(P, S, C, work.seq, work.kv_head)
    queries, by_row = _take_queries(C, buffers, CONSUMER, q_turn, scale)
    scales = scales_of(S, C, scale, by_row)
    row_max, row_sum = empty_softmax(SCORES)
    acc = gl.zeros([GROUP_ROWS, C.dim_v_padded], gl.float32, ACC)
    previous = gl.zeros([GROUP_ROWS, C.tile.block_n], DTYPE, gl.DotOperandLayout(0, ACC, 2))
    blocks = block_count(C, work)
    # The first round has no `p` yet, and its product with V is thrown away. That costs less than code of its own,
    # which would crowd the instruction cache. With wide heads, hoisting would spill Q's WGMMA descriptors.
    for block in tl.range(blocks, disable_licm=C.dim > 128):
        stage, v_turn = wait_ready(buffers.k_pipe, turn + block), turn + gl.maximum(block - 1, 0)
        if C.widens_keys:
            v = _wait_for_values(C, buffers, v_turn, block > 0)
        _take_turn(C, CONSUMER, in_turns)
        pending = _start_scores(C, buffers, queries, stage)
        if not C.widens_keys:
            v = _wait_for_values(C, buffers, v_turn, block > 0)
        pending_acc = warpgroup_mma(previous, v, acc, use_acc=block > 1, is_async=True)
        _pass_turn(C, CONSUMER, in_turns)
        scores = _wait_for_scores(C, 1, pending)
        mark_multiplied(buffers.k_pipe, turn + block)
        if block == blocks - 1:
            mark_multiplied(buffers.q_pipe, q_turn)
        start = work.origin + block * C.tile.block_n
        scores = block_logits(P, S, C, work, first_row, start, scores, scales)
        acc, previous = warpgroup_mma_wait(0, deps=[pending_acc, previous])
        mark_multiplied(buffers.v_pipe, v_turn, block > 0)
        has_max = start > gl.maximum(work.origin, work.shared_low)
        previous, _alpha, state = softmax_step(C, scores, scales, (acc, row_max, row_sum), previous, has_max)
        acc, row_max, row_sum = state
    turn += blocks - 1
    v = _wait_for_values(C, buffers, turn, True)
    pending_acc = warpgroup_mma(previous, v, acc, use_acc=blocks > 1, is_async=True)
    rows = first_row + rows_of(GROUP_ROWS, SCORES)
    factor = finish_work(P, S, C, work, rows, row_max * scales.scaling.size, finish_row_sum(row_sum, SCORES))
    acc, previous = warpgroup_mma_wait(0, deps=[pending_acc, previous])
    mark_free(buffers.v_pipe, turn)
    store_acc(P, S, C, work, first_row, 0, acc, factor)
    return turn + 1


@gluon.jit
def _stand_aside(C: gl.constexpr, buffers: Value, work: Value, q_turn: Value, turn: Value) -> Value:
    wait_ready(buffers.q_pipe, q_turn)
    mark_free(buffers.q_pipe, q_turn)
    for _ in range(block_count(C, work)):
        wait_ready(buffers.k_pipe, turn)
        mark_free(buffers.k_pipe, turn)
        wait_ready(buffers.v_pipe, turn)
        mark_free(buffers.v_pipe, turn)
        turn += 1
    return turn


@gluon.jit
def _consume(P: Value, S: Value, C: gl.constexpr, buffers: Value, CONSUMER: gl.constexpr) -> None:
    CONSUMERS: gl.constexpr = C.tile.block_m // GROUP_ROWS
    if CONSUMER == CONSUMERS - 1:
        _pass_turn(C, CONSUMER, True)
    count, turn = gl.to_tensor(0), gl.to_tensor(0)
    work = receive_work(buffers.mailbox, count)
    while work.first_row >= 0:
        if CONSUMER == 0 or work.first_row + CONSUMER * GROUP_ROWS < work.seq.q_len * C.group:
            turn = _attend(P, S, C, buffers, CONSUMER, work, CONSUMERS * count + CONSUMER, turn)
        else:
            turn = _stand_aside(C, buffers, work, CONSUMERS * count + CONSUMER, turn)
        count += 1
        work = receive_work(buffers.mailbox, count)
    if CONSUMER == 0:
        _take_turn(C, CONSUMER, True)  # The last consumer's last pass would stay pending.


@gluon.jit
def prefill_attention(P: Value, S: Value, C: gl.constexpr) -> None:
    CONSUMERS: gl.constexpr = C.tile.block_m // GROUP_ROWS
    PRODUCER: gl.constexpr = C.tile.producer_registers
    CONSUMER: gl.constexpr = C.tile.registers + (C.tile.registers - PRODUCER) // CONSUMERS
    gl.static_assert(C.tile.tma_keys <= C.tile.block_n, "a block would wait for a copy that never starts")
    buffers = make_buffers(P, C)
    wait_for_previous_kernel(C)
    # Roles can't be put in a variable, so each arrangement is spelled out.
    if CONSUMERS == 1 and C.tile.tma_keys == 0:
        gl.warp_specialize([(_consume, (P, S, C, buffers, 0)), (claim_and_load, (P, S, C, buffers))], [4], [PRODUCER])
    elif CONSUMERS == 1:
        gl.warp_specialize(
            [
                (_consume, (P, S, C, buffers, 0)),
                (claim_and_load, (P, S, C, buffers)),
                (load_keys, (P, S, C, buffers)),
                (load_values, (P, S, C, buffers)),
            ],
            [QUERY_WARPS, 1, 1],
            [PRODUCER, PRODUCER, PRODUCER],
        )
    elif C.tile.tma_keys == 0:
        gl.warp_specialize(
            [
                (_consume, (P, S, C, buffers, 0)),
                (_consume, (P, S, C, buffers, 1)),
                (claim_and_load, (P, S, C, buffers)),
            ],
            [4, 4],
            [CONSUMER, PRODUCER],
        )
    elif CONSUMERS == 2:
        gl.warp_specialize(
            [
                (_consume, (P, S, C, buffers, 0)),
                (_consume, (P, S, C, buffers, 1)),
                (claim_and_load, (P, S, C, buffers)),
                (load_keys, (P, S, C, buffers)),
                (load_values, (P, S, C, buffers)),
            ],
            [4, QUERY_WARPS, 1, 1],
            [CONSUMER, PRODUCER, PRODUCER, PRODUCER],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (P, S, C, buffers, 0)),
                (_consume, (P, S, C, buffers, 1)),
                (_consume, (P, S, C, buffers, 2)),
                (claim_and_load, (P, S, C, buffers)),
                (load_keys, (P, S, C, buffers)),
                (load_values, (P, S, C, buffers)),
            ],
            [4, 4, QUERY_WARPS, 1, 1],
            [CONSUMER, CONSUMER, PRODUCER, PRODUCER, PRODUCER],
        )
    clear_tokens_outside_sequences(P, S, C, plan_threads())
