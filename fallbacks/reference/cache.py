"""Reads and writes chosen tokens of a cache, which is never copied or converted as a whole."""

from contextlib import nullcontext

import torch
from torch import Tensor

from attn_hal.hal.ops import Request
from attn_hal.hal.tensors import FP8_DTYPES, table_entries

# Indices into a cache's first two dimensions, of one shape.
Slots = tuple[Tensor, Tensor]


def locate(request: Request, rows: Tensor, positions: Tensor) -> Slots:
    """The slots of these positions in these rows of the page table, or of the cache where there is none."""
    if request.page_table is None:
        return rows.expand_as(positions), positions
    page_size = request.cache.shape[1]
    return table_entries(request.page_table, rows, positions // page_size).long(), positions % page_size


def gather(cache: Tensor, slots: Slots) -> Tensor:
    """A copy of some tokens, (*slots, heads, dim), in the cache's dtype."""
    paged = raw(cache if cache.dim() == 4 else cache[None])
    pages, offsets = slots
    if paged.shape[0] == 1 or paged.shape[1] == 1 or paged.stride(0) == paged.shape[1] * paged.stride(1):
        # Several times faster than indexing, but flattening any other layout would copy the cache.
        tokens = paged.flatten(0, 1).index_select(0, (pages * paged.shape[1] + offsets).flatten())
        return tokens.unflatten(0, pages.shape).view(cache.dtype)
    return paged[pages, offsets].view(cache.dtype)


def gather_numbered(tensor: Tensor, numbers: Tensor) -> Tensor:
    """As `gather`, for tokens numbered through the leading dimensions."""
    row_length = tensor.shape[-3]
    return gather(tensor, (numbers // row_length, numbers % row_length))


def scatter(cache: Tensor, slots: Slots, tokens: Tensor) -> None:
    # Outside the mode in which such a cache was made, torch would write it and then raise.
    with torch.inference_mode() if not torch.compiler.is_compiling() and cache.is_inference() else nullcontext():
        raw(cache)[slots] = raw(tokens)


def as_stored(tokens: Tensor, dtype: torch.dtype, descale: Tensor | None) -> Tensor:
    """Tokens of the cache's own type are stored as they are. Wider ones are divided by the descale, and saturate."""
    if tokens.dtype == dtype:
        return tokens
    if descale is not None:
        tokens = tokens.float() / descale
    if dtype in FP8_DTYPES:
        tokens = tokens.float().clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return tokens.to(dtype)


def per_sequence(descale: Tensor | None, request: Request, sequences: Tensor) -> Tensor | None:
    """A descale as (sequences, kv heads, 1)."""
    if descale is None:
        return None
    table = descale.reshape(1, 1) if descale.numel() == 1 else descale
    return table.expand(request.batch, request.cache.shape[-2])[sequences, :, None]


def raw(tensor: Tensor) -> Tensor:
    """Not every torch build can index FP8."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
