"""Prefill and extend: one producer warp group, and two consumers with 64 rows each.

A consumer runs the softmax of one key block while the tensor cores multiply the block before it by V, and the two
consumers take turns to start their products. Programs are persistent: the producer claims the next tile and loads it
while the consumers finish the last.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from attn_hal.fallbacks.triton.hopper.bulk import copy_runs, describe_cache, is_whole, look_up_runs
from attn_hal.fallbacks.triton.hopper.pipeline import (
    GROUP_THREADS,
    LINE,
    PLAIN,
    block_count,
    block_rows,
    copy_layout,
    copy_rows,
    copy_spans,
    expect_bytes,
    finish_copies,
    look_up_block,
    make_ring,
    mark_free,
    mark_ready,
    mark_ready_when_copied,
    operand_buffers,
    plan_lanes,
    product_layout,
    ready_when_copied,
    rows_of,
    wait_free,
    wait_ready,
)
from attn_hal.fallbacks.triton.hopper.rows import (
    GROUP_ROWS,
    as_left_operand,
    decay_rows,
    empty_softmax,
    fold_scores,
    hide_unseen,
    pinned,
    row_totals,
    scale_early,
    scale_rows,
    store_rows,
)
from attn_hal.fallbacks.triton.kernels.arguments import Value
from attn_hal.fallbacks.triton.kernels.dependent_launch import wait_for_previous_kernel
from attn_hal.fallbacks.triton.kernels.results import clear_tokens_outside_sequences, finish_work
from attn_hal.fallbacks.triton.kernels.schedule import locate_tile, tile_counter, tile_work
from attn_hal.fallbacks.triton.kernels.sequence import load_scales, query_offsets

# Hardware barriers above those that Triton takes.
_FIRST_TURN_BARRIER = gl.constexpr(10)
# Weights reach 2**8 at most, well inside float16.
_PEAK_SLACK = gl.constexpr(8)


class Buffers(NamedTuple):
    """The stages of Q are the two consumers' halves of a tile, each sent with a note of where the tile lies."""

    q_head: Value
    q_tail: Value
    notes: Value
    k_head: Value
    k_tail: Value
    v: Value
    q_ring: Value
    k_ring: Value
    v_ring: Value


@gluon.jit
def _send_note(buffers: Value, half: Value, note: Value) -> None:
    for field in gl.static_range(3):
        buffers.notes.index(half * 3 + field).store(gl.zeros([1], gl.int32, LINE) + note[field])


@gluon.jit
def _receive_note(buffers: Value, turn: Value) -> Value:
    first, notes = wait_ready(buffers.q_ring, turn) * 3, buffers.notes
    return _read(notes.index(first)), _read(notes.index(first + 1)), _read(notes.index(first + 2))


@gluon.jit
def _read(cell: Value) -> Value:
    return cell.load(LINE).item()


@gluon.jit
def _describe_caches(P: Value, S: Value, C: gl.constexpr) -> Value:
    """Bulk descriptors of K's two spans and of V."""
    if C.tile.bulk_keys == 0:
        descriptors = ()
    else:
        k_strides = S.k_outer, S.k_token, S.k_head
        head = describe_cache(C, P.k, k_strides, C.dim, C.dim_head)
        tail = describe_cache(C, P.k, k_strides, C.dim, C.dim_tail) if C.dim_tail % 64 else head
        descriptors = head, tail, describe_cache(C, P.v, (S.v_outer, S.v_token, S.v_head), C.dim_v, C.dim_v_padded)
    return descriptors


@gluon.jit
def _look_up(P: Value, S: Value, C: gl.constexpr, work: Value, block: Value) -> Value:
    if C.tile.bulk_keys == 0:
        entries = look_up_block(P, S, C, work, block, rows_of(C.tile.keys, copy_layout(P.k.dtype.element_ty)))
    else:
        entries = look_up_runs(P, S, C, work, block)
    return entries


@gluon.jit
def _copy_by_thread(
    P: Value, S: Value, C: gl.constexpr, buffers: Value, place: Value, stage: Value, IS_K: gl.constexpr
) -> None:
    work, block, entries = place
    lanes = rows_of(C.tile.keys, copy_layout(P.k.dtype.element_ty))
    if IS_K:
        rows, wanted = block_rows(S, C, work, block, lanes, entries, P.k, (S.k_outer, S.k_token, S.k_head))
        copy_spans(C, buffers.k_head, buffers.k_tail, stage, rows, wanted)
    else:
        rows, wanted = block_rows(S, C, work, block, lanes, entries, P.v, (S.v_outer, S.v_token, S.v_head))
        copy_rows(buffers.v.index(stage), rows, wanted, 0, C.dim_v)


