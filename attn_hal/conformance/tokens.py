"""Packed cache tokens, for the oracle and the cases. It restates each layout, and shares no code with hal/formats."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attn_hal.conformance.call import Source

# Each run of a token's bytes: what it is, its type, and how many numbers it holds.
Layout = Sequence[tuple[str, str, int]]
LAYOUTS: dict[str, Layout] = {
    "V32": [("values", "e4m3", 512), ("scales", "float32", 4), ("rope", "bfloat16", 64)],
    "V4": [("values", "e4m3", 448), ("rope", "bfloat16", 64), ("scales", "e8m0", 7), ("padding", "e8m0", 1)],
    "V41": [("values", "e4m3", 512), ("scales", "e8m0", 16)],
    "V41_FP4": [("values", "e2m1", 512), ("scales", "e4m3", 32)],
    "V32_NO_ROPE": [("values", "e4m3", 512), ("scales", "float32", 4)],
    "nvfp4_ds_mla": [("values", "e2m1", 512), ("rope", "e4m3", 64), ("scales", "e4m3", 32)],
}
MXFP4: Layout = [("values", "e2m1", 128), ("scales", "e8m0", 4)]
_BITS = {"e2m1": 4, "e4m3": 8, "e8m0": 8, "bfloat16": 16, "float32": 32}
_DTYPES = {"e4m3": torch.float8_e4m3fn, "bfloat16": torch.bfloat16, "float32": torch.float32}


def fp8_index(dim: int) -> Layout:
    return [("values", "e4m3", dim), ("scales", "float32", 1)]


def name_of(cache: Tensor, named: str | None) -> str | None:
    """None for a cache of plain values."""
    names = [name for name, layout in LAYOUTS.items() if sum(_widths(layout)) == cache.shape[-1]]
    return None if cache.element_size() > 1 or not names else named if named in names else names[0]


def is_split(name: str, legacy: bool) -> bool:
    return name == "V4" or (legacy and name.startswith("V41"))


def decode(tokens: Tensor, layout: Layout) -> Tensor:
    """Rows of bytes as float64 values."""
    runs = zip(layout, tokens.view(torch.uint8).split(_widths(layout), -1), strict=True)
    parts = {role: _numbers(raw, kind) for (role, kind, _), raw in runs}
    values, scales = parts["values"], parts["scales"]
    scaled = values * scales.repeat_interleave(values.shape[-1] // scales.shape[-1], -1)
    return torch.cat([scaled, parts["rope"]], -1) if "rope" in parts else scaled


def draw(source: Source, layout: Layout, *shape: int) -> Tensor:
    """Rows of bytes whose values are about 1 in size."""
    parts, typical_scale = [], 0.25 if layout[0][1] == "e2m1" else 1
    for role, kind, count in layout:
        if kind == "e2m1":
            part = source.integers(0, 256, *shape, count // 2).to(torch.uint8)
        elif kind == "e8m0":
            part = source.integers(125, 129 if typical_scale == 1 else 127, *shape, count).to(torch.uint8)
        else:
            normal = source.normal(*shape, count)
            part = ((normal * 0.3).exp() * typical_scale if role == "scales" else normal).to(_DTYPES[kind])
        parts.append(part.clone(memory_format=torch.contiguous_format).view(torch.uint8))
    return torch.cat(parts, -1)


def split_pages(tokens: Tensor, layout: Layout, source: Source) -> Tensor:
    """(pages, P, 1, W) rows as a cache on the device whose pages hold all their data, and then all their scales."""
    pages = torch.cat([part.flatten(1) for part in tokens.split(_halves(layout), -1)], 1)
    padding = -pages.shape[1] % 576 if layout == LAYOUTS["V4"] else 0
    before, after = {"fused": (16, 48), "unaligned": (4, 8)}.get(source.layout, (0, padding))
    padded = torch.nn.functional.pad(pages, (before, after), value=255).to(source.device)
    return padded[:, before : before + pages.shape[1]].view(tokens.shape)


def join_pages(cache: Tensor, layout: Layout) -> Tensor:
    """The opposite."""
    (pages, size), halves = cache.shape[:2], _halves(layout)
    parts = cache.view(torch.uint8).flatten(1).split([size * half for half in halves], 1)
    return torch.cat([part.reshape(pages, size, 1, half) for part, half in zip(parts, halves, strict=True)], -1)


def _widths(layout: Layout) -> list[int]:
    return [_BITS[kind] * count // 8 for _, kind, count in layout]


def _halves(layout: Layout) -> list[int]:
    widths, data = _widths(layout), [role for role, _, _ in layout].index("scales")
    return [sum(widths[:data]), sum(widths[data:])]


def _numbers(raw: Tensor, kind: str) -> Tensor:
    if kind == "e8m0":
        return torch.exp2(raw.double() - 127).masked_fill(raw == 255, torch.nan)
    if kind == "e2m1":
        nibbles = torch.stack([raw % 16, raw // 16], -1).flatten(-2).double()
        exponent, fraction = nibbles % 8 // 2, nibbles % 2 / 2
        return torch.where(exponent == 0, fraction, (1 + fraction) * torch.exp2(exponent - 1)) * (1 - nibbles // 8 * 2)
    return raw.clone(memory_format=torch.contiguous_format).view(_DTYPES[kind]).double()
