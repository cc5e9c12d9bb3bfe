"""The schedule for a batch whose sequences have about as many rows each, as in decode. It needs no plan kernel.

The key blocks of all the sequences are laid end to end and cut into equal parts (stream-K), so a skewed batch is as
balanced as an even one. A sequence that a cut crosses leaves partial results for the combine kernel. Where balance
cannot repay the time to measure the line, every sequence is cut into the same number of pieces instead.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attn_hal.fallbacks.triton.common.arguments import PLAN_WIDTH, Value
from attn_hal.fallbacks.triton.common.mask import visible_keys
from attn_hal.fallbacks.triton.common.results import Splits, records
from attn_hal.fallbacks.triton.common.sequence import clamp, load_sequence
from attn_hal.fallbacks.triton.common.work import block_origin, ceil_div, key_range, whole_tile


class Cursor(NamedTuple):
    """A program's place on the line of work. Among even pieces, `position` is the number of the next."""

    index: Value  # of the sequence
    start: Value  # of that sequence on the line
    position: Value
    end: Value  # of the part
    rows_done: Value


@triton.jit
def _cumulative(a: Value, b: Value) -> Value:
    return a + b


@triton.jit
def _total(x: Value) -> Value:
    return tl.reduce(x, 0, _cumulative)


@triton.jit
def _extent(P: Value, S: Value, C: tl.constexpr, seq: Value) -> Value:
    """The start of a sequence's first block, and its length on the line."""
    low, _ = visible_keys(P, S, C, seq, seq.q_len * 0)
    _, high = visible_keys(P, S, C, seq, seq.q_len - 1)
    origin, rows = block_origin(C, low), seq.q_len * C.group
    blocks = tl.maximum(ceil_div(high - origin, C.tile.block_n), 1)
    return origin, tl.where((rows > 0) & (rows <= S.schedule.short_rows), blocks + S.schedule.overhead, 0)


@triton.jit
def _costs(P: Value, S: Value, C: tl.constexpr, indices: Value) -> Value:
    end = S.schedule.end_sequence
    _, cost = _extent(P, S, C, load_sequence(P, S, C, tl.minimum(indices, end - 1)))
    return tl.where(indices < end, cost, 0)