@gluon.jit
def _load(
    P: Value, S: Value, C: gl.constexpr, buffers: Value, caches: Value, place: Value, turn: Value, IS_K: gl.constexpr
) -> None:
    """Fill a stage of K or of V. `place` is the work, the block and its table entries."""
    work, block, entries = place
    ring = buffers.k_ring if IS_K else buffers.v_ring
    stage = wait_free(ring, turn)
    if C.tile.bulk_keys == 0:
        _copy_by_thread(P, S, C, buffers, place, stage, IS_K)
        ready_when_copied(ring, turn)
    elif is_whole(C, work, block):
        ready = expect_bytes(ring, turn, 2 * C.tile.keys * (C.dim_head + C.dim_tail if IS_K else C.dim_v_padded))
        if IS_K:
            copy_runs(S, C, work, block, entries, (caches[0], 0), buffers.k_head.index(stage), ready)
            if C.dim_tail > 0:
                copy_runs(S, C, work, block, entries, (caches[1], C.dim_head), buffers.k_tail.index(stage), ready)
        else:
            copy_runs(S, C, work, block, entries, (caches[2], 0), buffers.v.index(stage), ready)
    else:
        by_key = look_up_block(P, S, C, work, block, rows_of(C.tile.keys, copy_layout(P.k.dtype.element_ty)))
        _copy_by_thread(P, S, C, buffers, (work, block, by_key), stage, IS_K)
        mark_ready_when_copied(ring, turn)


@gluon.jit
def _produce(P: Value, S: Value, C: gl.constexpr, buffers: Value) -> None:
    COPY: gl.constexpr = copy_layout(P.k.dtype.element_ty)
    caches = _describe_caches(P, S, C)
    tile = gl.program_id(0)
    q_turn, turn = tile * 0, tile * 0
    while tl.condition(tile < S.schedule.tiles, disable_licm=True):
        index, kv_head, first_row = locate_tile(P, S, C, tile)
        if first_row >= 0:
            work = tile_work(P, S, C, index, kv_head, first_row)
            entries = _look_up(P, S, C, work, 0)
            _load(P, S, C, buffers, caches, (work, 0, entries), turn, True)
            for _ in range(2):
                half = wait_free(buffers.q_ring, q_turn)
                rows = first_row + half * GROUP_ROWS + rows_of(GROUP_ROWS, COPY)
                queries = P.q + query_offsets(C, work.seq, kv_head, rows, (S.q_batch, S.q_token, S.q_head))
                copy_spans(C, buffers.q_head, buffers.q_tail, half, queries, rows < work.seq.q_len * C.group)
                ready_when_copied(buffers.q_ring, q_turn)
                _send_note(buffers, half, (index, kv_head, first_row))
                mark_ready(buffers.q_ring, q_turn)
                q_turn += 1
            # K runs a block ahead of V, as the consumers use them.
            blocks = block_count(C, work)
            for block in range(blocks):
                upcoming = _look_up(P, S, C, work, block + 1)
                if block + 1 < blocks:
                    _load(P, S, C, buffers, caches, (work, block + 1, upcoming), turn + 1, True)
                _load(P, S, C, buffers, caches, (work, block, entries), turn, False)
                entries, turn = upcoming, turn + 1
        tile = gl.num_programs(0) + gl.atomic_add(tile_counter(P), 1, sem="relaxed")
    for _ in range(2):
        _send_note(buffers, wait_free(buffers.q_ring, q_turn), (0, 0, -1))
        ready_when_copied(buffers.q_ring, q_turn)
        mark_ready(buffers.q_ring, q_turn)
        q_turn += 1
    clear_tokens_outside_sequences(P, S, C, plan_lanes())
    finish_copies()


