"""Gluon kernels for Hopper, and the shapes that each takes. Anything else falls to the portable kernel."""

import math
from dataclasses import replace
from typing import Any

import torch

from attn_hal.fallbacks.triton.common.arguments import Tile
from attn_hal.fallbacks.triton.config import padded, score_spans
from attn_hal.fallbacks.triton.sm90.decode import decode_attention
from attn_hal.fallbacks.triton.sm90.decode_cluster import decode_cluster_attention
from attn_hal.fallbacks.triton.sm90.mla import mla_attention
from attn_hal.fallbacks.triton.sm90.prefill import prefill_attention
from attn_hal.hal.request import FLASH_MLA_OPS, SPARSE_OPS
from attn_hal.hal.signature import Feature, Signature

Choice = tuple[Any, Tile] | None

# Of a multiprocessor's 228 KiB, what is left for tiles after each program's reserve, barriers and reductions.
_SHARED_MEMORY, _PER_PROGRAM = 228 << 10, 3 << 10


def _copies_in_16_bytes(signature: Signature) -> bool:
    element = signature.kv_dtype.itemsize
    return signature.aligned and signature.dim * element % 16 == 0 and signature.dim_v * element % 16 == 0


def _has_qv(signature: Signature) -> bool:
    return signature.op in FLASH_MLA_OPS or Feature.QV in signature.features


def _transposed_key_bytes(signature: Signature) -> int:
    """Shared memory for one key in the transposed products, or 0 where they can't take the signature."""
    _, head, tail = score_spans(signature)
    dim_v, element = padded(signature.dim_v), signature.kv_dtype.itemsize
    converts = element == 2 or signature.kv_dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
    wide_enough = dim_v * element >= 128 and head * element >= 32 and not 0 < tail * element < 32
    fits = signature.op not in SPARSE_OPS and _copies_in_16_bytes(signature) and converts and wide_enough
    return (head + tail + dim_v) * element * fits


def _transposed_stages(signature: Signature, keys: int, resident: int) -> int:
    _, head, tail = score_spans(signature)
    fixed = _PER_PROGRAM + 32 * (head + tail + padded(signature.dim_v) * _has_qv(signature) + keys)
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


def cluster_decode(signature: Signature) -> Choice:
    key_bytes = _transposed_key_bytes(signature)
    keys = 128 if key_bytes <= 512 else 64
    if key_bytes and _transposed_stages(signature, keys, 1) >= 1:
        return decode_cluster_attention, Tile(16, keys, 4, 1, registers=128 if key_bytes <= 256 else None)
    return None


def many_rows(signature: Signature) -> Choice:
    _, head, tail = score_spans(signature)
    if _copies_in_16_bytes(signature) and _has_qv(signature) and (head, tail, signature.dim_v) == (64, 0, 512):
        return mla_attention, Tile(64, 64, 4, 2, registers=168, resident=1)
    return None


def prefill(signature: Signature) -> Choice:
    if _has_qv(signature):
        choice = many_rows(signature)
        return choice and (choice[0], Tile(64, 64, 4, 2, splits=False, persistent=True, registers=168, resident=1))
    _, head, tail = score_spans(signature)
    dim, dim_v = head + tail, padded(signature.dim_v)
    if not _copies_in_16_bytes(signature) or signature.kv_dtype.itemsize != 2 or dim > 256 or not 32 <= dim_v <= 256:
        return None
    keys = 128 if dim <= 192 and dim_v <= 128 else 64
    run = math.gcd(signature.page_size or keys, keys)
    tma_keys = run if run >= 16 and not (signature.page_size and Feature.LEFTPAD in signature.features) else 0
    # A third stage hides the page lookups. Per-thread copies would rather have that memory as L1 cache.
    stages = 3 if signature.page_size and tma_keys and max(dim, dim_v) <= 128 else 2
    # With small heads the softmax sets the pace, and there are registers for a third consumer.
    rows, registers = (192, 128) if tma_keys and dim_v <= 64 and dim <= 128 else (128, 168)
    tile = Tile(rows, keys, 4, stages, splits=False, persistent=True, registers=registers, resident=1)
    return prefill_attention, replace(tile, tma_keys=tma_keys)
