"""The prefill kernel on an FP8 cache, whose keys a warp group widens to float16 on their way to the consumers.

Each block lands in a staging buffer two blocks before it is widened. With an FP8 q, K is multiplied as it is.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from attn_hal.fallbacks.triton.common.arguments import Value
from attn_hal.fallbacks.triton.common.fp8 import fp8_to_half, half_range_scale
from attn_hal.fallbacks.triton.sm90.pipeline import (
    as_fp8,
    copy_rows,
    group_barrier,
    locate_block,
    mark_ready,
    mma_layout,
    ready_when_copied,
    reinterpret,
    wait_free,
)
from attn_hal.fallbacks.triton.sm90.rows import GROUP_ROWS

STAGING_STAGES = gl.constexpr(2)
_KEYS_AT_ONCE = gl.constexpr(32)


@gluon.jit
def stage_k(
    P: Value, S: Value, C: gl.constexpr, buffers: Value, work: Value, block: Value, entries: Value, turn: Value
) -> None:
    rows, _, wanted = locate_block(P, S, C, work, block, entries)
    if C.q_fp8 == "":
        copy_rows(buffers.staged_k.index(turn & 1), rows, wanted, 0, C.dim)
    else:
        copy_rows(buffers.k_head.index(wait_free(buffers.k_pipe, turn)), rows, wanted, 0, C.dim)
        ready_when_copied(buffers.k_pipe, turn)


@gluon.jit
def stage_v(
    P: Value, S: Value, C: gl.constexpr, buffers: Value, work: Value, block: Value, entries: Value, turn: Value
) -> None:
    _, rows, wanted = locate_block(P, S, C, work, block, entries)
    copy_rows(buffers.staged_v.index(turn & 1), rows, wanted, 0, C.dim_v)


@gluon.jit
def widen_block(C: gl.constexpr, staged: Value, wide: Value, pipe: Value, turn: Value) -> None:
    """Its copy must be the fourth from last group of copies, or earlier."""
    # Eight bytes a thread, so that neither the loads nor the stores conflict in a bank.
    ACROSS: gl.constexpr = min(wide.shape[2] // 8, 16)
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [32 // ACROSS, ACROSS], [4, 1], [1, 0])
    async_copy.wait_group(3)
    group_barrier()
    narrow, block = staged.index(turn & 1), wide.index(wait_free(pipe, turn))
    for first in gl.static_range(0, C.tile.block_n, _KEYS_AT_ONCE):
        values = fp8_to_half(narrow.slice(first, _KEYS_AT_ONCE, 0).load(layout), C.kv_fp8, C)
        block.slice(first, _KEYS_AT_ONCE, 0).store(values)
    # A fence waits for the page lookups too. Where both K and V are widened there is no time, and the consumers fence.
    if not C.widens_keys:
        fence_async_shared()
    mark_ready(pipe, turn)


@gluon.jit
def queries_for_fp8(C: gl.constexpr, queries: Value, scale: Value, ROW: gl.constexpr) -> Value:
    """A consumer's queries in the type that K has, and each row's scale then."""
    if C.q_fp8 != "":
        operand = as_fp8(C, queries)
    elif queries.dtype == gl.float16:
        operand = queries
    else:
        values = queries.load(mma_layout(queries.shape[1]))
        factor, inverse = half_range_scale(gl.max(gl.abs(values), 1).to(gl.float32))
        operand = reinterpret(queries, gl.float16, [GROUP_ROWS, queries.shape[1]], queries.layout)
        operand.store((values.to(gl.float32) * factor[:, None]).to(gl.float16))
        fence_async_shared()
        group_barrier()
        scale *= gl.convert_layout(inverse, ROW, assert_trivial=True)
    return operand, scale
