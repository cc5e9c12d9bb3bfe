"""Contiguous copies of the small tensors that go to a vendor's kernel or come from it, in little host time."""

from collections.abc import Callable

import torch
from torch import Tensor

from attn_hal.fallbacks.triton import TritonProvider
from attn_hal.hal.ops import Request
from attn_hal.hal.settings import settings

Repacker = Callable[[Tensor], Tensor]


def has_triton(device: torch.device) -> bool:
    return device.type != "cpu" and "triton" not in settings().disable and not TritonProvider().unavailable(device)


def index_cleaner(request: Request) -> Repacker:
    """Gives sparse decode's indices with -1 for each that is no slot: FlashMLA follows any other out of the cache."""
    assert request.indices is not None
    indices, slots = request.indices, request.cache.shape[0] * request.cache.shape[1]
    if has_triton(indices.device):
        from attn_hal.adapters.repack_kernel import in_one_launch

        return in_one_launch(indices.shape, indices.stride(), indices.device, range(slots))
    return lambda indices: torch.where(indices < slots, indices, -1).clamp_(min=-1).contiguous()


def lse_batcher(request: Request) -> Repacker:
    """Turns the (H, T) LSE of varlen queries into the (B, H, Sq) of a 4-D q."""
    (batch, queries, heads), device = request.query.shape[:3], request.query.device
    if min(batch, heads) > 1 and has_triton(device):
        from attn_hal.adapters.repack_kernel import in_one_launch

        repack = in_one_launch((batch, heads, queries), (queries, batch * queries, 1), device)
        return lambda lse: repack(lse.contiguous())
    return lambda lse: lse.view(heads, batch, queries).transpose(0, 1).contiguous()
