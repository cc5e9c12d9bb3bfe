"""The softmax and the results of a warp group that holds 64 query rows."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attn_hal.fallbacks.triton.common.arguments import INF, Value
from attn_hal.fallbacks.triton.common.mask import apply_mask, logit_scale, needs_mask, row_mask, transform_scores
from attn_hal.fallbacks.triton.common.results import store_out, store_partial
from attn_hal.fallbacks.triton.common.softmax import Scaling, along_keys, online_softmax, scaling_of, sign_of
from attn_hal.fallbacks.triton.sm90.pipeline import columns_of, rows_of

GROUP_ROWS = gl.constexpr(64)


class Scales(NamedTuple):
    """Scalars, or a value for each row."""

    plain: Value  # of the scores as they are multiplied
    sign: Value  # of the scale that transformed scores need
    scaling: Value


@gluon.jit
def scales_of(S: Value, C: gl.constexpr, scale: Value, by_row: Value, SLACK: gl.constexpr = 0) -> Value:
    """`by_row` is `scale`, or that times a positive factor for each row."""
    size, power_of_two, coarse, slack = scaling_of(logit_scale(S, C, by_row), SLACK)
    # Unless it is pinned, the division is done again for each block.
    scaling = Scaling(size, power_of_two, pinned(coarse), pinned(slack) if SLACK > 0 else slack)
    return Scales(by_row, sign_of(logit_scale(S, C, scale)), scaling)


@gluon.jit
def block_logits(
    P: Value, S: Value, C: gl.constexpr, work: Value, first_row: Value, start: Value, scores: Value, scales: Value
) -> Value:
    """The block whose first key is `start`, ready for the softmax. Most blocks need nothing done."""
    layout: gl.constexpr = scores.type.layout
    rows, keys = (first_row + rows_of(GROUP_ROWS, layout))[:, None], columns_of(C.tile.block_n, layout)[None, :]
    scores = transform_scores(P, S, C, work, rows, start + keys, scores, along_keys(scales.plain, 1))
    at_edge = needs_mask(C, work, start)
    if not C.positive_scale:
        at_edge |= scales.sign != 1.0
    if at_edge:
        if not C.positive_scale:
            scores *= scales.sign
        # The part of a key's number that differs between threads goes into the bounds.
        scores = apply_mask(C, row_mask(P, S, C, work, rows), start + (keys & 6), keys & ~6, scores)
    return scores


@gluon.jit
def _row_maxes(scores: Value) -> Value:
    """In several short chains: each step of one long chain would wait for the last."""
    chains = gl.max(scores.reshape([GROUP_ROWS, scores.shape[1] // 16, 16]), 1)
    return gl.convert_layout(gl.max(chains, 1), gl.SliceLayout(1, scores.type.layout), assert_trivial=True)


@gluon.jit
def softmax_step(C: gl.constexpr, scores: Value, scales: Value, row_max: Value, row_sum: Value) -> Value:
    """A block's `p` and `alpha`, and the new `row_max` and `row_sum`.

    `row_sum` stays spread over the four threads that share a row, which saves two shuffles a block.
    """
    p, alpha, new_max = online_softmax(scores, scales.scaling, _row_maxes(scores), row_max, 1)
    by_thread = gl.sum(gl.sum(p.reshape([GROUP_ROWS, C.tile.block_n // 8, 4, 2]), 3), 1)
    by_thread = gl.convert_layout(by_thread, row_sum.type.layout, assert_trivial=True)
    return p, alpha, new_max, scale_rows(row_sum, alpha) + by_thread


@gluon.constexpr_function
def _by_row_layout(register_columns: Any, lane_columns: Any, width: Any) -> Any:
    """Rows lie as in a product's result, and columns where these powers of two put them."""
    registers = [[0, step] for step in register_columns if step < width] + [[8, 0]]
    lanes = [[0, step] for step in lane_columns] + [[1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, width])


