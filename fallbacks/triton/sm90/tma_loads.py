"""One warp's loads of K or V by TMA, which leaves shared memory's bandwidth to the tensor cores.

Keys that no query sees may hold NaN, so zeros must take their place. A block that has any goes in pieces of 16 keys:
TMA gives zeros for a piece outside the tensor, and threads copy the piece in which an edge lies.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from attn_hal.fallbacks.triton.common.arguments import Value
from attn_hal.fallbacks.triton.common.mask import visible_keys
from attn_hal.fallbacks.triton.common.sequence import clamp, load_pages, locate_keys
from attn_hal.fallbacks.triton.sm90.pipeline import (
    async_load,
    columns_of,
    copy_layout,
    expect_bytes,
    hold_until_copied,
    operand_layout,
    ready_barrier,
    reinterpret,
    rows_of,
    tma_load,
    wait_free,
)

_STRIP = gl.constexpr(64)  # columns that shared memory swizzles together
_PIECE = gl.constexpr(16)
_ENDLESS = gl.constexpr(2**31 - 1)
_WARP = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))


class Source(NamedTuple):
    """A cache, and the one or two spans of its columns that fill a pipeline's stages."""

    cache: Value
    strides: Value  # (outer, token, head)
    runs: Value  # each span's descriptor for `tma_keys` keys
    pieces: Value  # and for a piece
    buffers: Value
    pipe: Value


@gluon.jit
def _descriptors(
    C: gl.constexpr, cache: Value, strides: Value, COLUMNS: gl.constexpr, buffers: Value, KEYS: gl.constexpr
) -> Value:
    descriptors: Value = ()
    for span in gl.static_range(len(buffers)):
        descriptors += (_descriptor(C, cache, strides, COLUMNS, [1, 1, KEYS, min(buffers[span].shape[2], _STRIP)]),)
    return descriptors


@gluon.jit
def _descriptor(C: gl.constexpr, cache: Value, strides: Value, COLUMNS: gl.constexpr, BOX: gl.constexpr) -> Value:
    shape = [_ENDLESS, C.kv_heads, _ENDLESS, COLUMNS]
    layout: gl.constexpr = operand_layout(BOX, cache.dtype.element_ty)
    return tma.make_tensor_descriptor(cache, shape, [strides[0], strides[2], strides[1], 1], BOX, layout)


@gluon.jit
def describe(
    C: gl.constexpr, cache: Value, strides: Value, COLUMNS: gl.constexpr, buffers: Value, pipe: Value
) -> Value:
    runs = _descriptors(C, cache, strides, COLUMNS, buffers, C.tile.tma_keys)
    pieces = runs if C.tile.tma_keys == _PIECE else _descriptors(C, cache, strides, COLUMNS, buffers, _PIECE)
    return Source(cache, strides, runs, pieces, buffers, pipe)


@gluon.jit
def look_up_pieces(P: Value, S: Value, C: gl.constexpr, work: Value, start: Value) -> Value:
    """The page of each piece of a block, one to a thread."""
    keys = start + gl.arange(0, 32, _WARP) * _PIECE
    if C.page_size > 0:
        keys = load_pages(P, S, C, work.seq, keys, keys < gl.minimum(work.seq.k_len, start + C.tile.block_n))
    return keys


@gluon.jit
def _locate_piece(S: Value, C: gl.constexpr, work: Value, start: Value, entries: Value, piece: Value) -> Value:
    entry = gl.sum(gl.where(gl.arange(0, 32, _WARP) == piece, entries, 0), 0)
    return locate_keys(S, C, work.seq, start + piece * _PIECE, entry)


@gluon.jit
def _boxes(buffer: Value, BOX: gl.constexpr) -> Value:
    """A stage as boxes, strip by strip."""
    COUNT: gl.constexpr = buffer.shape[0] * buffer.shape[1] // (BOX[-2] * BOX[-1])
    SHAPE: gl.constexpr = [COUNT, BOX[0], BOX[1]] if len(BOX) == 2 else [COUNT, 1, 1, BOX[2], BOX[3]]
    return reinterpret(buffer, buffer.dtype, SHAPE, operand_layout(BOX, buffer.dtype))


@gluon.jit
def _copy_by_tma(
    C: gl.constexpr, source: Value, descriptors: Value, turn: Value, stage: Value, place: Value, ordinal: Value
) -> None:
    """Fill this one of a stage's runs or pieces from a place, which is (outer, token, head)."""
    outer, token, head = place
    outer = 0 if C.varlen_k and C.page_size == 0 else outer.to(gl.int32)
    for span in gl.static_range(len(descriptors)):
        _copy_strips(C, source, span, descriptors[span], turn, stage, (outer, head, token.to(gl.int32)), ordinal)


