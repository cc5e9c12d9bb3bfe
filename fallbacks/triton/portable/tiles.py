"""Launch settings of the portable kernels, by rules of shape. Nothing is tuned while serving."""

from collections.abc import Iterator
from dataclasses import replace

from attn_hal.fallbacks.triton.common.arguments import Tile
from attn_hal.fallbacks.triton.config import in_one_split, padded, score_spans
from attn_hal.fallbacks.triton.target import Target
from attn_hal.hal.ops import SPARSE_OPS, Feature, Signature

FEW_ROWS = 16


def _width(signature: Signature) -> int:
    """Columns that a key takes in a tile."""
    _, head, tail = score_spans(signature)
    return head + tail + padded(signature.dim_v)


def least_shared_memory(signature: Signature) -> int:
    """An upper bound for the smallest tile: 16 queries, and 16 keys laid out once for each product."""
    return 3 * 16 * 2 * _width(signature)


def _fitted(tile: Tile, signature: Signature, target: Target) -> Tile:
    """The first setting likely to fit, so that few compiles are wasted on finding one."""
    if target.backend == "hip":
        tile = replace(tile, stages=min(tile.stages, 2))  # The pipeliner keeps its stages in registers.
        if target.warp_size == 64:  # A wave is two warps wide.
            tile = replace(tile, warps=max(tile.warps // 2, min(tile.warps, 4)))
        else:  # Radeon, whose registers hold no more than this without spilling in decode.
            tile = replace(tile, block_n=16, stages=1, warps=8 if _width(signature) > 512 else max(tile.warps, 4))
    elif target.backend == "xpu":
        # Sub-groups are half a warp wide, and each holds fewer accumulators.
        tile = replace(tile, warps=min(tile.warps * 2, 16), stages=min(tile.stages, 2))
    element = 1 if Feature.FP8_KV in signature.features else 2
    for smaller in shrinking(tile):
        buffered = max(smaller.stages - 1, 1) * smaller.block_n * element
        if (buffered + smaller.block_m) * _width(signature) <= target.shared_memory:
            break
    return smaller


def shrinking(tile: Tile) -> Iterator[Tile]:
    """The tile, then ever smaller ones, for a GPU with too little shared memory for it."""
    while True:
        yield tile
        if tile.stages > 3:
            tile = replace(tile, stages=3)
        elif tile.block_n > 32:
            tile = replace(tile, block_n=tile.block_n // 2)
        elif tile.stages > 2:
            tile = replace(tile, stages=2)
        elif tile.block_m > 16:
            tile = replace(tile, block_m=tile.block_m // 2, warps=min(tile.warps, 4))
        elif tile.block_n > 16:
            tile = replace(tile, block_n=16)
        elif tile.stages > 1:
            tile = replace(tile, stages=1)
        else:
            return


def few_rows_tile(signature: Signature, target: Target) -> Tile:
    """For the line, where memory sets the pace."""
    width = _width(signature)
    if signature.op in SPARSE_OPS:
        tile = Tile(FEW_ROWS, 32, 4, 3)
    elif Feature.FP8_KV in signature.features and width <= 256:
        tile = Tile(FEW_ROWS, 32, 1, 5, prefetch_pages=False, resident=8)
    else:
        tile = Tile(FEW_ROWS, 64, 4, 3)
    return _fitted(tile, signature, target)


def many_rows_tile(signature: Signature, target: Target) -> Tile:
    """For the line, with a large group or several query tokens."""
    dim_v = padded(signature.dim_v)
    tile = Tile(64, 64, 4, 3) if dim_v <= 128 else Tile(64, 32, 4 if dim_v <= 256 else 8, 3)
    return _fitted(tile, signature, target)


def prefill_tile(signature: Signature, target: Target) -> Tile:
    """For the queues. Under `num_splits=1` it decodes too."""
    if padded(signature.dim_v) > 256 or in_one_split(signature):
        return replace(many_rows_tile(signature, target), queued=True)
    return _fitted(Tile(128, 64, 8, 3, queued=True), signature, target)


def combine_tile(signature: Signature, deep: bool) -> Tile:
    """Deep suits a few sequences in many splits; otherwise many sequences have a few each."""
    dim_v = padded(signature.dim_v)
    if deep:
        return Tile(1, 128, 4, 1, columns=min(dim_v, 64), splits_across_threads=True)
    if Feature.BATCH_INVARIANT in signature.features:
        # That mode can't choose the deep kernel by the batch, so this one takes more splits at a time.
        return Tile(min(512 // dim_v, 4), 16, 4, 1, columns=dim_v)
    return Tile(2 if dim_v > 256 else 4, 8, 4, 1, columns=dim_v)
