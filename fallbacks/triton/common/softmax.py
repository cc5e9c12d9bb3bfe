"""The online softmax of every attention kernel, in base 2.

Its state is (acc, row_max, row_sum): the sum of 2**(logit - row_max) * V, the largest logit, and the sum of those
weights. Kernels differ only in how they reduce a block along its keys, so they do that themselves.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attn_hal.fallbacks.triton.common.arguments import INF, Value

# From here on, rounding a logit moves it by 1 or more.
_COARSE = tl.constexpr(2.0**24)
# A scale of 0 must not meet -inf. Below this one, no score that attention can multiply makes a difference.
_SMALLEST = tl.constexpr(2.0**-100)


class Scaling(NamedTuple):
    """How scores become logits. Each is a scalar, or has a value for each row."""

    size: Value
    power_of_two: Value  # the largest up to that
    coarse: Value  # the score from which that is as good
    slack: Value  # a row's maximum stays until a score passes it by this, so that most alphas are exactly 1


@triton.jit
def finite_max(row_max: Value) -> Value:
    """What to subtract from logits: a row that has seen no key must not compute -inf + inf."""
    return tl.where(row_max == -INF, 0.0, row_max)


@triton.jit
def along_keys(by_row: Value, KEY_AXIS: tl.constexpr) -> Value:
    """A scalar, or a value for each row, ready to meet a block of scores."""
    if len(by_row.shape) == 1:
        by_row = tl.expand_dims(by_row, KEY_AXIS)
    return by_row


@triton.jit
def sign_of(scale: Value) -> Value:
    return tl.where(scale > 0, 1.0, tl.where(scale < 0, -1.0, 0.0))


@triton.jit
def scaling_of(scale: Value, SLACK: tl.constexpr = 0) -> Value:
    """For scores that have been multiplied by the scale's sign. SLACK is in logits."""
    size = tl.maximum(tl.abs(scale), _SMALLEST)
    power_of_two = (size.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return Scaling(size, power_of_two, _COARSE / size, SLACK / size if SLACK > 0 else size * 0)


@triton.jit
def online_softmax(scores: Value, scaling: Value, block_max: Value, row_max: Value, KEY_AXIS: tl.constexpr) -> Value:
    """A block's weights `p`, the factor `alpha` for what came before, and the new maximum.

    Both maxima are of the scores before scaling. Where they are logits already, `scaling` is None.
    """
    if scaling is None:
        new_max = tl.maximum(row_max, block_max)
        base = finite_max(new_max)
        p, alpha = tl.exp2(scores - along_keys(base, KEY_AXIS)), tl.exp2(row_max - base)
    else:
        # Every weight waits for the steps from `block_max`, so they are few.
        rises = block_max > row_max + scaling.slack
        new_max, base = tl.where(rises, block_max, row_max), tl.where(rises, block_max, finite_max(row_max))
        # The subtraction below is fused, so it sees the rounding of `base * scale`. A power of two leaves none.
        scale = tl.where(tl.abs(base) < scaling.coarse, scaling.size, scaling.power_of_two)
        p = tl.exp2(tl.fma(scores, along_keys(scale, KEY_AXIS), along_keys(-base * scale, KEY_AXIS)))
        alpha = tl.exp2((row_max - base) * scale)
    return p, alpha, new_max


@triton.jit
def weights_under(scores: Value, scaling: Value, row_max: Value, KEY_AXIS: tl.constexpr) -> Value:
    """`online_softmax`'s `p` if the maximum stays. A row with no maximum, or a coarse one, gets no finite sum."""
    offset = tl.where(tl.abs(row_max) < scaling.coarse, -row_max * scaling.size, INF)
    return tl.exp2(tl.fma(scores, along_keys(scaling.size, KEY_AXIS), along_keys(offset, KEY_AXIS)))
