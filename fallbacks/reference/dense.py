"""Attention over runs of keys, varlen, dense or paged: all but the sparse calls."""

import math
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from attn_hal.fallbacks.reference.cache import Slots, gather, gather_numbered, locate, per_sequence
from attn_hal.fallbacks.reference.softmax import OnlineSoftmax, block_elements, working_dtype
from attn_hal.hal.indices import Span, checked_spans, first_visible
from attn_hal.hal.ops import Feature, Request

# Not batch invariance: a BLAS orders its sums by shape and thread count.
FEATURES = frozenset({
    Feature.VARLEN_Q, Feature.VARLEN_KV, Feature.PAGED, Feature.SEQUSED_Q, Feature.SEQUSED_K, Feature.BATCH_IDX,
    Feature.LEFTPAD, Feature.CAUSAL, Feature.WINDOW, Feature.CHUNK, Feature.SOFTCAP, Feature.SINKS, Feature.QV,
    Feature.ONLY_QV, Feature.FP8_Q, Feature.FP8_KV, Feature.Q_DESCALE, Feature.K_DESCALE, Feature.V_DESCALE,
    Feature.LSE, Feature.LOG2, Feature.CONVENTIONS, Feature.ALIBI, Feature.MM_PREFIX,
})  # fmt: skip
_MIN_KEY_BLOCK, _LONE_KEY_BLOCK = 256, 2048


def attend_dense(request: Request) -> tuple[Tensor, Tensor]:
    """(out, lse) of a request that appends nothing."""
    spans, query = checked_spans(request), request.query
    # Not the caller's `out`, which may be q itself. Rows of no sequence keep these values.
    out = torch.zeros(request.out_shape, dtype=request.out_dtype, device=query.device)
    lse = torch.full(query.shape[:-1], request.empty_lse, dtype=torch.float32, device=query.device)
    for group, steps, key_block in _tiles(request, spans):
        tokens, tile_out, tile_lse = attend_tile(request, group, steps, key_block)
        out.flatten(0, -3)[tokens] = tile_out.to(out.dtype)
        lse.flatten(0, -2)[tokens] = tile_lse
    return out, lse.transpose(-1, -2).contiguous()


