"""Gluon kernels for Hopper, and the shapes that each takes. Anything else falls to the portable kernel."""

from typing import Any

import torch

from attn_hal.fallbacks.triton.facts import padded, score_spans
from attn_hal.fallbacks.triton.hopper.latent import latent_attention
from attn_hal.fallbacks.triton.hopper.narrow import narrow_attention
from attn_hal.fallbacks.triton.hopper.prefill import prefill_attention
from attn_hal.fallbacks.triton.kernels.arguments import Tile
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


def few_rows(signature: Signature) -> Choice:
    if signature.op in SPARSE_OPS:
        return many_rows(signature)
    _, head, tail = score_spans(signature)
    dim_v, element = padded(signature.dim_v), signature.kv_dtype.itemsize
    converts = element == 2 or signature.kv_dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
    if not (_copies_in_16_bytes(signature) and converts and dim_v * element >= 128):
        return None
    if head * element < 32 or 0 < tail * element < 32:
        return None
    key_bytes = (head + tail + dim_v) * element
    keys = 128 if key_bytes <= 256 else 64
    fixed = _PER_PROGRAM + 32 * (head + tail + dim_v * _has_qv(signature) + keys)
    for resident in (2, 1):
        stages = min((_SHARED_MEMORY // resident - fixed) // (keys * key_bytes), 4)
        if stages >= 2:
            return narrow_attention, Tile(
                16, keys, 4, stages, registers=128 if resident == 2 else 160, resident=resident
            )
    return None


def many_rows(signature: Signature) -> Choice:
    _, head, tail = score_spans(signature)
    if _copies_in_16_bytes(signature) and _has_qv(signature) and (head, tail, signature.dim_v) == (64, 0, 512):
        return latent_attention, Tile(64, 64, 4, 2, registers=168, resident=1)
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
    stages = min((_SHARED_MEMORY - _PER_PROGRAM - 256 * dim) // (2 * keys * (dim + dim_v)), 3)
    return prefill_attention, Tile(128, keys, 4, stages, splits=False, persistent=True, registers=168, resident=1)
