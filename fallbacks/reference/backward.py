"""The gradients of attention, by computing the scores again a tile at a time. It reads lengths on the host."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from attn_hal.fallbacks.reference import full_precision
from attn_hal.fallbacks.reference.dense import visible
from attn_hal.fallbacks.reference.softmax import block_elements
from attn_hal.hal.indices import checked_spans
from attn_hal.hal.ops import Request

_MIN_BLOCK = 32


def gradients(request: Request, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None) -> list[Tensor]:
    """Those of q, K and V, and of qv if there is one, for a request with no page table or FP8.

    `out` and `lse` may cover more keys than the request has, as they do in ring attention.
    """
    inputs = [tensor for tensor in (request.q, request.k, request.v, request.qv) if tensor is not None]
    sums = [torch.zeros(tensor.shape, dtype=torch.float32, device=tensor.device) for tensor in inputs]
    with full_precision(out.device):
        # A score's gradient is its weight times (d_out·v - delta).
        delta = (d_out.float() * out).sum(-1) - (0 if d_lse is None else d_lse.mT)
        lse = lse.mT.masked_fill(lse.mT.isinf(), math.inf)  # An empty row's weights are 0.
        for sequences, queries, keys in _runs(request):
            q, k, v, *qv = (each[where] for each, where in zip(inputs, (queries, keys, keys, queries), strict=False))
            parts = [each[where] for each, where in zip(sums, (queries, keys, keys, queries), strict=False)]
            rows = [q, d_out[queries], lse[queries][..., None], delta[queries][..., None], *qv]
            _add_run(request, sequences, rows, k, v, parts)
    return [total.to(tensor.dtype) for total, tensor in zip(sums, inputs, strict=True)]


def _runs(request: Request) -> Iterator[tuple[slice, tuple[slice | None, slice], tuple[slice | None, slice]]]:
    """Sequences of one shape, with the indices that give their queries and keys as (sequences, tokens, ...)."""
    varlen_q, varlen_k = request.cu_seqlens_q is not None, request.cu_seqlens_k is not None
    if not (varlen_q or varlen_k) and request.seqused_q is None and request.seqused_k is None:
        yield slice(None), (slice(None), slice(None)), (slice(None), slice(None))
        return
    for span in checked_spans(request):
        one = slice(span.batch, span.batch + 1)
        queries = (None, slice(span.q_start, span.q_start + span.q_len)) if varlen_q else (one, slice(span.q_len))
        keys = (None, slice(span.k_start, span.k_start + span.k_len)) if varlen_k else (one, slice(span.k_len))
        yield one, queries, keys


def _add_run(request: Request, sequences: slice, rows: list[Tensor], k: Tensor, v: Tensor, sums: list[Tensor]) -> None:
    """`rows` is q, d_out, lse, delta and any qv. All tensors are (sequences, tokens, heads, columns)."""
    (batch, q_len, heads, _), (k_len, kv_heads), device = rows[0].shape, k.shape[1:3], k.device
    block = max(math.isqrt(block_elements(device) // max(batch * heads, 1)), _MIN_BLOCK)
    slopes = request.alibi_slopes
    if slopes is not None:
        slopes = (slopes[sequences] if slopes.dim() == 2 else slopes).reshape(-1, kv_heads, heads // kv_heads, 1, 1)

    def by_head(tensor: Tensor) -> Tensor:
        """A view as (sequences, kv heads, group, tokens, columns). A key's group is 1."""
        return tensor.unflatten(2, (kv_heads, -1)).permute(0, 2, 3, 1, 4)

    for start in range(0, q_len, block):
        queries = slice(start, min(start + block, q_len))
        positions = torch.arange(queries.start, queries.stop, device="cpu") + k_len - q_len
        low, high = visible(request, positions, torch.tensor(k_len, device="cpu"))
        first, end, seen_by_all = int(low.min()), int(high.max()), range(int(low.max()), int(high.min()))
        positions, low, high = (each.to(device)[:, None] for each in (positions, low, high))
        # One product serves a KV head's whole group.
        q, d_out, lse, delta, *qv = (by_head(each[:, queries]).float().flatten(2, 3) for each in rows)
        dq, *dqv = (by_head(total[:, queries]) for total in (sums[0], *sums[3:]))
        for key_start in range(first, end, block):
            keys = slice(key_start, min(key_start + block, end))
            numbers = torch.arange(keys.start, keys.stop, device=device)
            k_tile, v_tile, dk, dv = (each[:, keys].transpose(1, 2).float() for each in (k, v, *sums[1:3]))
            scores = (q @ k_tile.mT + qv[0] @ v_tile.mT if qv else q @ k_tile.mT).mul_(request.scale)
            slope: Tensor | float = request.scale
            if request.softcap > 0:
                slope = (1 - scores.div_(request.softcap).tanh_().square()).mul_(request.scale)
                scores.mul_(request.softcap)
            by_query = scores.unflatten(2, dq.shape[2:4])
            if slopes is not None:
                by_query.sub_(slopes * (positions - numbers).abs())
            if keys.start not in seen_by_all or keys.stop - 1 not in seen_by_all:
                by_query.masked_fill_((numbers < low) | (numbers >= high), -math.inf)
            p = scores.sub_(lse).exp_()
            d_scores = (d_out @ v_tile.mT).sub_(delta).mul_(p).mul_(slope)
            dq += (d_scores @ k_tile).view(dq.shape)
            dk += d_scores.mT @ q
            dv += p.mT @ d_out
            if qv:
                dqv[0] += (d_scores @ v_tile).view(dqv[0].shape)
                dv += d_scores.mT @ qv[0]