def _tiles(request: Request, spans: list[Span]) -> Iterator[tuple[list[Span], range, int]]:
    """Bounded pieces of work: sequences, the same queries of each, and how many keys to take at a time.

    Sequences go together if they have as many queries and nearly as many keys, so that little is padding.
    """
    if request.single_split:
        # A BLAS orders its sums by shape, so each query goes alone, in products that only its own keys decide.
        for span in spans:
            yield from (([span], range(step, step + 1), _LONE_KEY_BLOCK) for step in range(span.q_len))
        return
    alike = defaultdict(list)
    for span in spans:
        if span.q_len:
            keys = span.k_len - first_visible(request, span)
            alike[span.q_len, 1 << (keys - 1).bit_length() if keys else 0].append(span)
    budget, heads = block_elements(request.query.device), request.query.shape[-2]
    width = request.dim + request.dim_v
    for (q_len, keys), group in alike.items():
        query_block = min(q_len, max(budget // (heads * _MIN_KEY_BLOCK), 16), math.isqrt(budget) // 4)
        per_key = max(heads * query_block, request.cache.shape[-2] * width)
        key_block = max(min(keys, max(budget // per_key, _MIN_KEY_BLOCK)), 1)
        together = max(budget // max(per_key * key_block, heads * query_block * width), 1)
        for index in range(0, len(group), together):
            for start in range(0, q_len, query_block):
                yield group[index : index + together], range(start, min(start + query_block, q_len)), key_block


def visible(request: Request, positions: Tensor, k_lens: Tensor) -> tuple[Tensor, Tensor]:
    """The first key that a query at each position sees, and one past the last."""
    (left, right), chunk = request.window, int(request.attention_chunk)
    low = positions - left if left >= 0 else torch.zeros_like(positions)
    high = torch.minimum(positions + right + 1, k_lens) if right >= 0 else k_lens.expand_as(positions)
    if chunk:
        start = positions - positions % chunk
        low, high = torch.maximum(low, start), torch.minimum(high, start + chunk)
    return low.clamp(min=0), high.clamp(min=0)


def _with_spans(
    request: Request, ranges: Tensor, positions: Tensor, k_lens: Tensor, low: Tensor, high: Tensor
) -> tuple[Tensor, Tensor]:
    """A query is inside both its usual keys and its ranges, so together they are still one interval."""
    first, last = ranges.long()[:, None].unbind(-1)
    at, first = positions[..., None], first.clamp(min=0)
    inside = (first <= at) & (at <= last)
    if request.span_left >= 0:
        first = torch.maximum(first, at - request.span_left)
    low = torch.minimum(low, torch.where(inside, first, low[..., None]).amin(-1))
    return low, torch.maximum(high, torch.minimum(((last + 1) * inside).amax(-1), k_lens))


def attend_tile(request: Request, group: list[Span], steps: range, key_block: int) -> tuple[Tensor, Tensor, Tensor]:
    """The tile's query tokens, (sequences, queries), with their outputs and LSEs."""
    device, kv_heads = request.query.device, request.cache.shape[-2]
    facts = torch.tensor([(s.batch, s.q_start, s.row, s.k_start, s.k_len, s.q_len) for s in group], device="cpu")
    k_lens, q_lens, numbers = facts[:, 4:5], facts[:, 5:], torch.arange(steps.start, steps.stop, device="cpu")
    positions = numbers + k_lens - q_lens
    low, high = visible(request, positions, k_lens)
    if request.mm_prefix_range is not None and request.mm_prefix_range.numel():
        low, high = _with_spans(request, request.mm_prefix_range.cpu()[facts[:, 0]], positions, k_lens, low, high)
    # Each sequence's keys are counted from the first that the tile sees.
    first = low[:, :1]
    low, high, positions = low - first, high - first, (positions - first).to(device)
    key_count, seen_by_all = int(high.max()), range(int(low.max()), int(high.min()))
    low, high, first, numbers, facts = (tensor.to(device) for tensor in (low, high, first, numbers, facts))
    sequences, tokens, rows, first = facts[:, 0], facts[:, 1:2] + numbers, facts[:, 2:3], first + facts[:, 3:4]
    last = (high[:, -1:] - 1).clamp_(min=0)

    q, qv = (None if tensor is None else _query_rows(tensor, tokens, kv_heads) for tensor in (request.q, request.qv))
    q_factor, qv_factor, v_descale = _factors(request, sequences)
    shape = (len(group), kv_heads, request.query.shape[-2] // kv_heads, len(steps))
    softmax = OnlineSoftmax((*shape[:2], shape[2] * shape[3]), request.dim_v, request.query)
    for start in range(0, key_count, key_block):
        end = min(start + key_block, key_count)
        offsets = torch.arange(start, end, device=device)
        # Padding repeats a visible key: any other slot may hold NaN, and any other table entry anything.
        keys, values = _keys_and_values(request, locate(request, rows, first + torch.minimum(offsets, last)))
        terms = [(a @ b.mT).mul_(c) for a, b, c in ((q, keys, q_factor), (qv, values, qv_factor)) if a is not None]
        scores = terms[0] if len(terms) == 1 else terms[0].add_(terms[1])
        if request.softcap > 0:
            scores.div_(request.softcap).tanh_().mul_(request.softcap)
        if request.alibi_slopes is not None:
            slopes = request.alibi_slopes.expand(request.batch, -1)[sequences].view(*shape[:3], 1, 1)
            scores.view(*shape, -1).sub_(slopes * (positions[..., None] - offsets).abs()[:, None, None])
        if start not in seen_by_all or end - 1 not in seen_by_all:
            hidden = (offsets < low[..., None]) | (offsets >= high[..., None])
            scores.view(*shape, -1).masked_fill_(hidden[:, None, None], -math.inf)
        softmax.add(scores, values)
    sinks = request.sinks
    if sinks is not None:
        sinks = sinks.float().repeat_interleave(len(steps)).view(kv_heads, -1, 1)
    out, lse = softmax.result(request, sinks)
    if v_descale is not None:
        out *= v_descale
    by_head = (len(group), -1, len(steps))
    return tokens, out.view(*by_head, request.dim_v).transpose(1, 2), lse.reshape(by_head).transpose(1, 2)


def _query_rows(query: Tensor, tokens: Tensor, kv_heads: int) -> Tensor:
    """(sequences, kv heads, group × queries, dim), so that one product serves a KV head's whole group."""
    chosen = _by_head(gather_numbered(query, tokens), query)
    return chosen.reshape(len(tokens), kv_heads, -1, query.shape[-1])


def _by_head(tokens: Tensor, query: Tensor) -> Tensor:
    return tokens.transpose(1, 2).to(working_dtype(query), memory_format=torch.contiguous_format)


def _keys_and_values(request: Request, slots: Slots) -> tuple[Tensor, Tensor]:
    """Each (sequences, kv heads, keys, dim). Under only_qv both are V."""
    keys = _by_head(gather(request.cache, slots), request.query)
    if request.k is None or request.v is None:
        return keys, keys[..., : request.dim_v]
    return keys, _by_head(gather(request.v, slots), request.query)


def _factors(request: Request, sequences: Tensor) -> tuple[Tensor | float, Tensor | float, Tensor | None]:
    """What multiplies q·k, qv·v and the output."""
    given = request.q_descale, request.k_descale, request.k_descale if request.v is None else request.v_descale
    chosen, dtype = (per_sequence(descale, request, sequences) for descale in given), working_dtype(request.query)
    q, k, v = (None if descale is None else descale[..., None].to(dtype) for descale in chosen)
    scale = request.scale if q is None else request.scale * q
    return scale if k is None else scale * k, scale if v is None else scale * v, v
