"""Loads the portable attention kernel's queries and keys, in a type that it can multiply.

Each is a tuple of spans of columns. q and k have up to two. V, and with it qv and the output, has one unless the tile
says otherwise:

- With `columns`, spans are that wide. A thread then loads many columns of a few rows, and keeps few addresses.
- With `pairs`, each span of FP8 is loaded as 16-bit words, and becomes two: its even columns and its odd ones. Words go
  through shared memory in the layout of either product, as bytes can't, and are widened in the product's registers.
- With `slices`, the one span is (slices, rows, columns). Triton gives each warp a slice, so none holds all of qv.
"""

import triton
import triton.language as tl

from attn_hal.fallbacks.triton.common.arguments import PACKED_ROPE_OFFSET, PACKED_SCALE_GROUP, Value
from attn_hal.fallbacks.triton.common.fp8 import fp8_pair_to_halves, fp8_to_half, half_range_scale, to_float
from attn_hal.fallbacks.triton.common.sequence import is_slot, locate_keys, locate_queries


@triton.jit
def _slice_starts(C: tl.constexpr) -> Value:
    return tl.arange(0, C.tile.slices)[:, None, None] * (C.v_span // C.tile.slices) if C.tile.slices else 0


@triton.jit
def span_columns(C: tl.constexpr) -> Value:
    """Those of V's first span."""
    return _slice_starts(C) + tl.arange(0, C.v_span // (C.tile.slices or 1))[None, :]


@triton.jit
def empty_acc(C: tl.constexpr) -> Value:
    PARTS: tl.constexpr = 2 if C.tile.pairs else 1
    acc: Value = ()
    for _ in tl.static_range(C.dim_v_padded // C.v_span * PARTS):
        if C.tile.slices:
            acc += (tl.zeros([C.tile.slices, C.tile.block_m, C.v_span // C.tile.slices], tl.float32),)
        else:
            acc += (tl.zeros([C.tile.block_m, C.v_span // PARTS], tl.float32),)
    return acc


@triton.jit
def in_column_order(C: tl.constexpr, acc: Value) -> Value:
    if C.tile.pairs:
        joined: Value = ()
        for span in tl.static_range(0, len(acc), 2):
            joined += (tl.interleave(acc[span], acc[span + 1]),)
        acc = joined
    return acc


@triton.jit
def _load_span(
    rows: Value, wanted: Value, columns: Value, START: tl.constexpr, END: tl.constexpr, LAST: tl.constexpr
) -> Value:
    """Columns [START, END) of each row; 0 from LAST on, and in rows that are not wanted."""
    mask = wanted[:, None]
    if END > LAST:
        mask &= columns < LAST - START
    return tl.load(rows[:, None] + columns + START, mask=mask, other=0)


@triton.jit
def _load_k(C: tl.constexpr, rows: Value, wanted: Value) -> Value:
    spans: Value = ()
    if C.dim_head > 0:
        spans += (_load_span(rows, wanted, tl.arange(0, C.dim_head)[None, :], 0, C.dim_head, C.dim),)
    if C.dim_tail > 0:
        END: tl.constexpr = C.dim_head + C.dim_tail
        spans += (_load_span(rows, wanted, tl.arange(0, C.dim_tail)[None, :], C.dim_head, END, C.dim),)
    return spans


@triton.jit
def _load_v(C: tl.constexpr, rows: Value, wanted: Value, FORMAT: tl.constexpr) -> Value:
    """As stored, but for pairs of the FP8 type FORMAT, which come as float16."""
    spans: Value = ()
    for start in tl.static_range(0, C.dim_v_padded, C.v_span):
        if C.tile.pairs and FORMAT != "":
            words, columns = rows.to(tl.pointer_type(tl.uint16)), tl.arange(0, C.v_span // 2)[None, :]
            span = _load_span(words, wanted, columns, start // 2, (start + C.v_span) // 2, C.dim_v // 2)
            spans += fp8_pair_to_halves(span, FORMAT, C)
        else:
            span = _load_span(rows, wanted, span_columns(C), start, start + C.v_span, C.dim_v)
            spans += tl.split(tl.reshape(span, [span.shape[0], C.v_span // 2, 2])) if C.tile.pairs else (span,)
    return spans


@triton.jit
def _scaled(C: tl.constexpr, spans: Value, FORMAT: tl.constexpr, factor: Value, DTYPE: tl.constexpr) -> Value:
    scaled: Value = ()
    for span in tl.static_range(len(spans)):
        scaled += ((to_float(spans[span], FORMAT, C) * factor).to(DTYPE),)
    return scaled


@triton.jit
def _largest(C: tl.constexpr, spans: Value) -> Value:
    largest = tl.zeros([C.tile.block_m], tl.float32)
    for span in tl.static_range(len(spans)):
        sizes = tl.abs(spans[span].to(tl.float32))
        largest = tl.maximum(largest, tl.max(tl.max(sizes, 0) if len(sizes.shape) == 3 else sizes, 1))
    return largest


@triton.jit
def load_queries(P: Value, S: Value, C: tl.constexpr, work: Value, rows: Value) -> Value:
    """q, qv, and the factor that their scores then need."""
    q_rows, qv_rows, wanted = locate_queries(P, S, C, work, rows)
    q, inverse = _load_k(C, q_rows + C.score_offset, wanted), 1.0
    qv = _load_v(C, qv_rows, wanted, C.q_fp8) if C.has_qv else ()
    if C.q_fp8 != "":
        DTYPE: tl.constexpr = tl.bfloat16 if C.packed_tokens else tl.float16
        q, qv = _scaled(C, q, C.q_fp8, 1.0, DTYPE), qv if C.tile.pairs else _scaled(C, qv, C.q_fp8, 1.0, DTYPE)
    elif C.kv_fp8 != "" and not C.packed_tokens and P.q.dtype.element_ty == tl.bfloat16:
        # FP8 widens to float16 far faster than to bfloat16, so q goes to meet it.
        factor, inverse = half_range_scale(_largest(C, q + qv))
        q, qv = _scaled(C, q, "", factor[:, None], tl.float16), _scaled(C, qv, "", factor[:, None], tl.float16)
    return q, qv, inverse


@triton.jit
def _either(a: Value, b: Value) -> Value:
    return a


@triton.jit
def _widened_once(span: Value) -> Value:
    """The same values. Triton would move each product's change of layout up to the bytes, and widen them anew for
    each. It moves nothing across a reduction, and one over a single element is free."""
    return tl.reduce(tl.reshape(span, span.shape + (1,)), len(span.shape), _either)  # noqa: RUF005


@triton.jit
def _widened(C: tl.constexpr, spans: Value, ONCE: tl.constexpr) -> Value:
    widened: Value = ()
    for span in tl.static_range(len(spans)):
        half = fp8_to_half(spans[span], C.kv_fp8, C)
        widened += (_widened_once(half) if ONCE else half,)
    return widened


@triton.jit
def _load_packed_tokens(C: tl.constexpr, tokens: Value, wanted: Value, DTYPE: tl.constexpr) -> Value:
    """The rotary part and the latent of 656-byte tokens."""
    tl.static_assert(C.v_span // (C.tile.slices or 1) <= PACKED_SCALE_GROUP)
    stored, first_scales = _load_v(C, tokens, wanted, ""), (tokens + C.dim_v).to(tl.pointer_type(tl.float32))[:, None]
    scales: Value = ()
    for start in tl.static_range(0, C.dim_v, C.v_span):
        scales += (tl.load(first_scales + (start + _slice_starts(C)) // PACKED_SCALE_GROUP, wanted[:, None], 0),)
    rope = _load_k(C, (tokens + PACKED_ROPE_OFFSET).to(tl.pointer_type(tl.bfloat16)), wanted)
    latent: Value = ()
    for span in tl.static_range(len(stored)):
        latent += (_widened_once((to_float(stored[span], "e4m3fn", C) * scales[span]).to(DTYPE)),)
    return _scaled(C, rope, "", 1.0, DTYPE), latent


@triton.jit
def load_keys(
    P: Value, S: Value, C: tl.constexpr, work: Value, keys: Value, entries: Value, MASKED: tl.constexpr
) -> Value:
    """k and v of a block. Keys outside [low, high) are never read: they may hold NaN."""
    if C.sparse:
        wanted = is_slot(S, C, entries)
    elif not MASKED:
        wanted = tl.full(keys.shape, True, tl.int1)
    elif C.has_left_edge and C.block_alignment > 1:
        wanted = (keys >= work.low) & (keys < work.high)
    else:
        wanted = keys < work.high
    outer, token = locate_keys(S, C, work.seq, keys, entries)
    kv_head = work.kv_head.to(tl.int64)
    k_rows = P.k + kv_head * S.k_head + outer * S.k_outer + token * S.k_token
    if C.packed_tokens:
        k, v = _load_packed_tokens(C, k_rows, wanted, P.out.dtype.element_ty)
    else:
        v_rows = k_rows if C.v_in_k else P.v + kv_head * S.v_head + outer * S.v_outer + token * S.v_token
        k, v = _load_k(C, k_rows + C.score_offset, wanted), _load_v(C, v_rows, wanted, C.kv_fp8)
        if C.kv_fp8 != "":
            k, v = _widened(C, k, False), v if C.tile.pairs else _widened(C, v, C.has_qv)
    return k, v
