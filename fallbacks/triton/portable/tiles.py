"""Launch settings of the portable kernels, by rules of shape. Nothing is tuned while serving."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from attn_hal.fallbacks.triton.common.arguments import Tile
from attn_hal.fallbacks.triton.config import has_qv, in_one_split, padded, score_spans
from attn_hal.fallbacks.triton.target import Target
from attn_hal.hal.ops import Feature, Signature

FEW_ROWS, SOME_ROWS = 16, 32
# Given no limit, ptxas may spill a few registers to fit one more program on an SM.
_ALL_REGISTERS = 255


def _width(signature: Signature) -> int:
    """Columns that a key takes in a tile."""
    _, head, tail = score_spans(signature)
    return head + tail + padded(signature.dim_v)


def least_shared_memory(signature: Signature) -> int:
    """An upper bound for the smallest tile: 16 queries, and 16 keys laid out once for each product."""
    return 3 * 16 * 2 * _width(signature)


def _has_tensor_memory(target: Target) -> bool:
    return target.backend == "cuda" and 100 <= target.arch < 120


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
    elif not target.is_hopper:
        tile = replace(tile, registers=_ALL_REGISTERS)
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


def _in_pairs(signature: Signature) -> bool:
    plain_fp8 = Feature.FP8_KV in signature.features and Feature.PACKED_FP8_KV not in signature.features
    return plain_fp8 and signature.aligned and signature.dim_v % 32 == 0


def _wide_tile(signature: Signature, target: Target, many_rows: bool) -> Tile:
    """For a V of more than 256 columns, as in MLA. No warp has the registers for whole rows of it."""
    if target.backend == "hip":  # q stays in registers there, so each wave gets only some of its rows or columns.
        if target.warp_size == 32:
            waves = 16 if target.arch.startswith("gfx11") else 8  # RDNA 3 holds each operand twice.
            return Tile(FEW_ROWS, 16, waves, 1, slices=waves)
        return Tile(64, 16, 4, 1, columns=128) if many_rows else Tile(FEW_ROWS, 32, 4, 2, slices=4)
    bytewise, pairs = signature.kv_dtype.itemsize == 1, _in_pairs(signature)
    if many_rows and target.is_hopper:
        # Triton can't pipeline a V that only the last branch uses.
        stages = 2 if has_qv(signature) and not bytewise else 1
        return Tile(64, 64, 8, stages, columns=128, split_scores=True, late_sums=True)
    # Warps share the keys of a product that has more of them than rows. Bytes are widened on their way from memory.
    stages = 1 if bytewise and not pairs else 3
    if many_rows and target.shared_memory > 128 << 10 and not _has_tensor_memory(target):  # There it would spill.
        tile = Tile(32, 64, 8, stages, columns=128) if bytewise else Tile(32, 64, 8, 2, columns=64)
    elif pairs and target.is_hopper:
        tile = Tile(FEW_ROWS, 64, 4, stages, columns=256, late_sums=True)
    else:
        tile = Tile(FEW_ROWS, 32, 4, stages, columns=128, late_sums=True)
    return _fitted(replace(tile, pairs=pairs, registers=_ALL_REGISTERS), signature, target)


def few_rows_tile(signature: Signature, target: Target) -> Tile:
    """For the line, where memory sets the pace."""
    if padded(signature.dim_v) > 256:
        return _wide_tile(signature, target, many_rows=False)
    tile = Tile(FEW_ROWS, 64, 4, 3)
    if _in_pairs(signature):
        cheap = signature.kv_dtype == torch.float8_e4m3fn and target.converts_e4m3fn and _width(signature) <= 256
        tile = replace(tile, warps=2 if cheap else 4, resident=8, pairs=True, late_sums=True)
    return _fitted(tile, signature, target)


def many_rows_tile(signature: Signature, target: Target) -> Tile:
    """For the line, with a large group or several query tokens."""
    dim_v = padded(signature.dim_v)
    if dim_v > 256:
        return _wide_tile(signature, target, many_rows=True)
    return _fitted(Tile(64, 64 if dim_v <= 128 else 32, 4, 3), signature, target)


def prefill_tile(signature: Signature, target: Target) -> Tile:
    """For the queues. Under `num_splits=1` it decodes too."""
    if padded(signature.dim_v) > 256 or in_one_split(signature):
        return replace(many_rows_tile(signature, target), queued=True)
    fixed_max = signature.kv_dtype == torch.bfloat16 and Feature.BATCH_INVARIANT not in signature.features
    fixed_max &= not _has_tensor_memory(target)  # Triton 3.6 can't compile it there.
    tile = Tile(128, 64, 8, 3, queued=True, fixed_max=fixed_max)
    if fixed_max and target.is_hopper and _width(signature) <= 256:
        # Two programs on an SM overlap one's softmax with the other's products.
        tile = replace(tile, block_n=32 if padded(signature.dim_v) > 64 else 64, registers=128)
    return _fitted(tile, signature, target)


def combine_tile(signature: Signature, deep: bool) -> Tile:
    """Deep suits a few sequences in many splits; otherwise many sequences have a few each."""
    dim_v = padded(signature.dim_v)
    if deep:
        splits, warps, columns = (128, 4, 64) if dim_v > 256 else (64, 1, min(dim_v, 32))
        return Tile(1, splits, warps, 1, columns=columns, splits_across_threads=True)
    if Feature.BATCH_INVARIANT in signature.features:
        # That mode can't choose the deep kernel by the batch, so this one takes more splits at a time.
        return Tile(min(512 // dim_v, 4), 16, 4, 1, columns=dim_v)
    return Tile(1 if dim_v > 256 else 4, 8, 4, 1, columns=dim_v)
