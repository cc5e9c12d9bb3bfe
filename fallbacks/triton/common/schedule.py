"""Shares out the work on the device, from the real lengths, over a grid that does not depend on them.

The split kernel lays the key blocks of all its sequences end to end and cuts that line into equal parts, so a skewed
batch is as balanced as an even one. A sequence that a cut crosses leaves partial results for the combine kernel.
Where balance cannot repay the time to measure the line, every sequence is cut into the same number of pieces instead.
The tiled kernel gives one tile of rows, with all its keys, to each program.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attn_hal.fallbacks.triton.common.arguments import PLAN_WIDTH, Value
from attn_hal.fallbacks.triton.common.dependent_launch import wait_for_previous_kernel
from attn_hal.fallbacks.triton.common.results import split_record
from attn_hal.fallbacks.triton.common.sequence import block_origin, clamp, load_sequence, visible_keys


class Cursor(NamedTuple):
    """A program's place on the line of work. Among tiles or even pieces, `position` is the number of the next."""

    index: Value  # of the sequence
    start: Value  # of that sequence on the line
    position: Value
    end: Value  # of the part
    rows_done: Value


class Work(NamedTuple):
    """A tile of one KV head's rows, against a run of one sequence's keys."""

    exists: Value
    seq: Value
    kv_head: Value
    first_row: Value
    origin: Value  # of the first key block
    low: Value  # keys outside [low, high) must not be read
    high: Value
    shared_low: Value  # keys inside [shared_low, shared_high) need no mask
    shared_high: Value
    slot: Value  # in the scratch memory; -1 where the run has all the keys


@triton.jit
def _cumulative(a: Value, b: Value) -> Value:
    return a + b


@triton.jit
def _total(x: Value) -> Value:
    return tl.reduce(x, 0, _cumulative)


