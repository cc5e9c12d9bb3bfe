"""The forms in which transformers describes a mask, each as a SpanMask.

Masks are judged by their values, never by a model's keywords: nothing announces Llama 4's chunks, for one.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function, sdpa_mask

from attn_hal.engines.transformers.spans import SpanMask, span_mask
from attn_hal.hal.errors import UnsupportedError


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,  # an int, or a static cache's tensor
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | SpanMask | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_: Any,
) -> SpanMask:
    """Called once a forward pass for each type of layer. Never None, which a model could take for no mask at all."""
    if isinstance(attention_mask, SpanMask):  # `generate` makes masks ahead of the model for a static cache.
        return attention_mask
    shape = (batch_size, 1, q_length, kv_length)
    if attention_mask is None and mask_function is bidirectional_mask_function:
        return SpanMask(shape, causal=False)
    if attention_mask is None and mask_function is causal_mask_function:
        ends = torch.full((batch_size,), q_length - kv_offset, dtype=torch.int32, device=device) + q_offset
        return SpanMask(shape, causal=True, ends=ends.int())

    def rows(start: int, stop: int) -> Tensor:
        mask = sdpa_mask(
            batch_size=batch_size,
            q_length=stop - start,
            kv_length=kv_length,
            q_offset=q_offset + start,
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            allow_is_causal_skip=False,
            use_vmap=use_vmap,
            device=device,
        )
        assert mask is not None
        return mask[:, 0]

    return _untraced(span_mask, rows, batch_size, q_length, kv_length, torch.device(device))


def layer_mask(mask: Any, query: Tensor, keys: int, causal: bool, sliding_window: int | None) -> SpanMask:
    """The mask that reached a layer. The layer's own options count only where it has none, or only padding."""
    batch, queries = query.shape[0], query.shape[2]
    if isinstance(mask, SpanMask):
        if (mask.shape[0], mask.shape[3]) != (batch, keys) or (mask.causal and mask.shape[2] != queries):
            raise UnsupportedError(
                f"attention_mask was made for shape {mask.shape}, expected {(batch, 1, queries, keys)}"
            )
        return mask
    if mask is None and sliding_window is None:
        return SpanMask((batch, 1, queries, keys), causal)
    if isinstance(mask, Tensor) and mask.dim() == 4:
        return _untraced(_from_dense, mask, batch, queries, keys)
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == (batch, keys) and _is_padding(mask)):
        found = f"{mask.dtype} of shape {tuple(mask.shape)}" if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        raise UnsupportedError(f"attention_mask is {found}, expected a 4-D tensor, or 0s and 1s of shape {batch, keys}")
    reach = sliding_window or queries + keys

    def within_reach(row: Tensor, head: Tensor, q: Tensor, key: Tensor) -> Tensor:
        return (q - key < reach) & (key - q < (1 if causal else reach))

    padding = None if mask is None else mask.bool()
    return make_mask(batch, queries, keys, keys - queries, 0, within_reach, padding, device=query.device)


def _is_padding(mask: Tensor) -> bool:
    """A float mask could as well be one that is added to the scores."""
    return not mask.is_floating_point()


def _from_dense(mask: Tensor, batch: int, queries: int, keys: int) -> SpanMask:
    if mask.shape[0] not in (1, batch) or mask.shape[2] not in (1, queries) or mask.shape[3] != keys:
        raise ValueError(f"attention_mask has shape {tuple(mask.shape)}, expected {(batch, 1, queries, keys)}")
    if mask.is_floating_point():
        if not ((mask == 0) | (mask <= torch.finfo(mask.dtype).min)).all():
            raise UnsupportedError("attention_mask adds a bias to the scores, expected only 0 and -inf or finfo.min")
        mask = mask == 0
    elif mask.dtype != torch.bool:
        raise TypeError(f"attention_mask has dtype {mask.dtype}, expected a 4-D mask to be bool or floating point")
    if mask.shape[1] > 1 and (mask != mask[:, :1]).any():
        raise UnsupportedError("attention_mask differs between heads, expected one mask for all")
    dense = mask[:, 0].expand(batch, queries, keys)
    return span_mask(lambda start, stop: dense[:, start:stop], batch, queries, keys, mask.device)


@torch.compiler.disable
def _untraced(function: Callable[..., SpanMask], *arguments: Any) -> SpanMask:
    """Reading a mask branches on its values, which `torch.compile` can't trace."""
    return function(*arguments)
