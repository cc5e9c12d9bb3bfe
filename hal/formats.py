"""Cache formats in which a token is packed: values, scales and rotary columns of several types, in one row of bytes."""

import functools
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

BYTE_DTYPES = (torch.uint8, torch.int8, torch.float8_e4m3fn)
_E4M3 = torch.float8_e4m3fn
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_LARGEST = {"e4m3": torch.finfo(_E4M3).max, "e2m1": _E2M1[-1]}


@dataclass(frozen=True)
class CacheFormat:
    """A token is `latent` narrow values, a scale for each `group` of them, and `rope` unscaled values."""

    name: str  # FlashMLA's `kv_format`
    latent: int
    group: int
    rope: int = 0
    value_type: Literal["e4m3", "e2m1"] = "e4m3"  # Of two e2m1 values in a byte, the first is the low nibble.
    scale_type: Literal["float32", "e8m0", "e4m3"] = "float32"
    rope_dtype: torch.dtype = torch.bfloat16
    scales_last: bool = True  # Otherwise they lie between the values and the rotary columns.
    padding: int = 0  # bytes after the scales
    # If not 0, a page is split: every token's data, then every token's scales. Writers pad it to a multiple of this.
    page_multiple: int = 0
    least_scale: float = torch.finfo(torch.float32).tiny  # that a writer uses

    @property
    def dim(self) -> int:
        return self.latent + self.rope

    @property
    def value_bytes(self) -> int:
        return self.latent // 2 if self.value_type == "e2m1" else self.latent

    @property
    def scale_bytes(self) -> int:
        return self.latent // self.group * (4 if self.scale_type == "float32" else 1) + self.padding

    @property
    def data_bytes(self) -> int:
        return self.value_bytes + self.rope * self.rope_dtype.itemsize

    @property
    def scale_offset(self) -> int:
        return self.data_bytes if self.scales_last else self.value_bytes

    @property
    def rope_offset(self) -> int:
        return self.value_bytes + (0 if self.scales_last else self.scale_bytes)

    @property
    def token_bytes(self) -> int:
        return self.data_bytes + self.scale_bytes

    def steps(self, cache: Tensor) -> tuple[int, int, int]:
        """Within a page, in bytes: from one token's data to the next, to the first scales, and on to the next."""
        if self.page_multiple:
            return self.data_bytes, cache.shape[1] * self.data_bytes, self.scale_bytes
        return cache.stride(1), self.scale_offset, cache.stride(1)

    def tokens_at(self, cache: Tensor, pages: Tensor, offsets: Tensor) -> Tensor:
        """Some tokens of a (pages, P, 1, token_bytes) cache, each as one row of bytes."""
        raw, (count, size) = cache.view(torch.uint8), cache.shape[:2]
        if not self.page_multiple:
            return raw[pages, offsets, 0]
        parts = raw.flatten(1).split([size * self.data_bytes, size * self.scale_bytes], dim=1)
        return torch.cat([part.view(count, size, -1)[pages, offsets] for part in parts], dim=-1)

    def pack(self, values: Tensor) -> Tensor:
        """Values as a cache. Where pages are split, they must be (pages, P, 1, dim)."""
        tokens = self.encode(values)
        if not self.page_multiple:
            return tokens
        used = torch.cat([part.flatten(1) for part in tokens.split([self.data_bytes, self.scale_bytes], -1)], dim=1)
        padded = torch.nn.functional.pad(used, (0, -used.shape[1] % self.page_multiple))
        return padded[:, : used.shape[1]].view(tokens.shape)

    def unpack(self, cache: Tensor, dtype: torch.dtype) -> Tensor:
        if self.page_multiple:
            pages, offsets = (torch.arange(size, device=cache.device) for size in cache.shape[:2])
            cache = self.tokens_at(cache, pages[:, None], offsets)[:, :, None] if cache.numel() else cache
        return self.decode(cache, dtype)

    def encode(self, values: Tensor) -> Tensor:
        """(..., dim) values as (..., token_bytes) bytes. Each group is scaled so that its largest value just fits."""
        groups, limit = values[..., : self.latent].float().unflatten(-1, (-1, self.group)), _LARGEST[self.value_type]
        stored = scales = (groups.abs().amax(-1) / limit).clamp_min(self.least_scale)
        if self.scale_type == "e8m0":  # The power of two at or above.
            stored = ((scales.view(torch.int32) + 0x7FFFFF) >> 23).clamp(max=254).to(torch.uint8)
        elif self.scale_type == "e4m3":
            stored = _to_e4m3(scales)
        scaled = (groups / self._scales(_viewed(stored, torch.uint8))[..., None]).flatten(-2)
        codes, rope = _to_e2m1(scaled) if self.value_type == "e2m1" else _to_e4m3(scaled), values[..., self.latent :]
        rope = _to_e4m3(rope) if self.rope_dtype == _E4M3 else rope.to(self.rope_dtype)
        parts = [codes, stored, codes.new_zeros((*codes.shape[:-1], self.padding))]
        if self.rope:
            parts.insert(1 if self.scales_last else 3, rope)
        return torch.cat([_viewed(part, torch.uint8) for part in parts], dim=-1)

    def decode(self, tokens: Tensor, dtype: torch.dtype) -> Tensor:
        """(..., token_bytes) bytes as (..., dim) values."""
        raw, wide = tokens.view(torch.uint8), torch.promote_types(dtype, torch.float32)
        codes = raw[..., : self.value_bytes]
        values = _from_e2m1(codes) if self.value_type == "e2m1" else codes.view(_E4M3).float()
        scales = self._scales(raw.narrow(-1, self.scale_offset, self.scale_bytes - self.padding))
        latent = (values.unflatten(-1, (-1, self.group)).to(wide) * scales[..., None]).flatten(-2).to(dtype)
        if not self.rope:
            return latent
        rope = _viewed(raw.narrow(-1, self.rope_offset, self.data_bytes - self.value_bytes), self.rope_dtype)
        return torch.cat([latent, rope.to(dtype)], dim=-1)

    def _scales(self, raw: Tensor) -> Tensor:
        if self.scale_type != "e8m0":
            return _viewed(raw, torch.float32 if self.scale_type == "float32" else _E4M3).float()
        # The least is 2**-127, which is subnormal, and the greatest is NaN.
        return (raw.int() << 23 | ((raw == 0) | (raw == 255)).int() << 22).view(torch.float32)


