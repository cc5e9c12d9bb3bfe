"""The softmax and the results of a warp group that holds 64 query rows."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attn_hal.fallbacks.triton.common.arguments import INF, Value
from attn_hal.fallbacks.triton.common.mask import apply_mask, logit_scale, needs_mask, row_mask, transform_scores
from attn_hal.fallbacks.triton.common.results import store_out, store_partial
from attn_hal.fallbacks.triton.common.softmax import (
    Scaling,
    along_keys,
    online_softmax,
    scaling_of,
    sign_of,
    weights_under,
)
from attn_hal.fallbacks.triton.sm90.pipeline import columns_of, rows_of

GROUP_ROWS = gl.constexpr(64)
# Weights reach 2**14, inside float16. A maximum that would rise gives a large sum, even after a huge logit's rounding,
# so a row's bits do not depend on the others in its warp.
_MAX_SLACK, _LARGE_SUM = gl.constexpr(14), gl.constexpr(2**12)


class Scales(NamedTuple):
    """Scalars, or a value for each row."""

    plain: Value  # of the scores as they are multiplied
    sign: Value  # of the scale that transformed scores need
    scaling: Value


@gluon.jit
def scales_of(S: Value, C: gl.constexpr, scale: Value, by_row: Value) -> Value:
    """`by_row` is `scale`, or that times a positive factor for each row."""
    SLACK: gl.constexpr = 0 if C.has_max_logits else _MAX_SLACK
    size, power_of_two, coarse, slack = scaling_of(logit_scale(S, C, by_row), SLACK)
    # Unless it is pinned, the division is done again for each block.
    scaling = Scaling(size, power_of_two, _pinned(coarse), _pinned(slack) if SLACK > 0 else slack)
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
def _thread_sums(p: Value) -> Value:
    """A row's sum stays spread over the four threads that share it, which saves two shuffles a block."""
    sums = gl.sum(gl.sum(p.reshape([GROUP_ROWS, p.shape[1] // 8, 4, 2]), 3), 1)
    return gl.convert_layout(sums, _by_row_layout((), (1, 2), 4), assert_trivial=True)


@gluon.constexpr_function
def _vote_code(limit: Any) -> Any:
    tests = f"setp.geu.f32 over, $2, {limit}.0; setp.geu.or.f32 over, $3, {limit}.0, over;"
    return f"{{ .reg .pred over; {tests} vote.sync.any.pred over, over, -1;"


@gluon.jit
def _any_in_warp_reaches(sums: Value, LIMIT: gl.constexpr) -> Value:
    """NaN does. Assembly on a tensor can't give a scalar, so a second piece reads the vote and closes its scope."""
    gl.inline_asm_elementwise(_vote_code(LIMIT), "=f,=f,f,f", [sums], gl.float32, is_pure=False, pack=2)
    return gl.inline_asm_elementwise("selp.u32 $0, 1, 0, over; }", "=r", [], gl.int32, is_pure=False, pack=1) != 0


@gluon.jit
def softmax_step(C: gl.constexpr, scores: Value, scales: Value, state: Value, p: Value, has_max: Value) -> Value:
    """A block's `p`, in place of the one given; `alpha`; and the new (acc, row_max, row_sum), with `alpha` applied.

    A row's maximum seldom rises by the slack, so the weights are first taken under the old one, and only a warp that
    finds them large looks for a new one. Warps then part ways, so that branch must hold no barrier.
    """
    acc, row_max, row_sum = state
    sums, alpha, may_rise = row_sum, gl.full_like(row_max, 1.0), gl.to_tensor(True)
    if not (C.has_alibi or C.has_max_logits) and has_max:
        weights = weights_under(scores, scales.scaling, row_max, 1)
        sums, p = _thread_sums(weights), _as_operand_like(weights, p)
        may_rise = _any_in_warp_reaches(sums, _LARGE_SUM)
    if may_rise:
        weights, alpha, row_max = online_softmax(scores, scales.scaling, _row_maxes(scores), row_max, 1)
        p, sums = _as_operand_like(weights, p), _thread_sums(weights)
        row_sum, acc = scale_rows(row_sum, alpha), rescale_rows(C, acc, alpha)
    return p, alpha, (acc, row_max, row_sum + sums)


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
def rescale_rows(C: gl.constexpr, acc: Value, alpha: Value) -> Value:
    """`scale_rows`, skipped by a warp whose factors are all 1. An exact maximum rises too often to repay the test."""
    if C.has_max_logits:
        acc = scale_rows(acc, alpha)
    else:
        COUNT: gl.constexpr = acc.shape[1] // 2
        factors = gl.convert_layout(alpha, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)[:, None]
        constraints: gl.constexpr = _in_place_constraints(COUNT)
        acc = gl.inline_asm_elementwise(_rescale_code(COUNT), constraints, [acc, factors], gl.float32, False, COUNT)
    return acc


@gluon.jit
def _pinned(values: Value) -> Value:
    """The same float32 values, computed here and no later."""
    return gl.inline_asm_elementwise("", "=r,0", [values], gl.float32, is_pure=False, pack=1)


@gluon.jit
def _as_operand_like(weights: Value, p: Value) -> Value:
    """Rounded here and no later, which frees the float32 registers for the next product."""
    code: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if gl.bfloat16 == p.dtype else "cvt.rn.f16x2.f32 $0, $2, $1;"
    rounded = gl.inline_asm_elementwise(code, "=r,f,f", [weights], p.dtype, is_pure=False, pack=2)
    return gl.convert_layout(rounded, p.type.layout, assert_trivial=True)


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
