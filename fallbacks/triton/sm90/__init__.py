"""Gluon kernels for Hopper, and the calls that each takes. Anything else falls to the portable kernel."""

import math
from dataclasses import replace
from typing import Any

import torch

from attn_hal.fallbacks.reference import gathering
from attn_hal.fallbacks.triton import features
from attn_hal.fallbacks.triton.common.arguments import Tile
from attn_hal.fallbacks.triton.config import has_qv, padded, score_spans
from attn_hal.fallbacks.triton.portable.tiles import SOME_ROWS
from attn_hal.fallbacks.triton.sm90.decode import decode_attention
from attn_hal.fallbacks.triton.sm90.decode_cluster import decode_cluster_attention
from attn_hal.fallbacks.triton.sm90.logits import hopper_logits as hopper_logits
from attn_hal.fallbacks.triton.sm90.mla import mla_attention
from attn_hal.fallbacks.triton.sm90.mla_cluster import mla_cluster_attention
from attn_hal.fallbacks.triton.sm90.prefill import prefill_attention
from attn_hal.fallbacks.triton.sm90.topk import hopper_topk as hopper_topk
from attn_hal.hal.ops import SPARSE_OPS, Feature, Signature

Choice = tuple[Any, Tile] | None

# Of a multiprocessor's 228 KiB, what is left for tiles after each program's reserve, barriers and reductions.
_SHARED_MEMORY, _PER_PROGRAM = 228 << 10, 3 << 10
_FP8_IN_HARDWARE = (torch.float8_e4m3fn, torch.float8_e5m2)


def _copies_in_16_bytes(signature: Signature) -> bool:
    element = signature.kv_dtype.itemsize
    return signature.aligned and signature.dim * element % 16 == 0 and signature.dim_v * element % 16 == 0


def _transposed_key_bytes(signature: Signature) -> int:
    """Shared memory for one key in the transposed products, or 0 where they can't take the signature."""
    _, head, tail = score_spans(signature)
    dim_v, element = padded(signature.dim_v), signature.kv_dtype.itemsize
    converts = element == 2 or signature.kv_dtype in _FP8_IN_HARDWARE
    wide_enough = dim_v * element >= 128 and head * element >= 32 and not 0 < tail * element < 32
    fits = signature.op not in SPARSE_OPS and _copies_in_16_bytes(signature) and converts and wide_enough
    return (head + tail + dim_v) * element * (fits and signature.features <= features.SM90_DECODE)