def _viewed(raw: Tensor, dtype: torch.dtype) -> Tensor:
    """A fresh copy, since a view of another width needs an aligned start and plain strides."""
    return raw.clone(memory_format=torch.contiguous_format).view(dtype)


def _to_e4m3(values: Tensor) -> Tensor:
    return values.clamp(-_LARGEST["e4m3"], _LARGEST["e4m3"]).to(_E4M3)


def _to_e2m1(values: Tensor) -> Tensor:
    """To nearest even, two in a byte. The magnitudes step by a half up to 2, by 1 up to 4, and then by 2."""
    size = values.abs().clamp(max=_E2M1[-1])
    codes = torch.minimum(size * 2, torch.minimum(size + 2, size / 2 + 4)).round().to(torch.uint8)
    codes |= values.signbit().to(torch.uint8) << 3
    return codes[..., ::2] | codes[..., 1::2] << 4


def _from_e2m1(codes: Tensor) -> Tensor:
    table = torch.tensor([*_E2M1, *(-size for size in _E2M1)], dtype=torch.float32, device=codes.device)
    return table[torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2).long()]


LATENT_DIM_V = 512  # V is this many first columns of a token, in every format below.
V32 = CacheFormat("V32", latent=512, group=128, rope=64, scales_last=False)
V32_NO_ROPE = CacheFormat("V32_NO_ROPE", latent=512, group=128)
V4 = CacheFormat("V4", latent=448, group=64, rope=64, scale_type="e8m0", padding=1, page_multiple=576, least_scale=1e-4)
V41 = CacheFormat("V41", latent=512, group=32, scale_type="e8m0", least_scale=1e-4)
V41_FP4 = CacheFormat("V41_FP4", latent=512, group=16, value_type="e2m1", scale_type="e4m3", least_scale=2**-9)
NVFP4 = replace(V41_FP4, name="nvfp4_ds_mla", rope=64, rope_dtype=_E4M3)
# Where two have one width, the first is meant unless the other is named.
FORMATS = {each.name: each for each in (V32, V4, V41, V41_FP4, V32_NO_ROPE, NVFP4)}
LEGACY = {each: replace(each, page_multiple=each.data_bytes) for each in (V41, V41_FP4)}


def format_of(cache: Tensor, dim: int, name: str | None = None, legacy: bool = False) -> CacheFormat | None:
    """The format of a cache that serves heads of size `dim`. None if it holds plain values, or no known format."""
    if cache.dtype not in BYTE_DTYPES or (cache.shape[-1] == dim and cache.is_floating_point()):
        return None
    for each in (FORMATS.get(name or ""), *FORMATS.values()):
        if each is not None and each.token_bytes == cache.shape[-1]:
            return LEGACY.get(each, each) if legacy else each
    return None


@functools.cache
def index_format(dim: int, fp4: bool = False) -> CacheFormat:
    """The indexer's keys: e4m3 with one float32 scale, or MXFP4."""
    plain = CacheFormat("index", latent=dim, group=dim, page_multiple=4, least_scale=1e-4 / _LARGEST["e4m3"])
    return replace(plain, group=32, value_type="e2m1", scale_type="e8m0") if fp4 else plain
