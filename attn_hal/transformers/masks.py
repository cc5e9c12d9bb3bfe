"""The former home of `make_mask`."""

from typing import Any

import torch

from attn_hal.engines.transformers.attention import Mask, mask_of_layer
from attn_hal.engines.transformers.rules import make_mask

__all__ = ["layer_mask", "make_mask"]


def layer_mask(mask: Any, query: torch.Tensor, keys: int, causal: bool, sliding_window: int | None) -> Mask:
    """A mask for `attend`. The layer's own options count only where it has none, or only padding."""
    return mask_of_layer(None, mask, query, keys, causal, sliding_window, {})
