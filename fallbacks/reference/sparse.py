"""Sparse MLA: each query token attends to the cache slots that its indices name."""

import math

import torch
from torch import Tensor

from attn_hal.fallbacks.reference.cache import gather_numbered
from attn_hal.fallbacks.reference.softmax import OnlineSoftmax, block_elements, lse_unit, working_dtype
from attn_hal.hal.ops import Feature, Op, Request
from attn_hal.hal.ops.attention import FORMAT_FEATURES

FEATURES = frozenset({
    Feature.TOPK_LENGTH, Feature.SINKS, Feature.LSE, Feature.LOG2, Feature.CONVENTIONS,
    Feature.FP8_Q, Feature.FP8_KV, Feature.Q_DESCALE, Feature.K_DESCALE,
    Feature.EXTRA_CACHE, Feature.EXTRA_TOPK_LENGTH, *FORMAT_FEATURES.values(),
})  # fmt: skip
_KEY_BLOCK = 2048


def attend_sparse(request: Request) -> tuple[Tensor, ...]:
    """(out, lse) in decode, and (out, max_logits, lse) in prefill."""
    query, decode = request.query, request.op is Op.SPARSE_DECODE
    q, caches = query.flatten(0, -3), [(each, *_by_token(each)) for each in request.parts]
    (tokens, heads, dim), topk = q.shape, max(indices.shape[-1] for _, indices, _ in caches)
    out = torch.empty((tokens, heads, request.dim_v), dtype=request.out_dtype, device=q.device)
    max_logits, lse = (torch.empty((tokens, heads), dtype=torch.float32, device=q.device) for _ in range(2))
    sinks = None if request.sinks is None else request.sinks.float()[:, None]
    together = max(block_elements(q.device) // (max(min(topk, _KEY_BLOCK), heads) * max(dim, heads)), 1)
    for start in range(0, tokens, together):
        part = slice(start, start + together)
        softmax = OnlineSoftmax(q[part].shape[:2], request.dim_v, q)
        for each, indices, lengths in caches:
            _attend(each, softmax, q[part], indices[part], None if lengths is None else lengths[part])
        result, lse[part] = softmax.result(request, sinks)
        out[part] = result if request.k_descale is None else result * request.k_descale.reshape(())
        max_logits[part] = softmax.row_max[..., 0] * lse_unit(request)
    if decode:
        return out.view(request.out_shape), lse.view(query.shape[:-1]).transpose(1, 2).contiguous()
    return out, max_logits, lse


def _by_token(request: Request) -> tuple[Tensor, Tensor | None]:
    """Each query token's indices, and how many of them count."""
    indices, lengths = request.indices, request.topk_length
    assert indices is not None
    return indices.flatten(0, 1), None if lengths is None else lengths.repeat_interleave(indices.shape[1])


def _attend(request: Request, softmax: OnlineSoftmax, q: Tensor, indices: Tensor, lengths: Tensor | None) -> None:
    q = q.to(working_dtype(q))
    packed, slot_count = request.cache_format, math.prod(request.cache.shape[:-2])
    if slot_count == 0:
        return
    factor: Tensor | float = request.scale
    for descale in (request.q_descale, request.k_descale):
        factor = factor if descale is None else factor * descale.reshape(()).to(q.dtype)
    for start in range(0, indices.shape[1], _KEY_BLOCK):
        slots = indices[:, start : start + _KEY_BLOCK].long()
        absent = (slots < 0) | (slots >= slot_count)
        if lengths is not None:
            absent |= torch.arange(start, start + slots.shape[1], device=q.device) >= lengths[:, None]
        slots, cache = slots.masked_fill(absent, 0), request.cache
        if packed is not None and packed.page_multiple:
            stored = packed.tokens_at(cache, slots // cache.shape[1], slots % cache.shape[1])
        else:
            stored = gather_numbered(cache, slots)[:, :, 0]
        stored.view(torch.uint8)[absent] = 0  # Slot 0 may hold NaN.
        keys = stored.to(q.dtype) if packed is None else packed.decode(stored, q.dtype)
        scores = (q @ keys.mT).mul_(factor).masked_fill_(absent[:, None], -math.inf)
        softmax.add(scores, keys[..., : request.dim_v])
