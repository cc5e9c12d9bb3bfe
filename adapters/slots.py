"""Makes sparse decode's indices safe for FlashMLA, which follows any index but -1, even out of the cache."""

from collections.abc import Callable

import torch
from torch import Tensor

from attn_hal.fallbacks.triton import TritonProvider
from attn_hal.hal.request import Request
from attn_hal.hal.settings import settings

Cleaner = Callable[[Tensor], Tensor]


def cleaner(request: Request) -> Cleaner:
    """A function that gives a contiguous copy of the indices, with -1 for each that is no slot of the cache."""
    assert request.indices is not None
    slots, device = request.cache.shape[0] * request.cache.shape[1], request.indices.device
    if device.type == "cuda" and "triton" not in settings().disable and not TritonProvider().unavailable(device):
        from attn_hal.adapters.slots_kernel import in_one_launch

        return in_one_launch(request.indices, slots)
    return lambda indices: torch.where(indices < slots, indices, -1).clamp_(min=-1).contiguous()
