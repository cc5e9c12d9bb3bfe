"""The 656-byte token of FlashMLA's sparse FP8 cache, to and from plain values."""

import torch
from torch import Tensor

from attn_hal.hal.request import (
    FLOAT_DTYPES,
    PACKED_LATENT,
    PACKED_ROPE,
    PACKED_ROPE_OFFSET,
    PACKED_SCALE_GROUP,
    PACKED_TOKEN_BYTES,
)


def _require(name: str, tensor: object, width: int, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is of type {type(tensor).__name__}, expected a tensor")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {tensor.dtype}, expected {' or '.join(map(str, dtypes))}")
    if tensor.shape[-1:] != (width,):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, expected (..., {width})")


def pack_fp8_cache(kv: Tensor) -> Tensor:
    """(..., 576) values as (..., 656) bytes. Each 128 latent values are scaled so that the largest fills e4m3."""
    _require("kv", kv, PACKED_LATENT + PACKED_ROPE, FLOAT_DTYPES)
    groups = kv[..., :PACKED_LATENT].float().unflatten(-1, (-1, PACKED_SCALE_GROUP))
    limit = torch.finfo(torch.float8_e4m3fn).max
    scales = (groups.abs().amax(-1) / limit).clamp_min(torch.finfo(torch.float32).tiny)
    latent = (groups / scales[..., None]).clamp(-limit, limit).flatten(-2).to(torch.float8_e4m3fn)
    parts = latent, scales, kv[..., PACKED_LATENT:].to(torch.bfloat16)
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], dim=-1)


def unpack_fp8_cache(packed: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """(..., 656) bytes as (..., 576) values of `dtype`."""
    _require("packed", packed, PACKED_TOKEN_BYTES, (torch.uint8, torch.int8, torch.float8_e4m3fn))
    raw = packed.view(torch.uint8)

    def field(start: int, end: int, stored: torch.dtype) -> Tensor:
        # A fresh copy, since a wider view needs an aligned start.
        return raw[..., start:end].clone(memory_format=torch.contiguous_format).view(stored)

    groups = field(0, PACKED_LATENT, torch.float8_e4m3fn).float().unflatten(-1, (-1, PACKED_SCALE_GROUP))
    scales = field(PACKED_LATENT, PACKED_ROPE_OFFSET, torch.float32)
    rope = field(PACKED_ROPE_OFFSET, PACKED_TOKEN_BYTES, torch.bfloat16)
    wide = torch.promote_types(dtype, torch.float32)
    return torch.cat([(groups.to(wide) * scales[..., None]).flatten(-2).to(dtype), rope.to(dtype)], dim=-1)