@triton.jit
def _extent(S: Value, C: tl.constexpr, seq: Value) -> Value:
    """A sequence's keys [low, high), the start of its first block, and its length on the line."""
    low, _ = visible_keys(S, C, seq, seq.q_len * 0)
    _, high = visible_keys(S, C, seq, seq.q_len - 1)
    origin, rows = block_origin(C, low), seq.q_len * C.group
    blocks = tl.maximum((high - origin + C.tile.block_n - 1) // C.tile.block_n, 1)
    return origin, low, high, tl.where((rows > 0) & (rows <= S.schedule.short_rows), blocks + S.schedule.overhead, 0)


@triton.jit
def _costs(P: Value, S: Value, C: tl.constexpr, indices: Value) -> Value:
    end = S.schedule.end_sequence
    _, _, _, cost = _extent(S, C, load_sequence(P, S, C, tl.minimum(indices, end - 1)))
    return tl.where(indices < end, cost, 0)


@triton.jit
def _start_of_part(P: Value, S: Value, C: tl.constexpr, lanes: Value) -> Value:
    plan = S.schedule
    part, _, _ = _split_program(S, C)
    index, start, position, end = part // plan.sequence_slots, part * 0, part, plan.slots
    if plan.parts > 0:
        first_costs = _costs(P, S, C, plan.first_sequence + lanes)
        total = _total(first_costs)
        for base in range(plan.first_sequence + PLAN_WIDTH, plan.end_sequence, PLAN_WIDTH):
            total += _total(_costs(P, S, C, base + lanes))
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
            # One reduction gives both how many sequences lie wholly behind, and their cost.
            both = _total(tl.where(behind, (costs.to(tl.int64) << 32) + 1, 0))
            passed = both.to(tl.int32)
            index, start = index + passed, start + (both >> 32).to(tl.int32)
            searching = (passed == PLAN_WIDTH) & (index < plan.end_sequence)
            if searching:
                costs = _costs(P, S, C, index + lanes)
    return Cursor(index, start, position, end, part * 0)


@triton.jit
def _cut_line(P: Value, S: Value, C: tl.constexpr, cursor: Value, cost: Value, splittable: Value) -> Value:
    """This part's stretch [first, last) of the sequence at the cursor, whether it has one, and its slot."""
    plan = S.schedule
    part, kv_head, own_row = _split_program(S, C)
    first, room = cursor.position - cursor.start, cursor.end - cursor.start
    if C.batch_invariant:
        # The cuts depend on this sequence alone. A split belongs to the part in which it starts.
        grain = tl.maximum(tl.where(splittable, (cost + plan.max_splits - 1) // plan.max_splits, cost), plan.min_share)
        ordinal = (first + grain - 1) // grain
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
    record, recording = split_record(P, S, C, cursor.index), active & (kv_head + own_row == 0)
    tl.store(record, ordinal, mask=recording & (first == 0))
    tl.store(record + 1, ordinal, mask=recording & (last == cost))
    return first, last, active, tl.where((first == 0) & (last == cost), -1, slot)


@triton.jit
def _next_segment(P: Value, S: Value, C: tl.constexpr, cursor: Value) -> Value:
    plan = S.schedule
    _, kv_head, own_row = _split_program(S, C)
    seq = load_sequence(P, S, C, cursor.index)
    origin, _low, _high, cost = _extent(S, C, seq)
    rows = seq.q_len * C.group
    splittable = rows <= plan.slot_rows
    if plan.parts > 0:
        first, last, active, slot = _cut_line(P, S, C, cursor, cost, splittable)
        finished, position = last == cost, cursor.start + last
        index, start = cursor.index + finished, tl.where(finished, position, cursor.start)
    else:
        pieces = tl.where(splittable, plan.sequence_slots, 1)
        ordinal, grain = cursor.position - cursor.index * plan.sequence_slots, (cost + pieces - 1) // pieces
        first, last = ordinal * grain, tl.minimum(ordinal * grain + grain, cost)
        active, slot = (cost > 0) & (ordinal < pieces), tl.where(pieces > 1, cursor.position, -1)
        position = cursor.position + tl.num_programs(0) // (plan.row_tiles * C.kv_heads)
        index, start = position // plan.sequence_slots, cursor.start

    first_row = own_row + cursor.rows_done
    low, high, shared_low, shared_high = tile_keys(S, C, seq, first_row, C.tile.block_m)
    high = tl.minimum(high, origin + tl.maximum(last - plan.overhead, 0) * C.tile.block_n)
    origin = tl.where(slot < 0, block_origin(C, low), origin + tl.maximum(first - plan.overhead, 0) * C.tile.block_n)
    exists = active & (first_row < rows)
    work = Work(exists, seq, kv_head, first_row, origin, low, high, shared_low, tl.minimum(shared_high, high), slot)

    # A sequence with more rows than expected takes several passes.
    rows_done = cursor.rows_done + plan.row_tiles * C.tile.block_m
    again = active & (own_row + rows_done < rows)
    index, start = tl.where(again, cursor.index, index), tl.where(again, cursor.start, start)
    position, rows_done = tl.where(again, cursor.position, position), tl.where(again, rows_done, 0)
    return work, Cursor(index, start, position, cursor.end, rows_done)


@triton.jit
def splits_of(P: Value, S: Value, C: tl.constexpr, index: Value) -> Value:
    """The slot of a sequence's first split, that of its second, after which they run on, and how many there are."""
    plan = S.schedule
    first, count = (index - plan.first_sequence) * plan.sequence_slots, plan.sequence_slots
    second = first + 1
    if plan.parts > 0:
        record = split_record(P, S, C, index)
        first_ordinal = tl.load(record)
        count = tl.load(record + 1) - first_ordinal + 1
        if not C.batch_invariant:
            first, second = plan.parts + first_ordinal, first_ordinal + 1
    return first, second, count


@triton.jit
def _split_program(S: Value, C: tl.constexpr) -> Value:
    """This program's part, KV head and first row. Programs that read the same tokens run side by side."""
    program = tl.program_id(0)
    tile, rest = program % S.schedule.row_tiles, program // S.schedule.row_tiles
    return rest // C.kv_heads, rest % C.kv_heads, tile * C.tile.block_m


@triton.jit
def _first_tile(P: Value, S: Value, C: tl.constexpr, index: Value) -> Value:
    """Leaves each packed sequence room for its tiles, and at most one more, with no prefix sum."""
    return clamp(tl.load(P.cu_seqlens_q + index), 0, S.q_tokens) * C.group // C.tile.block_m + index


@triton.jit
def locate_tile(P: Value, S: Value, C: tl.constexpr, tile: Value) -> Value:
    """A tile's sequence index, KV head and first row; the row is -1 where there is nothing to do.

    Within a sequence the last rows, which see the most keys, come first, for as many heads as fit in L2 together.
    """
    wanted = tile // C.kv_heads
    if C.varlen_q:
        index, above = tile * 0, S.sequences
        while above - index > 1:
            middle = (index + above) // 2
            reached = _first_tile(P, S, C, middle) <= wanted
            index, above = tl.where(reached, middle, index), tl.where(reached, above, middle)
        first = _first_tile(P, S, C, index)
        count = tl.maximum(_first_tile(P, S, C, index + 1) - first, 1)
    else:
        count = ((1 if C.sparse else S.q_tokens) * C.group + C.tile.block_m - 1) // C.tile.block_m
        index = wanted // count
        first = index * count
    seq = load_sequence(P, S, C, index)
    local = tile - first * C.kv_heads
    together = clamp(S.schedule.l2_keys // tl.maximum(seq.k_len, 1), 1, C.kv_heads)
    first_head = local // (count * together) * together
    together = clamp(C.kv_heads - first_head, 1, together)
    local -= first_head * count
    row, rows = (count - 1 - local // together) * C.tile.block_m, seq.q_len * C.group
    exists = (wanted >= first) & (wanted < first + count) & (row < rows) & (rows > S.schedule.short_rows)
    return index, first_head + local % together, tl.where(exists, row, -1)


@triton.jit
def tile_keys(S: Value, C: tl.constexpr, seq: Value, first_row: Value, ROWS: tl.constexpr) -> Value:
    """The keys [low, high) that some row of a tile sees, then those that all of them see."""
    low, shared_high = visible_keys(S, C, seq, first_row // C.group)
    shared_low, high = visible_keys(S, C, seq, tl.minimum((first_row + ROWS - 1) // C.group, seq.q_len - 1))
    return low, high, shared_low, shared_high


@triton.jit
def rows_work(S: Value, C: tl.constexpr, seq: Value, kv_head: Value, first_row: Value) -> Value:
    """A tile of rows against all its keys."""
    low, high, shared_low, shared_high = tile_keys(S, C, seq, first_row, C.tile.block_m)
    origin, whole = block_origin(C, low), kv_head * 0 - 1
    return Work(first_row >= 0, seq, kv_head, first_row, origin, low, high, shared_low, shared_high, whole)


@triton.jit
def tile_work(P: Value, S: Value, C: tl.constexpr, index: Value, kv_head: Value, first_row: Value) -> Value:
    """The work of a tile that `locate_tile` found."""
    return rows_work(S, C, load_sequence(P, S, C, index), kv_head, first_row)


@triton.jit
def first_cursor(P: Value, S: Value, C: tl.constexpr, lanes: Value) -> Value:
    """Where this program starts. `lanes` is arange(PLAN_WIDTH)."""
    if C.tile.splits:
        cursor = _start_of_part(P, S, C, lanes)
    else:
        tile = tl.program_id(0)
        cursor = Cursor(tile * 0, tile * 0, tile, S.schedule.tiles, tile * 0)
    return cursor


@triton.jit
def has_work(S: Value, cursor: Value) -> Value:
    return (cursor.position < cursor.end) & (cursor.index < S.schedule.end_sequence)


@triton.jit
def take_work(P: Value, S: Value, C: tl.constexpr, cursor: Value) -> Value:
    """The work at the cursor, which may not exist, and the cursor after it."""
    if C.tile.splits:
        work, cursor = _next_segment(P, S, C, cursor)
    else:
        index, kv_head, first_row = locate_tile(P, S, C, cursor.position)
        work = tile_work(P, S, C, index, kv_head, first_row)
        position = cursor.position + tl.num_programs(0)
        cursor = Cursor(cursor.index, cursor.start, position, cursor.end, cursor.rows_done)
    return work, cursor


@triton.jit
def tile_counter(P: Value) -> Value:
    """How many tiles persistent programs have claimed, beyond the one that each starts with."""
    return P.scratch.to(tl.pointer_type(tl.int32), bitcast=True)


@triton.jit
def reset_tile_counter(P: Value, S: Value, C: tl.constexpr) -> None:
    wait_for_previous_kernel(C)
    tl.store(tile_counter(P), 0)
