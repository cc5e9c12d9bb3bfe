"""Cache formats in which a token is packed: values, scales and rotary columns of several types, in one row of bytes."""

from dataclasses import dataclass

import torch
from torch import Tensor

BYTE_DTYPES = (torch.uint8, torch.int8, torch.float8_e4m3fn)


@dataclass(frozen=True)
class CacheFormat:
    """A token is `latent` e4m3 values, (V too), a float32 scale for each `group` of them, and `rope` in bfloat16."""

    name: str  # FlashMLA's `kv_format`
    latent: int
    group: int
    rope: int

    @property
    def dim(self) -> int:
        return self.latent + self.rope

    @property
    def rope_offset(self) -> int:
        return self.latent + 4 * self.latent // self.group

    @property
    def token_bytes(self) -> int:
        return self.rope_offset + 2 * self.rope

    def encode(self, values: Tensor) -> Tensor:
        """(..., dim) values as (..., token_bytes) bytes. Each group is scaled so that its largest value fills e4m3."""
        groups = values[..., : self.latent].float().unflatten(-1, (-1, self.group))
        limit = torch.finfo(torch.float8_e4m3fn).max
        scales = (groups.abs().amax(-1) / limit).clamp_min(torch.finfo(torch.float32).tiny)
        latent = (groups / scales[..., None]).clamp(-limit, limit).flatten(-2).to(torch.float8_e4m3fn)
        parts = latent, scales, values[..., self.latent :].to(torch.bfloat16)
        return torch.cat([part.contiguous().view(torch.uint8) for part in parts], dim=-1)

    def decode(self, tokens: Tensor, dtype: torch.dtype) -> Tensor:
        """(..., token_bytes) bytes as (..., dim) values."""

        def part(start: int, end: int, stored: torch.dtype) -> Tensor:
            # A fresh copy, since a wider view needs an aligned start.
            return tokens.view(torch.uint8)[..., start:end].clone(memory_format=torch.contiguous_format).view(stored)

        groups = part(0, self.latent, torch.float8_e4m3fn).float().unflatten(-1, (-1, self.group))
        scales = part(self.latent, self.rope_offset, torch.float32)
        rope = part(self.rope_offset, self.token_bytes, torch.bfloat16)
        wide = torch.promote_types(dtype, torch.float32)
        return torch.cat([(groups.to(wide) * scales[..., None]).flatten(-2).to(dtype), rope.to(dtype)], dim=-1)


V32 = CacheFormat("V32", latent=512, group=128, rope=64)  # DeepSeek V3.2's token of 656 bytes
FORMATS = {each.name: each for each in (V32,)}


def format_of(cache: Tensor, dim: int) -> CacheFormat | None:
    """The format of a cache that serves heads of size `dim`. None if it holds plain values, or no known format."""
    if cache.dtype not in BYTE_DTYPES or (cache.shape[-1] == dim and cache.is_floating_point()):
        return None
    return next((each for each in FORMATS.values() if each.token_bytes == cache.shape[-1]), None)