@gluon.jit
def empty_softmax(SCORES: gl.constexpr) -> Value:
    row_max = gl.full([GROUP_ROWS], -INF, gl.float32, gl.SliceLayout(1, SCORES))
    return row_max, gl.zeros([GROUP_ROWS, 4], gl.float32, _by_row_layout((), (1, 2), 4))


@gluon.jit
def finish_row_sum(row_sum: Value, SCORES: gl.constexpr) -> Value:
    return gl.convert_layout(gl.sum(row_sum, 1), gl.SliceLayout(1, SCORES), assert_trivial=True)


@gluon.jit
def scale_rows(block: Value, factors: Value) -> Value:
    return block * gl.convert_layout(factors, gl.SliceLayout(1, block.type.layout), assert_trivial=True)[:, None]


@gluon.constexpr_function
def _rescale_code(count: Any) -> Any:
    """A thread's values alternate in pairs between its two rows, whose factors follow the outputs and inputs."""
    test = f"setp.neu.f32 p, ${2 * count}, 1.0; setp.neu.or.f32 p, ${2 * count + 2}, 1.0, p;"
    products = " ".join(f"mul.f32 ${i}, ${i}, ${2 * count + i};" for i in range(count))
    return f"{{ .reg .pred p; {test} vote.sync.any.pred p, p, -1; @!p bra.uni DONE; {products} DONE: }}"


@gluon.constexpr_function
def _in_place_constraints(count: Any) -> Any:
    return ",".join(["=f"] * count + [str(i) for i in range(count)] + ["f"] * count)


@gluon.jit
def rescale_rows(sums: Value, alpha: Value) -> Value:
    """`scale_rows`, skipped by a warp whose factors are all 1."""
    COUNT: gl.constexpr = sums.shape[1] // 2
    factors = gl.convert_layout(alpha, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)[:, None]
    constraints: gl.constexpr = _in_place_constraints(COUNT)
    return gl.inline_asm_elementwise(_rescale_code(COUNT), constraints, [sums, factors], gl.float32, False, COUNT)


@gluon.jit
def pinned(values: Value) -> Value:
    """The same float32 values, computed here and no later."""
    return gl.inline_asm_elementwise("", "=r,0", [values], gl.float32, is_pure=False, pack=1)


@gluon.jit
def as_left_operand(p: Value, DTYPE: gl.constexpr, RESULT: gl.constexpr) -> Value:
    """Rounded here and no later, which frees the float32 registers for the next product."""
    code: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if gl.bfloat16 == DTYPE else "cvt.rn.f16x2.f32 $0, $2, $1;"
    rounded = gl.inline_asm_elementwise(code, "=r,f,f", [p], DTYPE.value, is_pure=False, pack=2)
    return gl.convert_layout(rounded, gl.DotOperandLayout(0, RESULT, 2), assert_trivial=True)


@gluon.jit
def _store_rows(
    P: Value, S: Value, C: gl.constexpr, work: Value, first_row: Value, first_column: Value, values: Value
) -> None:
    """Neighbouring threads trade columns first, so that every store fills whole 32-byte sectors."""
    WIDTH: gl.constexpr = values.shape[1]
    layout: gl.constexpr = _by_row_layout((1, 2, 16, 32, 64, 128), (8, 4), WIDTH)
    values = gl.convert_layout(values.to(P.out.dtype.element_ty), layout)
    rows, columns = first_row + rows_of(GROUP_ROWS, layout), first_column + columns_of(WIDTH, layout)
    store_out(P, S, C, work, rows[:, None], columns[None, :], values)


@gluon.jit
def store_acc(
    P: Value, S: Value, C: gl.constexpr, work: Value, first_row: Value, FIRST: gl.constexpr, acc: Value, factor: Value
) -> None:
    """The output's columns from FIRST on, or a split's share of them."""
    if work.slot < 0:
        _store_rows(P, S, C, work, first_row, FIRST, scale_rows(acc, factor))
    else:
        layout: gl.constexpr = acc.type.layout
        rows, columns = rows_of(GROUP_ROWS, layout), columns_of(acc.shape[1], layout)
        store_partial(P, S, C, work, first_row + rows[:, None], FIRST + columns[None, :], acc)