@triton.jit
def start_on_line(P: Value, S: Value, C: tl.constexpr, threads: Value) -> Value:
    plan = S.schedule
    part, _, _ = _split_program(S, C)
    index, start, position, end = part // plan.sequence_slots, part * 0, part, plan.slots
    if plan.parts > 0:
        first_costs = _costs(P, S, C, plan.first_sequence + threads)
        total = _total(first_costs)
        for base in range(plan.first_sequence + PLAN_WIDTH, plan.end_sequence, PLAN_WIDTH):
            total += _total(_costs(P, S, C, base + threads))
        looks_even = total % (plan.end_sequence - plan.first_sequence) == 0
        most = total if C.batch_invariant else total // plan.min_share
        parts = clamp(most, 1, tl.where(looks_even, plan.even_parts, plan.parts))
        share, rest = total // parts, total % parts
        position = part * share + part * rest // parts
        end = tl.where(part < parts, (part + 1) * share + (part + 1) * rest // parts, 0)
        index, costs = plan.first_sequence, first_costs
        searching = position < end
        while searching:
            behind = start + tl.associative_scan(costs, 0, _cumulative) <= position
            # After one 64-bit sum of both, ptxas would take every later branch as divergent on Triton 3.9.
            passed = _total(behind.to(tl.int32))
            index, start = index + passed, start + _total(tl.where(behind, costs, 0))
            beyond = (passed == PLAN_WIDTH) & (index < plan.end_sequence)
            if beyond:
                costs = _costs(P, S, C, index + threads)
            searching = beyond  # Triton 3.4 crashes if a loop's condition is assigned before its last tensor.
    return Cursor(index, start, position, end, part * 0)


@triton.jit
def _split_record(P: Value, S: Value, C: tl.constexpr, index: Value) -> Value:
    """The ordinal of a sequence's first split is here, and that of its last just after it."""
    return records(P, S, C) + 2 * (index - S.schedule.first_sequence)


@triton.jit
def slot_row(S: Value, C: tl.constexpr, slot: Value, kv_head: Value) -> Value:
    """A slot has `slot_rows` scratch rows for each KV head."""
    return (slot * C.kv_heads + kv_head) * S.schedule.slot_rows


@triton.jit
def _cut_line(P: Value, S: Value, C: tl.constexpr, cursor: Value, cost: Value, splittable: Value) -> Value:
    """This part's stretch [first, last) of the sequence at the cursor, whether it has one, and its slot."""
    plan = S.schedule
    part, kv_head, own_row = _split_program(S, C)
    first, room = cursor.position - cursor.start, cursor.end - cursor.start
    if C.batch_invariant:
        # The cuts depend on this sequence alone. A split belongs to the part in which it starts.
        grain = tl.maximum(tl.where(splittable, ceil_div(cost, plan.max_splits), cost), plan.min_share)
        ordinal = ceil_div(first, grain)
        first = ordinal * grain
        last = tl.minimum(first + grain, cost)
        active = (first < cost) & (first < room)
        slot = (cursor.index - plan.first_sequence) * plan.sequence_slots + ordinal
    else:
        last = tl.where(splittable, tl.minimum(room, cost), cost)
        active = (cost > 0) & (splittable | (first == 0))
        ordinal = part
        slot = tl.where(first == 0, plan.parts + part, part)
    # The combine kernel finds a sequence's splits by these ordinals, which rise by one from each to the next.
    record, recording = _split_record(P, S, C, cursor.index), active & (kv_head + own_row == 0)
    tl.store(record, ordinal, mask=recording & (first == 0))
    tl.store(record + 1, ordinal, mask=recording & (last == cost))
    return first, last, active, tl.where((first == 0) & (last == cost), -1, slot)


@triton.jit
def take_from_line(P: Value, S: Value, C: tl.constexpr, cursor: Value) -> Value:
    plan = S.schedule
    _, kv_head, own_row = _split_program(S, C)
    seq = load_sequence(P, S, C, cursor.index)
    origin, cost = _extent(P, S, C, seq)
    rows = seq.q_len * C.group
    splittable = rows <= plan.slot_rows
    if plan.parts > 0:
        first, last, active, slot = _cut_line(P, S, C, cursor, cost, splittable)
        finished, position = last == cost, cursor.start + last
        index, start = cursor.index + finished, tl.where(finished, position, cursor.start)
    else:
        pieces = tl.where(splittable, plan.sequence_slots, 1)
        ordinal, grain = cursor.position - cursor.index * plan.sequence_slots, ceil_div(cost, pieces)
        first, last = ordinal * grain, tl.minimum(ordinal * grain + grain, cost)
        active, slot = (cost > 0) & (ordinal < pieces), tl.where(pieces > 1, cursor.position, -1)
        position = cursor.position + tl.num_programs(0) // (plan.row_tiles * C.kv_heads)
        index, start = position // plan.sequence_slots, cursor.start

    first_row = own_row + cursor.rows_done
    whole = whole_tile(P, S, C, seq, kv_head, tl.where(active & (first_row < rows), first_row, -1))
    high = tl.minimum(whole.high, origin + tl.maximum(last - plan.overhead, 0) * C.tile.block_n)
    origin = tl.where(slot < 0, whole.origin, origin + tl.maximum(first - plan.overhead, 0) * C.tile.block_n)
    work = key_range(whole, origin, high, tl.where(slot < 0, -1, slot_row(S, C, slot, kv_head)))

    # A sequence with more rows than expected takes several passes.
    rows_done = cursor.rows_done + plan.row_tiles * C.tile.block_m
    again = active & (own_row + rows_done < rows)
    index, start = tl.where(again, cursor.index, index), tl.where(again, cursor.start, start)
    position, rows_done = tl.where(again, cursor.position, position), tl.where(again, rows_done, 0)
    return work, Cursor(index, start, position, cursor.end, rows_done)


@triton.jit
def splits_on_line(P: Value, S: Value, C: tl.constexpr, index: Value) -> Value:
    plan = S.schedule
    first, count = (index - plan.first_sequence) * plan.sequence_slots, plan.sequence_slots
    second = first + 1
    if plan.parts > 0:
        record = _split_record(P, S, C, index)
        first_ordinal = tl.load(record)
        count = tl.load(record + 1) - first_ordinal + 1
        if not C.batch_invariant:
            first, second = plan.parts + first_ordinal, first_ordinal + 1
    rows = plan.slot_rows
    return Splits(slot_row(S, C, first, 0), rows, 1), Splits(slot_row(S, C, second, 0), rows, count - 1)


@triton.jit
def _split_program(S: Value, C: tl.constexpr) -> Value:
    """This program's part, KV head and first row. Programs that read the same tokens run side by side."""
    program = tl.program_id(0)
    tile, rest = program % S.schedule.row_tiles, program // S.schedule.row_tiles
    return rest // C.kv_heads, rest % C.kv_heads, tile * C.tile.block_m