def _transposed_stages(signature: Signature, keys: int, resident: int) -> int:
    _, head, tail = score_spans(signature)
    fixed = _PER_PROGRAM + 32 * (head + tail + padded(signature.dim_v) * has_qv(signature) + keys)
    return (_SHARED_MEMORY // resident - fixed) // (keys * _transposed_key_bytes(signature))


def few_rows(signature: Signature) -> Choice:
    if signature.op in SPARSE_OPS:
        return many_rows(signature)
    if key_bytes := _transposed_key_bytes(signature):
        keys = 128 if key_bytes <= 256 else 64
        for resident, registers in ((2, 128), (1, 160)):
            if (stages := min(_transposed_stages(signature, keys, resident), 4)) >= 2:
                return decode_attention, Tile(16, keys, 4, stages, registers=registers, resident=resident)
    return None


def some_rows(signature: Signature) -> Choice:
    """Up to twice as many rows on an FP8 cache, which the prefill kernel would widen through shared memory."""
    key_bytes, rows = _transposed_key_bytes(signature), SOME_ROWS
    if signature.kv_dtype.itemsize > 1 or not 0 < key_bytes <= 256 or signature.heads > rows * signature.kv_heads:
        return None
    keys = 128 if signature.q_dtype == signature.kv_dtype else 64  # Widening K too leaves no registers for more.
    return decode_attention, Tile(rows, keys, 4, 256 // keys, registers=128, resident=2)


def cluster_decode(signature: Signature) -> Choice:
    if Feature.V4_KV in signature.features:
        return mla_cluster_attention, Tile(min(padded(signature.heads), 32), 128, 8, 1, resident=1)
    key_bytes = _transposed_key_bytes(signature)
    keys = 128 if key_bytes <= 512 else 64
    if key_bytes and _transposed_stages(signature, keys, 1) >= 1:
        return decode_cluster_attention, Tile(16, keys, 4, 1, registers=128 if key_bytes <= 256 else None)
    return None


def _takes_v4(signature: Signature) -> bool:
    return Feature.V4_KV in signature.features and signature.q_dtype == torch.bfloat16 and not signature.empty


def many_rows(signature: Signature) -> Choice:
    _, head, tail = score_spans(signature)
    if not (signature.features <= features.SM90_MLA and _copies_in_16_bytes(signature) and signature.dim_v == 512):
        return None
    if signature.features & gathering.FEATURES and not _takes_v4(signature):
        return None
    if has_qv(signature) and head in (0, 64) and not tail:
        same_fp8 = signature.q_dtype == signature.kv_dtype and signature.kv_dtype in _FP8_IN_HARDWARE
        fp8_scores = same_fp8 and Feature.FP8_KV in signature.features
        return mla_attention, Tile(64, 64, 4, 2 + fp8_scores, registers=168, resident=1, fp8_scores=fp8_scores)
    if not has_qv(signature) and (head, tail) == (512, 0) and signature.kv_dtype.itemsize == 2:
        return mla_attention, Tile(64, 32, 4, 2, registers=168, resident=1)
    return None


def on_line(signature: Signature) -> Choice:
    return many_rows(signature) or _in_groups_of_rows(signature, queued=False)


def prefill(signature: Signature) -> Choice:
    if choice := many_rows(signature):
        return choice[0], replace(choice[1], queued=True)
    return _in_groups_of_rows(signature, queued=True)


def short_tiles(signature: Signature) -> Choice:
    """With few keys, fetching instructions sets the pace. Programs of one consumer each all run the same ones."""
    choice, (dim, dim_v) = _in_groups_of_rows(signature, queued=True), _widths(signature)
    if not choice or signature.kv_dtype.itemsize == 1 or max(dim, dim_v) > 128:
        return None
    tile = replace(choice[1], block_m=64, block_n=64, stages=2, query_stages=2)
    tile = replace(tile, tma_keys=_tma_keys(signature, 64), registers=128, producer_registers=88, resident=2)
    if max(dim, dim_v) <= 64 and tile.tma_keys:
        tile = replace(tile, registers=80, producer_registers=40, resident=3)
    return prefill_attention, tile


def _widths(signature: Signature) -> tuple[int, int]:
    return sum(score_spans(signature)[1:]), padded(signature.dim_v)


def _tma_keys(signature: Signature, block_n: int) -> int:
    run = math.gcd(signature.page_size or block_n, block_n)
    return run if run >= 16 and not (signature.page_size and Feature.LEFTPAD in signature.features) else 0


def _in_groups_of_rows(signature: Signature, queued: bool) -> Choice:
    dim, dim_v = _widths(signature)
    takes = signature.features <= features.SM90_PREFILL and not has_qv(signature) and _copies_in_16_bytes(signature)
    if not takes or signature.op in SPARSE_OPS or dim > 256 or not 32 <= dim_v <= 256:
        return None
    tile = Tile(128, 128, 4, 2, queued=queued, row_grain=64, registers=168, producer_registers=72, resident=1)
    if signature.kv_dtype.itemsize == 1:
        return _prefill_on_fp8(signature, tile)
    small = max(dim, dim_v) <= 128
    if queued and small and dim_v <= 64 and (run := _tma_keys(signature, 64)):
        # With small heads the softmax sets the pace. Short blocks leave registers for a third consumer.
        tile = replace(tile, block_m=192, block_n=64, stages=4, tma_keys=run, registers=128, producer_registers=32)
        return prefill_attention, tile
    # Models with small heads have short windows, of which a long block is mostly masked.
    short_window = max(dim, dim_v) <= 64 and Feature.WINDOW in signature.features
    keys = 128 if dim <= 192 and dim_v <= 128 and not short_window else 64
    run = _tma_keys(signature, keys)
    # A third stage hides the page lookups.
    deeper = (signature.page_size and small) if queued else short_window
    return prefill_attention, replace(tile, block_n=keys, tma_keys=run, stages=3 if run and deeper else 2)


def _prefill_on_fp8(signature: Signature, tile: Tile) -> Choice:
    _, dim, tail = score_spans(signature)
    dim_v, wide_q = padded(signature.dim_v), signature.q_dtype.itemsize == 2
    same_type = wide_q or signature.q_dtype == signature.kv_dtype
    if signature.kv_dtype not in _FP8_IN_HARDWARE or not same_type or tail or min(dim, dim_v) < 64:
        return None
    keys = 128 if max(dim, dim_v) <= 128 else 32 if wide_q else 64
    return prefill_attention, replace(tile, block_n=keys)
