"""Attention by one warp group that holds 16 or 32 query rows.

A warp-group product has 64 rows, so the products are transposed: keys lie in the rows and queries in the columns, and
nothing is padded. FP8 is widened in registers.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from attn_hal.fallbacks.triton.common.arguments import INF, Value
from attn_hal.fallbacks.triton.common.fp8 import half_range_scale, to_float
from attn_hal.fallbacks.triton.common.mask import apply_mask, logit_scale, row_mask, transform_scores
from attn_hal.fallbacks.triton.common.results import (
    finish_work,
    store_out,
    store_partial,
)
from attn_hal.fallbacks.triton.common.sequence import load_scales, locate_queries
from attn_hal.fallbacks.triton.common.softmax import online_softmax
from attn_hal.fallbacks.triton.common.work import block_count
from attn_hal.fallbacks.triton.sm90.pipeline import (
    GROUP_THREADS,
    columns_of,
    copy_layout,
    copy_rows,
    copy_spans,
    group_barrier,
    locate_block,
    look_up_block,
    make_pipeline,
    mark_free,
    mma_layout,
    operand_buffers,
    ready_when_copied,
    row_pieces,
    rows_of,
    wait_free,
    wait_ready,
)
from attn_hal.fallbacks.triton.sm90.transposed_fp8 import fp8_scores, fp8_sums, interleave_sums, widening_order


class Buffers(NamedTuple):
    queries: Value  # the two spans of q, then qv
    keys: Value  # the two spans of k, then v
    p: Value
    pipe: Value


@gluon.constexpr_function
def _multiplies_fp8(config: Any) -> Any:
    return config.q_fp8.value != "" and config.q_fp8.value == config.kv_fp8.value


@gluon.constexpr_function
def _span_widths(config: Any) -> Any:
    return config.dim_head.value, config.dim_tail.value, config.dim_v_padded.value if config.has_qv.value else 0


@gluon.jit
def make_buffers(P: Value, C: gl.constexpr) -> Value:
    STORED: gl.constexpr = P.k.dtype.element_ty
    WIDE: gl.constexpr = STORED if C.kv_fp8 == "" else gl.float16
    QUERY: gl.constexpr = STORED if _multiplies_fp8(C) else WIDE
    WIDTHS: gl.constexpr = _span_widths(C)
    queries: Value = ()
    keys: Value = ()
    for span in gl.static_range(3):
        queries += (operand_buffers(QUERY, 1, C.tile.block_m, WIDTHS[span]),)
        keys += (operand_buffers(STORED, C.tile.stages, C.tile.block_n, C.dim_v_padded if span == 2 else WIDTHS[span]),)
    p = operand_buffers(WIDE, 1, C.tile.block_m, C.tile.block_n)
    return Buffers(queries, keys, p, make_pipeline(C.tile.stages, GROUP_THREADS, 1))


@gluon.jit
def load_block(
    P: Value, S: Value, C: gl.constexpr, buffers: Value, work: Value, block: Value, entries: Value, turn: Value
) -> None:
    k, v, wanted = locate_block(P, S, C, work, block, entries)
    stage = wait_free(buffers.pipe, turn)
    copy_spans(C, buffers.keys[0], buffers.keys[1], stage, k, wanted)
    copy_rows(buffers.keys[2].index(stage), v, wanted, 0, C.dim_v)
    ready_when_copied(buffers.pipe, turn)


@gluon.jit
def _stage_queries(P: Value, S: Value, C: gl.constexpr, buffers: Value, work: Value, COLUMN: gl.constexpr) -> Value:
    """Put the queries in shared memory, and return the factor by which each one's scores must be corrected."""
    WIDTHS: gl.constexpr = _span_widths(C)
    rows = work.first_row + rows_of(C.tile.block_m, copy_layout(P.q.dtype.element_ty))
    q, qv, wanted = locate_queries(P, S, C, work, rows)
    q += C.score_offset
    spans: Value = ()
    largest = gl.zeros_like(rows).to(gl.float32)
    for span in gl.static_range(3):
        if WIDTHS[span] == 0:
            spans += (largest,)
        else:
            if span == 2:
                pointers, mask = row_pieces(qv, wanted, 0, WIDTHS[span], C.dim_v)
            else:
                pointers, mask = row_pieces(q, wanted, span * C.dim_head, WIDTHS[span], C.dim)
            spans += (gl.load(pointers, mask, other=0),)
            largest = gl.maximum(largest, gl.max(gl.abs(to_float(spans[span], C.q_fp8, C)), 1))
    factor, correction = 1.0, 1.0
    if C.kv_fp8 != "" and P.q.dtype.element_ty == gl.bfloat16:
        factor, correction = half_range_scale(largest)
        factor, correction = factor[:, None], gl.convert_layout(correction, COLUMN)[None, :]
    for span in gl.static_range(3):
        if WIDTHS[span] > 0:
            if C.kv_fp8 != "" and not _multiplies_fp8(C):
                buffers.queries[span].index(0).store(
                    widening_order((to_float(spans[span], C.q_fp8, C) * factor).to(gl.float16))
                )
            else:
                buffers.queries[span].index(0).store(spans[span])
    fence_async_shared()
    group_barrier()
    return correction