@gluon.jit
def _turn_barrier(C: gl.constexpr, INSTRUCTION: gl.constexpr, half: Value) -> None:
    if C.tile.tune & 1 == 0:
        barrier = gl.to_tensor(_FIRST_TURN_BARRIER + half)
        gl.inline_asm_elementwise(INSTRUCTION, "=r,r", [barrier], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _take_turn(C: gl.constexpr, HALF: gl.constexpr) -> None:
    _turn_barrier(C, "bar.sync $1, 256; mov.u32 $0, 0;", HALF)


@gluon.jit
def _pass_turn(C: gl.constexpr, HALF: gl.constexpr) -> None:
    _turn_barrier(C, "bar.arrive $1, 256; mov.u32 $0, 0;", 1 - HALF)


@gluon.jit
def _start_scores(C: gl.constexpr, buffers: Value, HALF: gl.constexpr, stage: Value) -> Value:
    scores = gl.zeros([GROUP_ROWS, C.tile.keys], gl.float32, product_layout(C.tile.keys))
    k = buffers.k_head.index(stage).permute((1, 0))
    scores = warpgroup_mma(buffers.q_head.index(HALF), k, scores, use_acc=False, is_async=True)
    if C.dim_tail > 0:
        k = buffers.k_tail.index(stage).permute((1, 0))
        scores = warpgroup_mma(buffers.q_tail.index(HALF), k, scores, is_async=True)
    return scores


@gluon.jit
def _consume(P: Value, S: Value, C: gl.constexpr, buffers: Value, HALF: gl.constexpr) -> None:
    DTYPE: gl.constexpr = P.q.dtype.element_ty
    SCORES: gl.constexpr = product_layout(C.tile.keys)
    SUMS: gl.constexpr = product_layout(C.dim_v_padded)
    SLACK: gl.constexpr = _PEAK_SLACK if C.tile.tune & 2 == 0 else 0
    if HALF == 1:
        _pass_turn(C, HALF)
    q_turn, turn = gl.to_tensor(HALF), gl.to_tensor(0)
    index, kv_head, tile_row = _receive_note(buffers, q_turn)
    while tile_row >= 0:
        scores = _start_scores(C, buffers, HALF, wait_ready(buffers.k_ring, turn))
        work, first_row = tile_work(P, S, C, index, kv_head, tile_row), tile_row + HALF * GROUP_ROWS
        scale, _, _ = load_scales(P, S, C, work.seq, kv_head)
        peak, total = empty_softmax(SCORES)
        scores = warpgroup_mma_wait(0, deps=[scores])
        mark_free(buffers.k_ring, turn)
        scores = hide_unseen(S, C, work, first_row, work.origin, scale_early(S, C, scores, scale))
        weights, _, peak, total = fold_scores(C, scores, scale, peak, total)
        previous = as_left_operand(weights, DTYPE, SUMS)
        sums = gl.zeros([GROUP_ROWS, C.dim_v_padded], gl.float32, SUMS)
        for start in range(work.origin + C.tile.keys, work.high, C.tile.keys):
            stage = wait_ready(buffers.k_ring, turn + 1)
            _take_turn(C, HALF)
            pending_scores = _start_scores(C, buffers, HALF, stage)
            if C.tile.tune & 4:
                _pass_turn(C, HALF)
            v = buffers.v.index(wait_ready(buffers.v_ring, turn))
            pending_sums = warpgroup_mma(previous, v, sums, is_async=True)
            if C.tile.tune & 4 == 0:
                _pass_turn(C, HALF)
            scores = warpgroup_mma_wait(1, deps=[pending_scores])
            mark_free(buffers.k_ring, turn + 1)
            scores = hide_unseen(S, C, work, first_row, start, scale_early(S, C, scores, scale))
            weights, decay, peak, total = fold_scores(C, scores, scale, peak, total, SLACK)
            if C.tile.tune & 8 == 0:
                # The assembler would hoist the next wait above the softmax, but not across this one's branch.
                weights, total = pinned(weights), pinned(total)
                wait_ready(buffers.v_ring, turn)
            sums, previous = warpgroup_mma_wait(0, deps=[pending_sums, previous])
            mark_free(buffers.v_ring, turn)
            previous = as_left_operand(weights, DTYPE, SUMS)
            sums = decay_rows(sums, decay) if SLACK else scale_rows(sums, decay)
            turn += 1
        mark_free(buffers.q_ring, q_turn)
        pending_sums = warpgroup_mma(previous, buffers.v.index(wait_ready(buffers.v_ring, turn)), sums, is_async=True)
        factor = finish_work(P, S, C, work, first_row + rows_of(GROUP_ROWS, SCORES), peak, row_totals(total, SCORES))
        sums, previous = warpgroup_mma_wait(0, deps=[pending_sums, previous])
        mark_free(buffers.v_ring, turn)
        store_rows(P, S, C, work, first_row, 0, scale_rows(sums, factor))
        q_turn, turn = q_turn + 2, turn + 1
        index, kv_head, tile_row = _receive_note(buffers, q_turn)
    if HALF == 0:
        _take_turn(C, HALF)  # The other consumer's last pass would stay pending.


@gluon.jit
def _consume_first(P: Value, S: Value, C: gl.constexpr, buffers: Value) -> None:
    _consume(P, S, C, buffers, 0)


@gluon.jit
def _consume_second(P: Value, S: Value, C: gl.constexpr, buffers: Value) -> None:
    _consume(P, S, C, buffers, 1)


@gluon.jit
def prefill_attention(P: Value, S: Value, C: gl.constexpr) -> None:
    DTYPE: gl.constexpr = P.q.dtype.element_ty
    STAGES: gl.constexpr = C.tile.stages
    FILLERS: gl.constexpr = 1 if C.tile.bulk_keys else GROUP_THREADS
    buffers = Buffers(
        operand_buffers(DTYPE, 2, GROUP_ROWS, C.dim_head),
        operand_buffers(DTYPE, 2, GROUP_ROWS, C.dim_tail),
        gl.allocate_shared_memory(gl.int32, [6, 1], PLAIN),
        operand_buffers(DTYPE, STAGES, C.tile.keys, C.dim_head),
        operand_buffers(DTYPE, STAGES, C.tile.keys, C.dim_tail),
        operand_buffers(DTYPE, STAGES, C.tile.keys, C.dim_v_padded),
        make_ring(2, GROUP_THREADS + 1, 1),
        make_ring(STAGES, FILLERS, 2),
        make_ring(STAGES, FILLERS, 2),
    )
    wait_for_previous_kernel(C)
    gl.warp_specialize(
        [(_consume_first, (P, S, C, buffers)), (_consume_second, (P, S, C, buffers)), (_produce, (P, S, C, buffers))],
        [4, 4],
        [216, 72],
    )
