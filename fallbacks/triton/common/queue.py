"""The schedule for any mix of decode, verify, extend and prefill: persistent programs claim work from two queues.

`plan_queues` fills them from the real lengths. One holds the tiles whose pace arithmetic sets, the other those whose
pace memory sets. Some programs start on each, so that the two overlap, and take from the other when theirs is empty.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attn_hal.fallbacks.triton.common.arguments import Value
from attn_hal.fallbacks.triton.common.results import Splits, records
from attn_hal.fallbacks.triton.common.sequence import clamp, load_sequence
from attn_hal.fallbacks.triton.common.work import block_count, ceil_div, split_of, whole_tile

# The plan's header: each queue's next ticket, each one's length, the programs that start on the first, and how many
# rows were split.
NEXT_TICKET, LENGTH, COMPUTE_PROGRAMS, SPLIT_ROWS = tl.constexpr(0), tl.constexpr(2), tl.constexpr(4), tl.constexpr(5)
# Its tables. By rank: the sequence, and its first ticket in each queue. By sequence: its splits, its first slot, and
# how many rows were split before it.
ORDER, FIRST_TICKET, SPLIT_COUNT = tl.constexpr(0), tl.constexpr(1), tl.constexpr(3)
FIRST_SLOT, ROWS_BEFORE, TABLES = tl.constexpr(4), tl.constexpr(5), tl.constexpr(6)
# Split rows are counted in multiples of this, so that no block of the combine kernel has two KV heads.
ROW_MULTIPLE = tl.constexpr(4)


class Cursor(NamedTuple):
    queue: Value
    ticket: Value  # -1 where it has to be claimed
    length: Value  # of that queue
    other_length: Value
    queues_left: Value


@triton.jit
def plan_header(P: Value) -> Value:
    return P.scratch.to(tl.pointer_type(tl.int32), bitcast=True)


@triton.jit
def plan_table(P: Value, S: Value, C: tl.constexpr, which: Value) -> Value:
    return records(P, S, C) + which * S.sequences


@triton.jit
def _last_at_most(rising: Value, count: Value, value: Value) -> Value:
    """The last place in a table whose entry is at most `value`, and how far `value` is past that entry."""
    index, above, entry = value * 0, count, value * 0
    while above - index > 1:
        middle = (index + above) // 2
        probe = tl.load(rising + middle)
        reached = probe <= value
        index, above = tl.where(reached, middle, index), tl.where(reached, above, middle)
        entry = tl.where(reached, probe, entry)
    return index, value - entry


@triton.jit
def start_in_queue(P: Value, S: Value) -> Value:
    """A program's first ticket follows from its number."""
    ticket = tl.program_id(0)
    queue, length, other_length = ticket * 0, ticket * 0, ticket * 0
    if S.schedule.programs > 0:
        header = plan_header(P)
        first_of_second = tl.load(header + COMPUTE_PROGRAMS)
        lengths = tl.load(header + LENGTH), tl.load(header + LENGTH + 1)
        second = ticket >= first_of_second
        queue, ticket = second.to(tl.int32), tl.where(second, ticket - first_of_second, ticket)
        length, other_length = tl.where(second, lengths[1], lengths[0]), tl.where(second, lengths[0], lengths[1])
    return Cursor(queue, ticket, length, other_length, queue * 0 + 2)


@triton.jit
def _place_tile(S: Value, C: tl.constexpr, keys: Value, tiles: Value, local: Value) -> Value:
    """A KV head and a first row. The last rows, which see the most keys, come first, for as many heads as fit in L2."""
    together = clamp(S.schedule.l2_keys // tl.maximum(keys, 1), 1, C.kv_heads)
    first_head = local // (tiles * together) * together
    together = clamp(C.kv_heads - first_head, 1, together)
    local -= first_head * tiles
    return first_head + local % together, (tiles - 1 - local // together) * C.tile.block_m


@triton.jit
def take_from_queue(P: Value, S: Value, C: tl.constexpr, cursor: Value) -> Value:
    queue, ticket, length, other_length, queues_left = cursor
    if S.schedule.programs > 0:
        if ticket < 0:
            ticket = tl.atomic_add(plan_header(P) + NEXT_TICKET + queue, 1, sem="relaxed")
        exists = ticket < length
        rank, local = _last_at_most(plan_table(P, S, C, FIRST_TICKET + queue), S.sequences, tl.where(exists, ticket, 0))
        index = tl.load(plan_table(P, S, C, ORDER) + rank)
        splits = tl.load(plan_table(P, S, C, SPLIT_COUNT) + index)
        slot = tl.load(plan_table(P, S, C, FIRST_SLOT) + index)
        if not exists:
            queue, length, queues_left = 1 - queue, other_length, queues_left - 1
    else:
        # With no plan, each program has one tile.
        each = S.schedule.row_tiles * C.kv_heads
        exists, index, local = ticket >= 0, ticket // each, ticket % each
        splits, slot, queues_left = ticket * 0 + 1, ticket * 0, ticket * 0
    seq = load_sequence(P, S, C, index)
    rows = seq.q_len * C.group
    tiles = tl.maximum(ceil_div(rows, C.tile.block_m), 1)
    ordinal, local = local // (tiles * C.kv_heads), local % (tiles * C.kv_heads)
    kv_head, first_row = _place_tile(S, C, seq.k_len // splits, tiles, local)
    exists &= (ordinal < splits) & (rows > S.schedule.short_rows)
    whole = whole_tile(P, S, C, seq, kv_head, tl.where(exists, first_row, -1))
    slot = tl.where(splits > 1, slot + (ordinal * C.kv_heads + kv_head) * rows, -1)
    work = split_of(C, whole, ordinal, ceil_div(block_count(C, whole), splits), slot)
    return work, Cursor(queue, ticket * 0 - 1, length, other_length, queues_left)


@triton.jit
def find_split_row(P: Value, S: Value, C: tl.constexpr, row: Value) -> Value:
    """The sequence that has this one of all the split rows, the row's place among that sequence's, and its splits."""
    index, place = _last_at_most(plan_table(P, S, C, ROWS_BEFORE), S.sequences, row)
    seq = load_sequence(P, S, C, index)
    first, rows = tl.load(plan_table(P, S, C, FIRST_SLOT) + index), seq.q_len * C.group
    return seq, place, Splits(first, first + C.kv_heads * rows, rows, tl.load(plan_table(P, S, C, SPLIT_COUNT) + index))
