"""Attention by torch, for what our kernels can't express."""

import functools
import logging
from typing import NamedTuple

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward

from attn_hal.hal.errors import UnsupportedError

strict = False
_logger = logging.getLogger("attn_hal")


class Scores(NamedTuple):
    """What a layer does to its scores, apart from masking them."""

    scale: float | None = None
    softcap: float = 0.0
    sinks: Tensor | None = None  # (heads,), or (batch, heads, queries, 1)
    bias: Tensor | None = None
    dropout: float = 0.0


class _Layer(NamedTuple):
    """All that transformers' SDPA reads of a layer."""

    num_key_value_groups: int


def give_way(reason: str, instead: str = "torch's SDPA serves such layers") -> None:
    """To be called before any work leaves our kernels."""
    if strict:
        raise UnsupportedError(f"{reason}, which attn_hal's kernels can't serve. Without strict=True, {instead}")
    _log(reason, instead)


@torch.compiler.assume_constant_result  # The compiler can't trace logging, so it runs this as it passes.
def _log(reason: str, instead: str) -> None:
    _log_once(reason, instead)


@functools.cache
def _log_once(reason: str, instead: str) -> None:
    _logger.warning("attn_hal: %s, so %s", reason, instead)


def torch_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scores: Scores
) -> Tensor:
    """In the layouts of `attend`. `causal` stands for a mask, where there are as many queries as keys."""
    groups = query.shape[1] // key.shape[1]
    by_hand = scores.softcap or scores.sinks is not None
    if by_hand or scores.bias is not None:
        if causal:
            mask, causal = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril(), False
        mask = _with_bias(mask, query.new_zeros(()) if scores.bias is None else scores.bias)
    if not by_hand:
        options = {"dropout": scores.dropout, "scaling": scores.scale, "is_causal": causal}
        return sdpa_attention_forward(_Layer(groups), query, key, value, mask, **options)[0]  # type: ignore[arg-type]
    # SDPA has neither a softcap nor sinks.
    logits = query @ repeat_kv(key, groups).mT * (query.shape[-1] ** -0.5 if scores.scale is None else scores.scale)
    if scores.softcap:
        logits = scores.softcap * torch.tanh(logits / scores.softcap)
    assert mask is not None
    logits = logits + mask
    if scores.sinks is not None:
        sinks = scores.sinks[:, None, None] if scores.sinks.dim() == 1 else scores.sinks
        logits = torch.cat([logits, sinks.expand(*logits.shape[:-1], 1)], -1)
    weights = logits.softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))[..., : key.shape[2]]
    weights = torch.nn.functional.dropout(weights.to(value.dtype), scores.dropout)
    return (weights @ repeat_kv(value, groups)).transpose(1, 2).contiguous()


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, torch.finfo(bias.dtype).min) if mask.dtype == torch.bool else bias + mask