@gluon.jit
def _span_scores(C: gl.constexpr, buffers: Value, stage: Value, SPAN: gl.constexpr, scores: Value) -> Value:
    keys, queries = buffers.keys[SPAN].index(stage), buffers.queries[SPAN].index(0)
    if C.kv_fp8 == "":
        scores = warpgroup_mma(keys, queries.permute((1, 0)), scores, is_async=True)
    else:
        scores = fp8_scores(C, keys, queries, scores)
    return scores


@gluon.jit
def _scores(C: gl.constexpr, buffers: Value, stage: Value, k_scale: Value, v_scale: Value) -> Value:
    layout: gl.constexpr = mma_layout(C.tile.block_m, 32 if _multiplies_fp8(C) else 16)
    zeros = gl.zeros([C.tile.block_n, C.tile.block_m], gl.float32, layout)
    pending = _span_scores(C, buffers, stage, 0, zeros)
    if C.dim_tail > 0:
        pending = _span_scores(C, buffers, stage, 1, pending)
    if C.has_qv and C.one_scale:
        pending = _span_scores(C, buffers, stage, 2, pending)
    scores = warpgroup_mma_wait(0, deps=[pending]) * k_scale
    if C.has_qv and not C.one_scale:
        scores += warpgroup_mma_wait(0, deps=[_span_scores(C, buffers, stage, 2, zeros)]) * v_scale
    return gl.convert_layout(scores, mma_layout(C.tile.block_m), assert_trivial=True)


@gluon.jit
def attend(P: Value, S: Value, C: gl.constexpr, buffers: Value, work: Value, turn: Value, LOADS: gl.constexpr) -> Value:
    """Do one piece of work and return the next turn. With LOADS, it loads each block after the first itself."""
    ROWS: gl.constexpr = C.tile.block_m
    LAYOUT: gl.constexpr = mma_layout(ROWS)
    # An FP8 cache's even and odd columns are summed apart.
    HEIGHT: gl.constexpr = C.dim_v_padded // (1 if C.kv_fp8 == "" else 2)
    correction = _stage_queries(P, S, C, buffers, work, gl.SliceLayout(0, LAYOUT))
    k_scale, v_scale, _ = load_scales(P, S, C, work.seq, work.kv_head)
    rows = work.first_row + columns_of(ROWS, LAYOUT)
    mask = row_mask(P, S, C, work, rows[None, :])
    row_max = gl.full([ROWS], -INF, gl.float32, gl.SliceLayout(0, LAYOUT))
    row_sums, sums = gl.zeros([C.tile.block_n, ROWS], gl.float32, LAYOUT), gl.zeros([HEIGHT, ROWS], gl.float32, LAYOUT)
    odd_sums = sums
    p_buffer = buffers.p.index(0).permute((1, 0))
    # Hoisting would hold every product's descriptor in a register.
    for block in tl.range(block_count(C, work), disable_licm=True):
        stage = wait_ready(buffers.pipe, turn)
        scores = _scores(C, buffers, stage, k_scale, v_scale) * correction
        start, keys = work.origin + block * C.tile.block_n, rows_of(C.tile.block_n, LAYOUT)[:, None]
        scores = transform_scores(P, S, C, work, rows[None, :], start + keys, scores, 1.0) * logit_scale(S, C, 1.0)
        scores = apply_mask(C, mask, 0, start + keys, scores)
        p, alpha, row_max = online_softmax(scores, None, gl.max(scores, 0), row_max, 0)
        alpha = alpha[None, :]
        p_buffer.store(p.to(p_buffer.dtype))
        fence_async_shared()
        row_sums = row_sums * alpha + p
        group_barrier()
        values = buffers.keys[2].index(stage)
        if C.kv_fp8 == "":
            sums = warpgroup_mma(values.permute((1, 0)), p_buffer, sums * alpha, is_async=True)
            sums = warpgroup_mma_wait(0, deps=[sums])
        else:
            sums, odd_sums = fp8_sums(C, values, buffers.p.index(0), sums * alpha, odd_sums * alpha)
        mark_free(buffers.pipe, turn)
        if LOADS and block + 1 < block_count(C, work):
            load_block(P, S, C, buffers, work, block + 1, look_up_block(P, S, C, work, block + 1), turn + 1)
        turn += 1
    factor = finish_work(P, S, C, work, rows, row_max, gl.sum(row_sums, 0))
    if C.kv_fp8 != "":
        sums = interleave_sums(sums, odd_sums)
    layout: gl.constexpr = sums.type.layout
    out_rows, columns = work.first_row + columns_of(ROWS, layout)[None, :], rows_of(C.dim_v_padded, layout)[:, None]
    if work.slot < 0:
        by_column = gl.convert_layout(factor, gl.SliceLayout(0, layout), assert_trivial=True)
        store_out(P, S, C, work, out_rows, columns, sums * by_column[None, :])
    else:
        store_partial(P, S, C, work, out_rows, columns, sums)
    return turn
