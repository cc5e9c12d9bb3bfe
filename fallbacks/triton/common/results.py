"""Writes results: final ones to `out` and the LSE, partial ones to the scratch memory.

A running softmax is (weighted, peak, total): the sum of 2**(score - peak) * V, the largest base-2 score, and the sum
of the weights. The scratch memory holds every slot's weighted sums, then their peaks and totals, then for each sequence
the ordinals of its first and last split.
"""

import triton
import triton.language as tl

from attn_hal.fallbacks.triton.common.arguments import INF, LN2, LOG2E, Value
from attn_hal.fallbacks.triton.common.sequence import clamp, is_given, load_scales, query_offsets


@triton.jit
def finite_max(row_max: Value) -> Value:
    """What to subtract from scores: a row that has seen no key must not compute -inf + inf."""
    return tl.where(row_max == -INF, 0.0, row_max)


@triton.jit
def finish_rows(
    P: Value,
    S: Value,
    C: tl.constexpr,
    seq: Value,
    kv_head: Value,
    rows: Value,
    wanted: Value,
    row_max: Value,
    row_sum: Value,
) -> Value:
    """Store the wanted rows' LSE, and return the factor that turns their weighted sums into outputs."""
    empty = row_sum == 0
    if C.has_sinks:
        sink = tl.load(P.sinks + kv_head * C.group + rows % C.group).to(tl.float32) * LOG2E
    if is_given(P.lse):
        lse = tl.where(empty, -INF, row_max + tl.log2(row_sum))
        if C.has_sinks and not C.mla_conventions:
            larger = tl.maximum(lse, sink)
            lse = tl.where(tl.abs(larger) == INF, larger, larger + tl.log2(1.0 + tl.exp2(-tl.abs(lse - sink))))
        UNIT: tl.constexpr = 1.0 if C.log2_lse else LN2
        if C.mla_conventions:
            lse = tl.where(empty, INF, lse)
        offsets = query_offsets(C, seq, kv_head, rows, (S.lse_batch, S.lse_token, S.lse_head))
        tl.store(P.lse + offsets, lse * UNIT, mask=wanted)
        if C.has_max_logits:
            tl.store(P.max_logits + offsets, row_max * UNIT, mask=wanted)
    if C.has_sinks:
        row_sum += tl.exp2(sink - finite_max(row_max))
    return tl.where(empty, 0.0, 1.0 / row_sum)


@triton.jit
def out_rows(P: Value, S: Value, C: tl.constexpr, seq: Value, kv_head: Value, rows: Value) -> Value:
    tokens = 0 if C.varlen_q else S.q_tokens
    return P.out + query_offsets(C, seq, kv_head, rows, (tokens * C.heads, C.heads, 1)) * C.dim_v


@triton.jit
def _scratch_rows(S: Value, C: tl.constexpr, slot: Value, kv_head: Value, rows: Value) -> Value:
    return (slot * C.kv_heads + kv_head) * S.schedule.slot_rows + rows


@triton.jit
def partial_sums(P: Value, S: Value, C: tl.constexpr, slot: Value, kv_head: Value, rows: Value) -> Value:
    return P.scratch + _scratch_rows(S, C, slot, kv_head, rows).to(tl.int64) * C.dim_v_padded


@triton.jit
def partial_stats(P: Value, S: Value, C: tl.constexpr, slot: Value, kv_head: Value, rows: Value) -> Value:
    """The peak is here, and the total just after it."""
    return partial_sums(P, S, C, S.schedule.slots, 0, 0) + 2 * _scratch_rows(S, C, slot, kv_head, rows)


@triton.jit
def split_record(P: Value, S: Value, C: tl.constexpr, index: Value) -> Value:
    """The first ordinal is here, and the last just after it."""
    records = partial_stats(P, S, C, S.schedule.slots, 0, 0).to(tl.pointer_type(tl.int32), bitcast=True)
    return records + 2 * (index - S.schedule.first_sequence)


@triton.jit
def finish_work(P: Value, S: Value, C: tl.constexpr, work: Value, rows: Value, row_max: Value, row_sum: Value) -> Value:
    """Store the rows' LSE, or their partial statistics, and return the factor for their weighted sums."""
    wanted = rows < work.seq.q_len * C.group
    _, _, v_descale = load_scales(P, S, C, work.seq, work.kv_head)
    factor = finish_rows(P, S, C, work.seq, work.kv_head, rows, wanted & (work.slot < 0), row_max, row_sum) * v_descale
    if C.tile.splits:
        stats = partial_stats(P, S, C, work.slot, work.kv_head, rows)
        tl.store(stats, row_max, mask=wanted & (work.slot >= 0))
        tl.store(stats + 1, row_sum, mask=wanted & (work.slot >= 0))
    return factor


@triton.jit
def store_out(P: Value, S: Value, C: tl.constexpr, work: Value, rows: Value, columns: Value, values: Value) -> None:
    """`rows` and `columns` broadcast to the shape of `values`."""
    wanted = (rows < work.seq.q_len * C.group) & (columns < C.dim_v)
    tl.store(out_rows(P, S, C, work.seq, work.kv_head, rows) + columns, values, mask=wanted)


@triton.jit
def store_partial(P: Value, S: Value, C: tl.constexpr, work: Value, rows: Value, columns: Value, sums: Value) -> None:
    pointers = partial_sums(P, S, C, work.slot, work.kv_head, rows) + columns
    tl.store(pointers, sums, mask=rows < work.seq.q_len * C.group)


@triton.jit
def clear_tokens_outside_sequences(P: Value, S: Value, C: tl.constexpr, lanes: Value) -> None:
    """Packed tokens before the first offset or after the last are empty rows. `lanes` is arange(n)."""
    if C.varlen_q:
        before = clamp(tl.load(P.cu_seqlens_q), 0, S.q_tokens)
        after = clamp(tl.load(P.cu_seqlens_q + S.sequences), before, S.q_tokens)
        for n in range(tl.program_id(0), before + S.q_tokens - after, tl.num_programs(0)):
            token = tl.where(n < before, n, n - before + after).to(tl.int64)
            for base in range(0, C.heads * C.dim_v, lanes.shape[0]):
                at = base + lanes
                tl.store(P.out + token * (C.heads * C.dim_v) + at, 0.0, mask=at < C.heads * C.dim_v)
                if is_given(P.lse):
                    tl.store(P.lse + token * S.lse_token + at.to(tl.int64) * S.lse_head, -INF, mask=at < C.heads)
