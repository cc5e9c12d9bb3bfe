"""V4's decode for so few queries that latency sets the pace: one launch, and no producer.

A cluster of programs takes up to 32 heads of one query. Each attends to one block of the keys, with transposed
products, and after the cluster's barrier each joins a share of the outputs.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from attn_hal.fallbacks.triton.common.arguments import INF, MAX_V4_CLUSTER, Value
from attn_hal.fallbacks.triton.common.dependent_launch import wait_for_previous_kernel
from attn_hal.fallbacks.triton.common.line import slot_row
from attn_hal.fallbacks.triton.common.results import (
    finish_rows,
    finish_work,
    store_out,
    store_partial,
    sum_partials,
)
from attn_hal.fallbacks.triton.common.sequence import load_scales, load_sequence, locate_queries
from attn_hal.fallbacks.triton.common.softmax import finite_max
from attn_hal.fallbacks.triton.common.work import ceil_div, split_of, whole_tile
from attn_hal.fallbacks.triton.sm90.decode_cluster import wait_for_splits
from attn_hal.fallbacks.triton.sm90.mla_fp8 import copy_v4, locate_v4, look_up_v4, widen_v4
from attn_hal.fallbacks.triton.sm90.pipeline import (
    columns_of,
    copy_layout,
    copy_rows,
    group_barrier,
    operand_buffers,
    rows_of,
)

_WARPS = gl.constexpr(8)
# A warp for each row.
_BY_ROWS = gl.constexpr(gl.BlockedLayout([1, 4], [1, 32], [8, 1], [1, 0]))
_BY_THREADS = gl.constexpr(gl.BlockedLayout([1], [32], [8], [0]))


@gluon.jit
def _attend(P: Value, S: Value, C: gl.constexpr, work: Value) -> Value:
    """One block's `acc`, and the factor that `finish_work` gives."""
    HEADS: gl.constexpr = C.tile.block_m
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [_WARPS, 1], [16, HEADS, 16])
    queries = operand_buffers(gl.bfloat16, 1, HEADS, C.dim_v).index(0)
    keys = operand_buffers(gl.bfloat16, 1, C.tile.block_n, C.dim_v).index(0)
    weights = operand_buffers(gl.bfloat16, 1, HEADS, C.tile.block_n).index(0).permute((1, 0))
    slots = look_up_v4(P, S, C, work, 0)
    _, q, exists = locate_queries(P, S, C, work, work.first_row + rows_of(HEADS, copy_layout(gl.bfloat16, _WARPS)))
    copy_rows(queries, q, exists, 0, C.dim_v)
    scale, _, _ = load_scales(P, S, C, work.seq, work.kv_head)
    located = locate_v4(P, S, C, work, 0, slots)
    exponents = copy_v4(keys, located)
    named = gl.convert_layout(located[2], gl.SliceLayout(1, LAYOUT))[:, None]
    widen_v4(C, keys, exponents)
    fence_async_shared()
    group_barrier()
    scores = gl.zeros([C.tile.block_n, HEADS], gl.float32, LAYOUT)
    scores = gl.where(named, warpgroup_mma(keys, queries.permute((1, 0)), scores, use_acc=False) * scale, -INF)
    row_max = gl.max(scores, 0)
    p = gl.exp2(scores - finite_max(row_max)[None, :])
    weights.store(p.to(gl.bfloat16))
    fence_async_shared()
    group_barrier()
    acc = gl.zeros([C.dim_v, HEADS], gl.float32, LAYOUT)
    acc = warpgroup_mma(keys.permute((1, 0)), weights, acc, use_acc=False, is_async=True)
    # With a thread for each head, its LSE and its sink are worked out only once.
    rows = work.first_row + gl.arange(0, HEADS, _BY_THREADS)
    row_max, row_sum = gl.convert_layout(row_max, _BY_THREADS), gl.convert_layout(gl.sum(p, 0), _BY_THREADS)
    factor = finish_work(P, S, C, work, rows, row_max, row_sum)
    # Triton would otherwise lend the operands' memory to the reductions above.
    acc, _, _ = warpgroup_mma_wait(0, deps=[acc, keys, weights])
    group_barrier()
    return gl.convert_layout(acc.permute((1, 0)), _BY_ROWS), factor


@gluon.jit
def _join(P: Value, S: Value, C: gl.constexpr, work: Value, index: Value, ordinal: Value, pieces: Value) -> None:
    _, _, v_descale = load_scales(P, S, C, work.seq, work.kv_head)
    runs = wait_for_splits(S, C, index, pieces)
    for first in range(ordinal * _WARPS, C.tile.block_m, pieces * _WARPS):
        rows = work.first_row + first + rows_of(_WARPS, _BY_ROWS)[:, None]
        columns = columns_of(C.dim_v, _BY_ROWS)[None, :]
        place = work.kv_head, rows, columns, rows < C.group
        acc, row_max, row_sum = sum_partials(P, S, C, runs, 0, MAX_V4_CLUSTER, place, -INF)
        factor = finish_rows(P, S, C, work.seq, work.kv_head, rows, rows < C.group, row_max, row_sum)
        store_out(P, S, C, work, rows, columns, acc * (factor * v_descale))


@gluon.jit
def mla_cluster_attention(P: Value, S: Value, C: gl.constexpr) -> None:
    pieces, tiles = S.schedule.sequence_slots, ceil_div(C.group, C.tile.block_m)
    cluster, ordinal = gl.program_id(0) // pieces, gl.program_id(0) % pieces
    index, first_row = cluster // tiles, cluster % tiles * C.tile.block_m
    wait_for_previous_kernel(C)
    whole = whole_tile(P, S, C, load_sequence(P, S, C, index), index * 0, first_row)
    slot = gl.where(pieces > 1, slot_row(S, C, index * pieces + ordinal, 0), -1)
    work = split_of(C, whole, ordinal, 1, slot)
    acc, factor = _attend(P, S, C, work)
    rows, columns = first_row + rows_of(C.tile.block_m, _BY_ROWS)[:, None], columns_of(C.dim_v, _BY_ROWS)[None, :]
    if pieces > 1:
        store_partial(P, S, C, work, rows, columns, acc)
        _join(P, S, C, work, index, ordinal, pieces)
    else:
        store_out(P, S, C, work, rows, columns, acc * gl.convert_layout(factor, gl.SliceLayout(1, _BY_ROWS))[:, None])
