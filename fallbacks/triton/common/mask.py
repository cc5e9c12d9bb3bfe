"""Which keys a query sees, and what happens to a score before the softmax. Every attention kernel goes through here.

A row's keys lie in one interval, by which the schedule skips whole blocks. A mask of another shape belongs in
`RowMask`, `needs_mask` and `apply_mask`, inside an interval that covers it. A bias belongs in `transform_scores`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attn_hal.fallbacks.triton.common.arguments import INF, LOG2E, Value
from attn_hal.fallbacks.triton.common.sequence import clamp


class RowMask(NamedTuple):
    """What some rows see: the keys [low, high)."""

    low: Value
    high: Value


@triton.jit
def visible_keys(P: Value, S: Value, C: tl.constexpr, seq: Value, token: Value) -> Value:
    """The keys [low, high) that a sequence's query token sees. Neither bound falls as the token rises."""
    position = token + seq.k_len - seq.q_len
    low, high = token * 0, clamp(position + S.window_right + 1, 0, seq.k_len)
    if C.shares_prefixes:
        low, high = tl.maximum(low, seq.first_key), tl.where(seq.first_key < 0, seq.k_len, high)
    if C.has_left_edge:
        low = tl.maximum(position - S.window_left, 0)
    if C.chunked:
        chunk_start = tl.maximum(position, 0) // S.chunk * S.chunk
        low = tl.maximum(low, chunk_start)
        high = tl.where(position < 0, 0, chunk_start + tl.minimum(high - chunk_start, S.chunk))
    if C.has_spans:
        # A query is inside both its usual keys and its two-way spans, so together they are still one interval.
        count, batch_stride, range_stride, left = S.spans
        for index in range(count):
            entry = P.mm_prefix_range + seq.batch.to(tl.int64) * batch_stride + index * range_stride
            first, last = tl.maximum(tl.load(entry), 0), tl.minimum(tl.load(entry + 1), seq.k_len - 1)
            high = tl.where(first <= position, tl.maximum(high, last + 1), high)
            if C.has_left_edge:
                low = tl.where(position <= last, tl.minimum(low, tl.maximum(first, position - left)), low)
    return low, high


@triton.jit
def row_mask(P: Value, S: Value, C: tl.constexpr, work: Value, rows: Value) -> Value:
    low, high = visible_keys(P, S, C, work.seq, rows // C.group)
    return RowMask(low, tl.minimum(high, work.high))


@triton.jit
def needs_mask(C: tl.constexpr, work: Value, start: Value) -> Value:
    """Whether some row of the tile does not see all of the block whose first key is `start`."""
    crosses = start + C.tile.block_n > work.shared_high
    if C.has_left_edge:
        crosses |= start < work.shared_low
    return crosses


@triton.jit
def apply_mask(C: tl.constexpr, mask: Value, first: Value, keys: Value, scores: Value) -> Value:
    """The scores are those of keys `first + keys`. Constant `keys` then take no registers."""
    seen = keys < mask.high - first
    if C.has_left_edge:
        seen &= keys >= mask.low - first
    return tl.where(seen, scores, -INF)


@triton.jit
def _tanh(C: tl.constexpr, exponent: Value) -> Value:
    """tanh(x), from 2x in base 2."""
    denominator = tl.exp2(exponent) + 1.0
    if C.ptx:
        inverse = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [denominator], tl.float32, True, 1)
    else:
        inverse = 1.0 / denominator
    return 1.0 - 2.0 * inverse


@triton.jit
def _softcap(S: Value, C: tl.constexpr, scores: Value, scale: Value) -> Value:
    if C.has_fine_tanh and not C.large_softcap:
        x = scores * (scale / (S.softcap * LOG2E))
        scores = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    elif not C.large_softcap:
        scores = _tanh(C, scores * (scale * (2.0 / S.softcap)))
    else:
        # Near 0, tanh by exp2 is off by about 2e-7, which a large cap would magnify.
        cap, scores = S.softcap * LOG2E, scores * scale
        x = scores * (1.0 / cap)
        series = scores * (1.0 + x * x * (x * x * (2.0 / 15.0) - 1.0 / 3.0))
        scores = tl.where(tl.abs(x) < 0.1, series, cap * _tanh(C, x * (2.0 * LOG2E)))
    return scores


@triton.jit
def _softcap_scale(S: Value, C: tl.constexpr) -> Value:
    """What the result of `_softcap` still needs."""
    return tl.cast(1.0, tl.float32) if C.large_softcap else S.softcap * LOG2E


@triton.jit
def transform_scores(
    P: Value, S: Value, C: tl.constexpr, work: Value, rows: Value, keys: Value, scores: Value, scale: Value
) -> Value:
    """From scores that need `scale`, those that `logit_scale` makes base-2 logits. The others broadcast to them."""
    if C.has_softcap:
        scores, scale = _softcap(S, C, scores, scale), _softcap_scale(S, C)
    if C.has_alibi:
        seq, heads = work.seq, work.kv_head * C.group + rows % C.group
        slopes = tl.load(P.alibi_slopes + seq.batch.to(tl.int64) * S.alibi_batch + heads)
        distances = tl.abs(rows // C.group + (seq.k_len - seq.q_len) - keys).to(tl.float32)
        scores = tl.fma(distances, slopes * -LOG2E, scores * scale)
    return scores


@triton.jit
def logit_scale(S: Value, C: tl.constexpr, scale: Value) -> Value:
    """What transformed scores still need. It stays apart from them, since the softmax applies it at no cost."""
    if C.has_alibi:
        scale = tl.cast(1.0, tl.float32)
    elif C.has_softcap:
        scale = _softcap_scale(S, C)
    return scale
