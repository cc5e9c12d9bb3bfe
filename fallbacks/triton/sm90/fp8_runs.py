"""Hopper sums FP8 products to about 14 bits. Over MLA's 576 columns that moves a logit of 10 by up to 0.02.

So a wide product is taken in runs of columns, which are added in float32.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from attn_hal.fallbacks.triton.common.arguments import Value
from attn_hal.fallbacks.triton.sm90.pipeline import as_fp8, mma_layout

FP8_RUN = gl.constexpr(256)


@gluon.jit
def start_fp8_run(C: gl.constexpr, a: Value, b: Value, FIRST: gl.constexpr) -> Value:
    """Start `a @ b.T` over one run of their columns, as a sum of its own."""
    WIDTH: gl.constexpr = min(a.shape[1], FP8_RUN)
    left, right = as_fp8(C, a).slice(FIRST, WIDTH, 1), as_fp8(C, b).slice(FIRST, WIDTH, 1).permute((1, 0))
    zeros = gl.full([a.shape[0], b.shape[0]], 0.0, gl.float32, mma_layout(b.shape[0], 32))
    return warpgroup_mma(left, right, zeros, use_acc=False, is_async=True)
