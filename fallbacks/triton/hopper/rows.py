"""The softmax and the results of a warp group that holds 64 query rows."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attn_hal.fallbacks.triton.hopper.pipeline import columns_of, rows_of
from attn_hal.fallbacks.triton.kernels.arguments import INF, Value
from attn_hal.fallbacks.triton.kernels.results import finite_peak, store_out
from attn_hal.fallbacks.triton.kernels.sequence import cap_scores, visible_keys

GROUP_ROWS = gl.constexpr(64)


@gluon.jit
def hide_unseen(S: Value, C: gl.constexpr, work: Value, first_row: Value, start: Value, scores: Value) -> Value:
    """Mask a block of scores whose first key is `start`, if it lies at an edge."""
    crosses = start + C.tile.keys > work.shared_high
    if C.has_left_edge:
        crosses |= start < work.shared_low
    if crosses:
        layout: gl.constexpr = scores.type.layout
        low, high = visible_keys(S, C, work.seq, (first_row + rows_of(GROUP_ROWS, layout)) // C.group)
        keys = columns_of(C.tile.keys, layout)[None, :]
        seen = keys < (gl.minimum(high, work.high) - start)[:, None]
        if C.has_left_edge:
            seen &= keys >= (low - start)[:, None]
        scores = gl.where(seen, scores, -INF)
    return scores


@gluon.jit
def scale_early(S: Value, C: gl.constexpr, scores: Value, scale: Value) -> Value:
    if not C.scales_late:
        scores *= scale
        if C.has_softcap:
            scores = cap_scores(S, scores)
    return scores


@gluon.jit
def fold_scores(C: gl.constexpr, scores: Value, scale: Value, peak: Value, total: Value) -> Value:
    """A block's weights, the decay of what came before, and the new peak and total.

    `total` stays spread over the four threads that share a row, which saves two shuffles a block; see `row_totals`.
    """
    late = scale if C.scales_late else 1.0
    new_peak = gl.maximum(peak, gl.max(scores, 1) * late)
    base = finite_peak(new_peak)
    weights, decay = gl.exp2(scores * late - base[:, None]), gl.exp2(peak - base)
    by_thread = gl.sum(gl.sum(weights.reshape([GROUP_ROWS, C.tile.keys // 8, 4, 2]), 3), 1)
    by_thread = gl.convert_layout(by_thread, total.type.layout, assert_trivial=True)
    return weights, decay, new_peak, scale_rows(total, decay) + by_thread


@gluon.constexpr_function
def _by_row_layout(register_columns: Any, lane_columns: Any, width: Any) -> Any:
    """Rows lie as in a product's result, and columns where these powers of two put them."""
    registers = [[0, step] for step in register_columns if step < width] + [[8, 0]]
    lanes = [[0, step] for step in lane_columns] + [[1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, width])


@gluon.jit
def empty_softmax(SCORES: gl.constexpr) -> Value:
    peak = gl.full([GROUP_ROWS], -INF, gl.float32, gl.SliceLayout(1, SCORES))
    return peak, gl.zeros([GROUP_ROWS, 4], gl.float32, _by_row_layout((), (1, 2), 4))


@gluon.jit
def row_totals(total: Value, SCORES: gl.constexpr) -> Value:
    return gl.convert_layout(gl.sum(total, 1), gl.SliceLayout(1, SCORES), assert_trivial=True)


@gluon.jit
def scale_rows(block: Value, factors: Value) -> Value:
    return block * gl.convert_layout(factors, gl.SliceLayout(1, block.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def pinned(values: Value) -> Value:
    """The same float32 values, computed here and no later."""
    return gl.inline_asm_elementwise("", "=r,0", [values], gl.float32, is_pure=False, pack=1)


@gluon.jit
def as_left_operand(weights: Value, DTYPE: gl.constexpr, RESULT: gl.constexpr) -> Value:
    return gl.convert_layout(weights.to(DTYPE), gl.DotOperandLayout(0, RESULT, 2), assert_trivial=True)


@gluon.jit
def store_rows(
    P: Value, S: Value, C: gl.constexpr, work: Value, first_row: Value, first_column: Value, values: Value
) -> None:
    """Neighbouring threads trade columns first, so that every store fills whole 32-byte sectors."""
    WIDTH: gl.constexpr = values.shape[1]
    layout: gl.constexpr = _by_row_layout((1, 2, 16, 32, 64, 128), (8, 4), WIDTH)
    values = gl.convert_layout(values.to(P.out.dtype.element_ty), layout)
    rows, columns = first_row + rows_of(GROUP_ROWS, layout), first_column + columns_of(WIDTH, layout)
    store_out(P, S, C, work, rows[:, None], columns[None, :], values)
