"""What one of SGLang's attention layers asks for, as arguments of the attention calls."""

from typing import Any

import torch
from torch import Tensor


def options_of(layer: Any, sinks: Tensor | None) -> dict[str, Any]:
    """The layer's settings as keywords, leaving out those that are off."""
    causal = layer.attn_type.name == "DECODER" and not layer.is_cross_attention
    options = {"softmax_scale": layer.scaling, "causal": causal}
    if layer.sliding_window_size is not None and layer.sliding_window_size >= 0:
        options["window_size"] = layer.sliding_window_size, 0 if causal else layer.sliding_window_size
    if layer.logit_cap:
        options["softcap"] = layer.logit_cap
    if sinks is not None:
        options["sinks"] = sinks
    return options


def has_scale(layer: Any) -> bool:
    """Whether the layer's FP8 cache, if it has one, holds values divided by something other than 1."""
    return layer.k_scale is not None and layer.k_scale_float != 1.0


def scale_of(layer: Any, cache: Tensor) -> Tensor | None:
    """One scale for a whole FP8 latent: K and V are the same bytes."""
    if cache.element_size() > 1 or not has_scale(layer):
        return None
    if isinstance(layer.k_scale, Tensor):
        return layer.k_scale.detach().float().reshape(1)
    return cache.new_full((1,), layer.k_scale, dtype=torch.float32)
