"""Prefill and extend: producer warps, and two or three consumer warp groups with 64 rows each.

A consumer runs the softmax of one key block while the tensor cores multiply the block before it by V, and the
consumers take turns to start their products. Programs are persistent: the producer claims the next tile and loads it
while the consumers finish the last.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from attn_hal.fallbacks.triton.common.arguments import Value
from attn_hal.fallbacks.triton.common.dependent_launch import wait_for_previous_kernel
from attn_hal.fallbacks.triton.common.results import clear_tokens_outside_sequences, finish_work
from attn_hal.fallbacks.triton.common.schedule import tile_work
from attn_hal.fallbacks.triton.common.sequence import load_scales
from attn_hal.fallbacks.triton.sm90.pipeline import (
    mark_free,
    mma_layout,
    plan_lanes,
    rows_of,
    wait_ready,
)
from attn_hal.fallbacks.triton.sm90.prefill_loads import (
    QUERY_WARPS,
    claim_and_load,
    load_queries,
    load_values,
    make_buffers,
    receive_note,
)
from attn_hal.fallbacks.triton.sm90.rows import (
    GROUP_ROWS,
    apply_mask,
    as_left_operand,
    empty_softmax,
    finish_row_sum,
    online_softmax,
    pinned,
    rescale_rows,
    scale_early,
    scale_rows,
    store_rows,
)

# Hardware barriers above those that Triton takes.
_FIRST_TURN_BARRIER = gl.constexpr(10)
# Weights reach 2**8 at most, well inside float16.
_MAX_SLACK = gl.constexpr(8)


@gluon.jit
def _turn_barrier(C: gl.constexpr, INSTRUCTION: gl.constexpr, CONSUMER: gl.constexpr) -> None:
    barrier = gl.to_tensor(_FIRST_TURN_BARRIER + CONSUMER % (C.tile.block_m // GROUP_ROWS))
    gl.inline_asm_elementwise(INSTRUCTION, "=r,r", [barrier], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _take_turn(C: gl.constexpr, CONSUMER: gl.constexpr) -> None:
    _turn_barrier(C, "bar.sync $1, 256; mov.u32 $0, 0;", CONSUMER)


@gluon.jit
def _pass_turn(C: gl.constexpr, CONSUMER: gl.constexpr) -> None:
    _turn_barrier(C, "bar.arrive $1, 256; mov.u32 $0, 0;", CONSUMER + 1)


@gluon.jit
def _start_scores(C: gl.constexpr, buffers: Value, CONSUMER: gl.constexpr, stage: Value) -> Value:
    scores = gl.zeros([GROUP_ROWS, C.tile.block_n], gl.float32, mma_layout(C.tile.block_n))
    k = buffers.k_head.index(stage).permute((1, 0))
    scores = warpgroup_mma(buffers.q_head.index(CONSUMER), k, scores, use_acc=False, is_async=True)
    if C.dim_tail > 0:
        k = buffers.k_tail.index(stage).permute((1, 0))
        scores = warpgroup_mma(buffers.q_tail.index(CONSUMER), k, scores, is_async=True)
    return scores


@gluon.jit
def _consume(P: Value, S: Value, C: gl.constexpr, buffers: Value, CONSUMER: gl.constexpr) -> None:
    DTYPE: gl.constexpr = P.q.dtype.element_ty
    SCORES: gl.constexpr = mma_layout(C.tile.block_n)
    SUMS: gl.constexpr = mma_layout(C.dim_v_padded)
    CONSUMERS: gl.constexpr = C.tile.block_m // GROUP_ROWS
    if CONSUMER == CONSUMERS - 1:
        _pass_turn(C, CONSUMER)
    count, turn = gl.to_tensor(0), gl.to_tensor(0)
    index, kv_head, tile_row = receive_note(buffers, count)
    while tile_row >= 0:
        wait_ready(buffers.q_pipe, CONSUMERS * count + CONSUMER)
        scores = _start_scores(C, buffers, CONSUMER, wait_ready(buffers.k_pipe, turn))
        work, first_row = tile_work(P, S, C, index, kv_head, tile_row), tile_row + CONSUMER * GROUP_ROWS
        scale, _, _ = load_scales(P, S, C, work.seq, kv_head)
        row_max, row_sum = empty_softmax(SCORES)
        scores = warpgroup_mma_wait(0, deps=[scores])
        mark_free(buffers.k_pipe, turn)
        scores = apply_mask(S, C, work, first_row, work.origin, scale_early(S, C, scores, scale))
        p, _, row_max, row_sum = online_softmax(C, scores, scale, row_max, row_sum)
        previous = as_left_operand(p, DTYPE, SUMS)
        sums = gl.zeros([GROUP_ROWS, C.dim_v_padded], gl.float32, SUMS)
        for start in range(work.origin + C.tile.block_n, work.high, C.tile.block_n):
            stage = wait_ready(buffers.k_pipe, turn + 1)
            _take_turn(C, CONSUMER)
            pending_scores = _start_scores(C, buffers, CONSUMER, stage)
            v = buffers.v.index(wait_ready(buffers.v_pipe, turn))
            pending_sums = warpgroup_mma(previous, v, sums, is_async=True)
            _pass_turn(C, CONSUMER)
            scores = warpgroup_mma_wait(1, deps=[pending_scores])
            mark_free(buffers.k_pipe, turn + 1)
            scores = apply_mask(S, C, work, first_row, start, scale_early(S, C, scores, scale))
            p, alpha, row_max, row_sum = online_softmax(C, scores, scale, row_max, row_sum, _MAX_SLACK)
            # The assembler would hoist the next wait above the softmax, but not across this one's branch.
            p, row_sum = pinned(p), pinned(row_sum)
            wait_ready(buffers.v_pipe, turn)
            sums, previous = warpgroup_mma_wait(0, deps=[pending_sums, previous])
            mark_free(buffers.v_pipe, turn)
            previous = as_left_operand(p, DTYPE, SUMS)
            sums = rescale_rows(sums, alpha)
            turn += 1
        mark_free(buffers.q_pipe, CONSUMERS * count + CONSUMER)
        pending_sums = warpgroup_mma(previous, buffers.v.index(wait_ready(buffers.v_pipe, turn)), sums, is_async=True)
        factor = finish_work(
            P, S, C, work, first_row + rows_of(GROUP_ROWS, SCORES), row_max, finish_row_sum(row_sum, SCORES)
        )
        sums, previous = warpgroup_mma_wait(0, deps=[pending_sums, previous])
        mark_free(buffers.v_pipe, turn)
        store_rows(P, S, C, work, first_row, 0, scale_rows(sums, factor))
        count, turn = count + 1, turn + 1
        index, kv_head, tile_row = receive_note(buffers, count)
    if CONSUMER == 0:
        _take_turn(C, CONSUMER)  # The last consumer's last pass would stay pending.


@gluon.jit
def prefill_attention(P: Value, S: Value, C: gl.constexpr) -> None:
    CONSUMERS: gl.constexpr = C.tile.block_m // GROUP_ROWS
    PRODUCER: gl.constexpr = 32 if CONSUMERS == 3 else (72 if C.tile.tma_keys else 88)
    CONSUMER: gl.constexpr = C.tile.registers + (C.tile.registers - PRODUCER) // CONSUMERS
    buffers = make_buffers(P.q.dtype.element_ty, C)
    wait_for_previous_kernel(C)
    # Roles can't be put in a variable, so each arrangement is spelled out.
    if C.tile.tma_keys == 0:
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
                (load_queries, (P, S, C, buffers)),
                (claim_and_load, (P, S, C, buffers)),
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
                (load_queries, (P, S, C, buffers)),
                (claim_and_load, (P, S, C, buffers)),
                (load_values, (P, S, C, buffers)),
            ],
            [4, 4, QUERY_WARPS, 1, 1],
            [CONSUMER, CONSUMER, PRODUCER, PRODUCER, PRODUCER],
        )
    clear_tokens_outside_sequences(P, S, C, plan_lanes())
