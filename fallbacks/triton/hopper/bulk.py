"""Whole blocks of keys by the bulk copy engine, which leaves shared memory's bandwidth to the tensor cores.

The engine can't put zeros in place of keys that may hold NaN, so a block at a sequence's edge is copied per thread.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from attn_hal.fallbacks.triton.hopper.pipeline import operand_layout
from attn_hal.fallbacks.triton.kernels.arguments import Value
from attn_hal.fallbacks.triton.kernels.sequence import load_pages, locate_keys

_SWIZZLED_COLUMNS = gl.constexpr(64)
_ENDLESS = gl.constexpr(2**31 - 1)


@gluon.jit
def describe_cache(C: gl.constexpr, cache: Value, strides: Value, COLUMNS: gl.constexpr, SPAN: gl.constexpr) -> Value:
    """A descriptor for copies into buffers `SPAN` wide, from a cache with these (outer, token, head) strides."""
    BOX: gl.constexpr = [1, 1, C.tile.bulk_keys, min(SPAN, _SWIZZLED_COLUMNS)]
    shape = [_ENDLESS, C.kv_heads, _ENDLESS, COLUMNS]
    layout: gl.constexpr = operand_layout(BOX, cache.dtype.element_ty)
    return tma.make_tensor_descriptor(cache, shape, [strides[0], strides[2], strides[1], 1], BOX, layout)


@gluon.jit
def look_up_runs(P: Value, S: Value, C: gl.constexpr, work: Value, block: Value) -> Value:
    """The page of each run of `bulk_keys` keys in a block."""
    entries = ()
    for first in gl.static_range(0, C.tile.keys, C.tile.bulk_keys):
        start = work.origin + block * C.tile.keys + first
        entries += (start if C.page_size == 0 else load_pages(P, S, C, work.seq, start, start < work.seq.k_len),)
    return entries


@gluon.jit
def is_whole(C: gl.constexpr, work: Value, block: Value) -> Value:
    """Whether every key of a block is some query's to see."""
    start = work.origin + block * C.tile.keys
    return (start >= work.low) & (start + C.tile.keys <= work.seq.k_len)


@gluon.jit
def copy_runs(
    S: Value, C: gl.constexpr, work: Value, block: Value, entries: Value, source: Value, buffer: Value, ready: Value
) -> None:
    """`source` is a descriptor and a first column. The bytes count toward the barrier `ready`."""
    RUNS: gl.constexpr = C.tile.keys // C.tile.bulk_keys
    descriptor, first_column = source
    WIDTH: gl.constexpr = descriptor.block_shape[3]
    STRIPS: gl.constexpr = buffer.shape[1] // WIDTH
    boxes = buffer._reinterpret(buffer.dtype, [STRIPS * RUNS, 1, 1, C.tile.bulk_keys, WIDTH], descriptor.layout)
    for run in gl.static_range(RUNS):
        start = work.origin + block * C.tile.keys + run * C.tile.bulk_keys
        outer, token = locate_keys(S, C, work.seq, start, entries[run])
        outer = 0 if C.packed_k and C.page_size == 0 else outer.to(gl.int32)
        for strip in gl.static_range(STRIPS):
            corner = [outer, work.kv_head, token.to(gl.int32), first_column + strip * WIDTH]
            tma.async_copy_global_to_shared(descriptor, corner, ready, boxes.index(strip * RUNS + run))
