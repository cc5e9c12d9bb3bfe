"""Writes tokens into a paged cache by slot, for engines that keep that apart from attention."""

from typing import Any

import torch
from torch import Tensor

from attn_hal.dialects.arguments import require_tensor
from attn_hal.fallbacks.reference.cache import as_stored, gather, raw, scatter
from attn_hal.hal.errors import UnsupportedError
from attn_hal.hal.guards import active_tracer
from attn_hal.hal.tensors import FLOAT_DTYPES, FP8_DTYPES


def write_cache(
    k: Tensor, v: Tensor | None, k_cache: Tensor, v_cache: Tensor | None, slots: Tensor,
    k_descale: Tensor | None = None, v_descale: Tensor | None = None,
) -> None:  # fmt: skip
    """Put token i of (T, Hk, D) `k` and `v` in slot `slots[i]` of (pages, P, Hk, D) caches. A negative slot is skipped.

    A slot is page × P + offset. `v` and `v_cache` may both be None. On an accelerator nothing waits for the device.
    """
    if not torch.compiler.is_compiling() and (tracer := active_tracer()):
        raise UnsupportedError(
            f"slots is passed under {tracer}, which can't read it: use torch.compile or torch.export"
        )
    _check("slots", slots, (torch.int32, torch.int64), slots)
    if slots.dim() != 1:
        raise ValueError(f"slots has shape {tuple(slots.shape)}, expected (tokens,)")
    writes: list[tuple[Any, Any, Any, str]] = [(k, k_cache, k_descale, "k"), (v, v_cache, v_descale, "v")]
    if v is None and v_cache is None and v_descale is None:
        writes.pop()
    for write in writes:
        _check_write(*write, k_cache, slots)
    page_size, pool = k_cache.shape[1], k_cache.shape[0] * k_cache.shape[1]
    if not len(slots):
        return
    sources, any_kept = torch.arange(len(slots), device=slots.device), None
    if slots.is_cpu and not torch.compiler.is_compiling():
        lowest, highest = map(int, slots.aminmax())
        if highest >= pool:
            raise ValueError(f"slots[{int(slots.argmax())}] is {highest}, expected below {pool} (the slots of k_cache)")
        if lowest < 0:
            sources = (slots >= 0).nonzero()[:, 0]
    else:
        # No shape may rest on a value, so a skipped token repeats a kept one. With none kept, slot 0 is rewritten.
        kept = (slots >= 0) & (slots < pool)
        sources, any_kept = torch.where(kept, sources, kept.int().argmax()), kept.any()
        slots = slots * kept
    slots = slots[sources].long()
    places = slots // page_size, slots % page_size
    # Both are copied before either is written, in case the tokens lie in the caches.
    ready = [
        as_stored(raw(new).index_select(0, sources).view(new.dtype), cache.dtype, _by_head(descale))
        for new, cache, descale, _ in writes
    ]
    for tokens, (_, cache, _, _) in zip(ready, writes, strict=True):
        if any_kept is not None:
            tokens = torch.where(any_kept, raw(tokens), raw(gather(cache, places))).view(cache.dtype)
        scatter(cache, places, tokens)


def _by_head(descale: Tensor | None) -> Tensor | None:
    return None if descale is None else descale.reshape(-1, 1)


def _check(name: str, tensor: Any, dtypes: tuple[torch.dtype, ...], slots: Tensor) -> None:
    require_tensor(name, tensor, dtypes)
    if tensor.device != slots.device:
        raise ValueError(f"{name} is on {tensor.device}, expected {slots.device} like slots")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError(f"{name} requires grad, but write_cache has no backward pass")


def _check_write(new: Tensor, cache: Tensor, descale: Tensor | None, name: str, k_cache: Tensor, slots: Tensor) -> None:
    _check(f"{name}_cache", cache, FLOAT_DTYPES + FP8_DTYPES, slots)
    if cache.dim() != 4 or cache.shape[:2] != k_cache.shape[:2] or 0 in cache.shape[:2]:
        expected = "(pages, page size, kv heads, dim), with the same slots in K and V and at least one"
        raise ValueError(f"{name}_cache has shape {tuple(cache.shape)}, expected {expected}")
    if any(size > 1 and stride == 0 for size, stride in zip(cache.shape, cache.stride(), strict=True)):
        raise ValueError(f"{name}_cache has strides {cache.stride()}, expected no stride of 0 where it is written")
    _check(name, new, (cache.dtype, *FLOAT_DTYPES) if cache.dtype in FP8_DTYPES else (cache.dtype,), slots)
    if new.shape != (shape := (len(slots), *cache.shape[2:])):
        raise ValueError(f"{name} has shape {tuple(new.shape)}, expected {shape} to match slots and {name}_cache")
    if descale is not None:
        _check(f"{name}_descale", descale, FLOAT_DTYPES, slots)
        if descale.numel() != 1 and descale.shape != shape[1:2]:
            raise ValueError(f"{name}_descale has shape {tuple(descale.shape)}, expected one element or {shape[1:2]}")
