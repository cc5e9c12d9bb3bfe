"""One warp's loads of K or V by the bulk copy engine, which leaves shared memory's bandwidth to the tensor cores.

The engine can't put zeros in place of keys that may hold NaN, so a block at a sequence's edge is copied per thread.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

from attn_hal.fallbacks.triton.common.arguments import Value
from attn_hal.fallbacks.triton.common.sequence import load_pages, locate_keys
from attn_hal.fallbacks.triton.sm90.pipeline import (
    block_count,
    columns_of,
    copy_layout,
    expect_bytes,
    mark_ready_when_copied,
    operand_layout,
    rows_of,
    wait_free,
)

_STRIP = gl.constexpr(64)  # columns that shared memory swizzles together
_EDGE_KEYS = gl.constexpr(16)
_ENDLESS = gl.constexpr(2**31 - 1)


class Source(NamedTuple):
    """A cache, and the one or two spans of its columns that fill a ring's stages."""

    cache: Value
    strides: Value  # (outer, token, head)
    descriptors: Value
    buffers: Value
    pipe: Value


@gluon.jit
def describe(
    C: gl.constexpr, cache: Value, strides: Value, COLUMNS: gl.constexpr, buffers: Value, pipe: Value
) -> Value:
    descriptors: Value = ()
    for span in gl.static_range(len(buffers)):
        descriptors += (_descriptor(C, cache, strides, COLUMNS, min(buffers[span].shape[2], _STRIP)),)
    return Source(cache, strides, descriptors, buffers, pipe)


@gluon.jit
def _descriptor(C: gl.constexpr, cache: Value, strides: Value, COLUMNS: gl.constexpr, WIDTH: gl.constexpr) -> Value:
    BOX: gl.constexpr = [1, 1, C.tile.tma_keys, WIDTH]
    shape = [_ENDLESS, C.kv_heads, _ENDLESS, COLUMNS]
    layout: gl.constexpr = operand_layout(BOX, cache.dtype.element_ty)
    return tma.make_tensor_descriptor(cache, shape, [strides[0], strides[2], strides[1], 1], BOX, layout)


@gluon.jit
def _page_of(P: Value, S: Value, C: gl.constexpr, work: Value, key: Value) -> Value:
    return key if C.page_size == 0 else load_pages(P, S, C, work.seq, key, key < work.high)


@gluon.jit
def _look_up_runs(P: Value, S: Value, C: gl.constexpr, work: Value, start: Value) -> Value:
    """The page of each run of `bulk_keys` keys in a block."""
    entries: Value = ()
    for first in gl.static_range(0, C.tile.block_n, C.tile.tma_keys):
        key = start + first
        entries += (key if C.page_size == 0 else load_pages(P, S, C, work.seq, key, key < work.seq.k_len),)
    return entries


@gluon.jit
def _copy_runs(S: Value, C: gl.constexpr, work: Value, start: Value, entries: Value, span: Value, ready: Value) -> None:
    RUNS: gl.constexpr = C.tile.block_n // C.tile.tma_keys
    descriptor, first_column, buffer = span
    WIDTH: gl.constexpr = descriptor.block_shape[3]
    STRIPS: gl.constexpr = buffer.shape[1] // WIDTH
    boxes = buffer._reinterpret(buffer.dtype, [STRIPS * RUNS, 1, 1, C.tile.tma_keys, WIDTH], descriptor.layout)
    for run in gl.static_range(RUNS):
        outer, token = locate_keys(S, C, work.seq, start + run * C.tile.tma_keys, entries[run])
        outer = 0 if C.varlen_k and C.page_size == 0 else outer.to(gl.int32)
        for strip in gl.static_range(STRIPS):
            corner = [outer, work.kv_head, token.to(gl.int32), first_column + strip * WIDTH]
            tma.async_copy_global_to_shared(descriptor, corner, ready, boxes.index(strip * RUNS + run))


@gluon.jit
def _copy_edge(
    P: Value, S: Value, C: gl.constexpr, work: Value, start: Value, source: Value, span: Value, END: gl.constexpr
) -> None:
    """A few keys at a time, so that one warp needs few registers."""
    PIECES: gl.constexpr = C.tile.block_n // _EDGE_KEYS
    descriptor, first_column, buffer = span
    BOX: gl.constexpr = [_EDGE_KEYS, descriptor.block_shape[3]]
    STRIPS: gl.constexpr = buffer.shape[1] // BOX[1]
    boxes = buffer._reinterpret(buffer.dtype, [STRIPS * PIECES, BOX[0], BOX[1]], operand_layout(BOX, buffer.dtype))
    layout: gl.constexpr = copy_layout(buffer.dtype, 1)
    for piece in range(PIECES):
        first = start + piece * _EDGE_KEYS
        keys = (first + rows_of(_EDGE_KEYS, layout))[:, None]
        outer, token = locate_keys(S, C, work.seq, keys, _page_of(P, S, C, work, first))
        rows = work.kv_head.to(gl.int64) * source.strides[2] + outer * source.strides[0] + token * source.strides[1]
        for strip in gl.static_range(STRIPS):
            columns = first_column + strip * BOX[1] + columns_of(BOX[1], layout)[None, :]
            wanted = (keys >= work.low) & (keys < work.high) & (columns < END)
            box = boxes.index(strip * PIECES + piece)
            async_copy.async_copy_global_to_shared(box, source.cache + rows + columns, wanted, cache_modifier=".cg")


@gluon.jit
def _span(source: Value, SPAN: gl.constexpr, stage: Value) -> Value:
    return source.descriptors[SPAN], SPAN * source.buffers[0].shape[2], source.buffers[SPAN].index(stage)


@gluon.jit
def load_blocks(
    P: Value, S: Value, C: gl.constexpr, source: Value, COLUMNS: gl.constexpr, work: Value, turn: Value
) -> Value:
    """Fill a stage with each of the work's blocks, and return the next turn."""
    SPANS: gl.constexpr = len(source.buffers)
    WIDTH: gl.constexpr = source.buffers[0].shape[2] + source.buffers[SPANS - 1].shape[2] * (SPANS - 1)
    for block in range(block_count(C, work)):
        start = work.origin + block * C.tile.block_n
        entries = _look_up_runs(P, S, C, work, start)
        stage = wait_free(source.pipe, turn)
        # Some query sees each key from the tile's first to the sequence's last.
        if (start >= work.low) & (start + C.tile.block_n <= work.seq.k_len):
            ready = expect_bytes(source.pipe, turn, 2 * C.tile.block_n * WIDTH)
            for span in gl.static_range(SPANS):
                _copy_runs(S, C, work, start, entries, _span(source, span, stage), ready)
        else:
            for edge_span in gl.static_range(SPANS):
                _copy_edge(P, S, C, work, start, source, _span(source, edge_span, stage), COLUMNS)
            mark_ready_when_copied(source.pipe, turn)
        turn += 1
    return turn
