"""Writes results: final ones to `out` and the LSE, partial ones to the scratch memory.

After `partials_at`, the scratch memory holds every scratch row's `acc`, then every one's `row_max` and `row_sum`, then
the schedule's own records.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attn_hal.fallbacks.triton.common.arguments import INF, LN2, LOG2E, Value
from attn_hal.fallbacks.triton.common.sequence import clamp, is_given, load_scales, query_offsets
from attn_hal.fallbacks.triton.common.softmax import finite_max


class Splits(NamedTuple):
    """Partial results of some rows, which lie one split after another. A sequence's are in two such runs."""

    first_row: Value  # in the scratch memory
    head_rows: Value  # from one KV head to the next
    count: Value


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
    """Store the wanted rows' LSE, and return the factor that turns their `acc` into outputs."""
    empty = row_sum == 0
    if C.has_sinks:
        sink = tl.load(P.sinks + kv_head * C.group + rows % C.group).to(tl.float32) * LOG2E
    if is_given(P.lse):
        lse = tl.where(empty, -INF, row_max + tl.log2(row_sum))
        if C.has_sinks and C.sinks_in_lse:
            larger = tl.maximum(lse, sink)
            lse = tl.where(tl.abs(larger) == INF, larger, larger + tl.log2(1.0 + tl.exp2(-tl.abs(lse - sink))))
        UNIT: tl.constexpr = 1.0 if C.log2_lse else LN2
        if C.empty_lse_sign > 0:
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
def _partial_acc(P: Value, S: Value, C: tl.constexpr, scratch_row: Value) -> Value:
    return P.scratch + S.schedule.partials_at + scratch_row.to(tl.int64) * C.dim_v_padded


@triton.jit
def _partial_stats(P: Value, S: Value, C: tl.constexpr, scratch_row: Value) -> Value:
    return _partial_acc(P, S, C, S.schedule.scratch_rows) + 2 * scratch_row


@triton.jit
def records(P: Value, S: Value, C: tl.constexpr) -> Value:
    return _partial_stats(P, S, C, S.schedule.scratch_rows).to(tl.pointer_type(tl.int32), bitcast=True)


@triton.jit
def load_partial(P: Value, S: Value, C: tl.constexpr, runs: Value, split: Value, place: Value) -> Value:
    """A split's (acc, row_max, row_sum) at a place, which is (kv_head, rows, columns, wanted)."""
    kv_head, rows, columns, wanted = place
    first, second = runs
    in_first = first.first_row + (split * C.kv_heads + kv_head) * first.head_rows
    in_second = second.first_row + ((split - first.count) * C.kv_heads + kv_head) * second.head_rows
    row = tl.where(split < first.count, in_first, in_second) + rows
    exists = (split < first.count + second.count) & wanted
    stats = _partial_stats(P, S, C, row)  # Loaded after `acc`, these would impose their layout on it.
    row_max, row_sum = tl.load(stats, exists, -INF), tl.load(stats + 1, exists, 0.0)
    return tl.load(_partial_acc(P, S, C, row) + columns, exists, 0.0), row_max, row_sum


@triton.jit
def sum_partials(
    P: Value, S: Value, C: tl.constexpr, runs: Value, first: Value, COUNT: tl.constexpr, place: Value, row_max: Value
) -> Value:
    """COUNT splits as one, against at least this `row_max`. All loads start at once, and no value leaves its thread."""
    parts: Value = ()
    for split in tl.static_range(COUNT):
        parts += (load_partial(P, S, C, runs, first + split, place),)
        row_max = tl.maximum(row_max, parts[split][1])
    acc, row_sum = 0.0, 0.0
    for split in tl.static_range(COUNT):
        weight = tl.exp2(parts[split][1] - finite_max(row_max))
        acc, row_sum = acc + parts[split][0] * weight, row_sum + parts[split][2] * weight
    return acc, row_max, row_sum


@triton.jit
def finish_work(P: Value, S: Value, C: tl.constexpr, work: Value, rows: Value, row_max: Value, row_sum: Value) -> Value:
    """Store the rows' LSE, or their partial statistics, and return the factor for their `acc`."""
    wanted = rows < work.seq.q_len * C.group
    _, _, v_descale = load_scales(P, S, C, work.seq, work.kv_head)
    factor = finish_rows(P, S, C, work.seq, work.kv_head, rows, wanted & (work.slot < 0), row_max, row_sum) * v_descale
    stats = _partial_stats(P, S, C, work.slot + rows)
    tl.store(stats, row_max, mask=wanted & (work.slot >= 0))
    tl.store(stats + 1, row_sum, mask=wanted & (work.slot >= 0))
    return factor


@triton.jit
def store_out(P: Value, S: Value, C: tl.constexpr, work: Value, rows: Value, columns: Value, values: Value) -> None:
    """`rows` and `columns` broadcast to the shape of `values`."""
    wanted = (rows < work.seq.q_len * C.group) & (columns < C.dim_v)
    tl.store(out_rows(P, S, C, work.seq, work.kv_head, rows) + columns, values, mask=wanted)


@triton.jit
def store_partial(P: Value, S: Value, C: tl.constexpr, work: Value, rows: Value, columns: Value, acc: Value) -> None:
    tl.store(_partial_acc(P, S, C, work.slot + rows) + columns, acc, mask=rows < work.seq.q_len * C.group)


@triton.jit
def clear_tokens_outside_sequences(P: Value, S: Value, C: tl.constexpr, threads: Value) -> None:
    """Varlen tokens before the first offset or after the last are empty rows. `threads` is arange(n)."""
    if C.varlen_q:
        before = clamp(tl.load(P.cu_seqlens_q), 0, S.q_tokens)
        after = clamp(tl.load(P.cu_seqlens_q + S.sequences), before, S.q_tokens)
        for n in range(tl.program_id(0), before + S.q_tokens - after, tl.num_programs(0)):
            token = tl.where(n < before, n, n - before + after).to(tl.int64)
            for base in range(0, C.heads * C.dim_v, threads.shape[0]):
                at = base + threads
                tl.store(P.out + token * (C.heads * C.dim_v) + at, 0.0, mask=at < C.heads * C.dim_v)
                if is_given(P.lse):
                    tl.store(P.lse + token * S.lse_token + at.to(tl.int64) * S.lse_head, -INF, mask=at < C.heads)