@gluon.jit
def _copy_strips(
    C: gl.constexpr,
    source: Value,
    SPAN: gl.constexpr,
    descriptor: Value,
    turn: Value,
    stage: Value,
    corner: Value,
    ordinal: Value,
) -> None:
    BOX: gl.constexpr = descriptor.block_shape
    buffer = source.buffers[SPAN].index(stage)
    for strip in gl.static_range(buffer.shape[1] // BOX[3]):
        column = SPAN * source.buffers[0].shape[2] + strip * BOX[3]
        box = _boxes(buffer, BOX).index(strip * (C.tile.block_n // BOX[2]) + ordinal)
        tma_load(descriptor, [corner[0], corner[1], corner[2], column], ready_barrier(source.pipe, turn), box)


@gluon.jit
def _copy_by_thread(
    C: gl.constexpr,
    source: Value,
    SPAN: gl.constexpr,
    stage: Value,
    first_key: Value,
    bounds: Value,
    piece: Value,
    END: gl.constexpr,
) -> None:
    """Fill a piece with the keys [low, high) from `first_key` on, and zeros for the others."""
    buffer = source.buffers[SPAN].index(stage)
    WIDTH: gl.constexpr = min(buffer.shape[1], _STRIP)
    layout: gl.constexpr = copy_layout(buffer.dtype, 1)
    keys = rows_of(_PIECE, layout)[:, None]
    for strip in gl.static_range(buffer.shape[1] // WIDTH):
        columns = SPAN * source.buffers[0].shape[2] + strip * WIDTH + columns_of(WIDTH, layout)[None, :]
        wanted = (keys >= bounds[0]) & (keys < bounds[1]) & (columns < END)
        box = _boxes(buffer, [_PIECE, WIDTH]).index(strip * (C.tile.block_n // _PIECE) + piece)
        async_load(box, first_key + keys.to(gl.int64) * source.strides[1] + columns, wanted, cache_modifier=".cg")


@gluon.jit
def _load_edge(
    S: Value,
    C: gl.constexpr,
    source: Value,
    COLUMNS: gl.constexpr,
    KEY_BYTES: gl.constexpr,
    work: Value,
    block: Value,
    turn: Value,
    stage: Value,
) -> None:
    start, entries, seen_from = block
    low, high = clamp(seen_from - start, 0, C.tile.block_n), clamp(work.seq.k_len - start, 0, C.tile.block_n)
    low = gl.minimum(low, high)
    # The pieces that an edge cuts, of which either may be missing.
    PIECES: gl.constexpr = C.tile.block_n // _PIECE
    cut_high = gl.where(high % _PIECE > 0, high // _PIECE, PIECES)
    cut_low = gl.where(low % _PIECE > 0, low // _PIECE, cut_high)
    cuts = (cut_high < PIECES).to(gl.int32) + (cut_low < cut_high).to(gl.int32)
    for count in range(PIECES - cuts):
        piece = count + (count >= cut_low).to(gl.int32)
        piece += ((cut_low < cut_high) & (piece >= cut_high)).to(gl.int32)
        outer, token = _locate_piece(S, C, work, start, entries, piece)
        head = gl.where((piece * _PIECE >= low) & (piece * _PIECE < high), work.kv_head, C.kv_heads)
        _copy_by_tma(C, source, source.pieces, turn, stage, (outer, token, head), piece)
    for count in range(cuts):
        at = gl.where(count == 0, cut_low, cut_high)
        outer, token = _locate_piece(S, C, work, start, entries, at)
        offset = outer * source.strides[0] + token * source.strides[1] + work.kv_head.to(gl.int64) * source.strides[2]
        bounds = low - at * _PIECE, high - at * _PIECE
        for span in gl.static_range(len(source.buffers)):
            _copy_by_thread(C, source, span, stage, source.cache + offset, bounds, at, COLUMNS)
        hold_until_copied(source.pipe, turn)
        # Without this fence, Triton puts one before every copy by TMA, where it waits for the page lookups.
        fence_async_shared()
    for edges in gl.static_range(3):
        expect_bytes(source.pipe, turn, (C.tile.block_n - edges * _PIECE) * KEY_BYTES, cuts == edges)


@gluon.jit
def load_block(
    P: Value,
    S: Value,
    C: gl.constexpr,
    source: Value,
    COLUMNS: gl.constexpr,
    work: Value,
    start: Value,
    entries: Value,
    turn: Value,
) -> None:
    """Fill a stage with the block whose first key is `start`."""
    SPANS: gl.constexpr = len(source.buffers)
    KEY_BYTES: gl.constexpr = 2 * (source.buffers[0].shape[2] + source.buffers[SPANS - 1].shape[2] * (SPANS - 1))
    # Some query sees each key from here to the sequence's last.
    seen_from, _ = visible_keys(P, S, C, work.seq, gl.to_tensor(0))
    stage = wait_free(source.pipe, turn)
    if (start >= seen_from) & (start + C.tile.block_n <= work.seq.k_len):
        expect_bytes(source.pipe, turn, C.tile.block_n * KEY_BYTES, True)
        for run in gl.static_range(C.tile.block_n // C.tile.tma_keys):
            outer, token = _locate_piece(S, C, work, start, entries, run * (C.tile.tma_keys // _PIECE))
            _copy_by_tma(C, source, source.runs, turn, stage, (outer, token, work.kv_head), run)
    else:
        _load_edge(S, C, source, COLUMNS, KEY_BYTES, work, (start, entries, seen_from), turn, stage)
