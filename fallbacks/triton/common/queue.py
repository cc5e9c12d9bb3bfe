"""The schedule for any mix of decode, verify, extend and prefill: persistent programs claim work from two queues.

`plan_queues` fills them from the real lengths. One holds the tiles whose pace arithmetic sets, the other those whose
pace memory sets. Some programs start on each, so that the two overlap, and take from the other when theirs is empty.
Where every tile is short, a plan and the claims would cost more than they gain, and the programs take tiles in turn.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attn_hal.fallbacks.triton.common.arguments import Value
from attn_hal.fallbacks.triton.common.prefixes import entry_count, group_of, load_entry
from attn_hal.fallbacks.triton.common.results import Splits, records
from attn_hal.fallbacks.triton.common.sequence import clamp, scratch_integers
from attn_hal.fallbacks.triton.common.work import block_count, ceil_div, split_of, whole_tile

# The plan's header, which starts the scratch memory: each queue's next ticket, each one's length, the programs that
# start on the first, and how many rows were split.
NEXT_TICKET, LENGTH, COMPUTE_PROGRAMS, SPLIT_ROWS = tl.constexpr(0), tl.constexpr(2), tl.constexpr(4), tl.constexpr(5)
HEADER_FLOATS = 32
# Its tables. By rank: the entry, and its first ticket in each queue. By entry: its splits, its first slot, and
# how many rows were split before it. The last five are the plan kernel's own.
ORDER, FIRST_TICKET, SPLIT_COUNT = tl.constexpr(0), tl.constexpr(1), tl.constexpr(3)
FIRST_SLOT, ROWS_BEFORE, DEMAND, TABLES = tl.constexpr(4), tl.constexpr(5), tl.constexpr(6), tl.constexpr(11)
# Split rows are counted in multiples of this, so that no block of the combine kernel has two KV heads.
ROW_MULTIPLE = tl.constexpr(4)
# A search narrows by this much for each wait on memory.
_WAYS = tl.constexpr(4)


class Cursor(NamedTuple):
    queue: Value
    ticket: Value  # -1 where it has to be claimed
    length: Value  # of that queue. With no plan, the tickets of the rounds before this one.
    other_length: Value
    queues_left: Value


@triton.jit
def plan_table(P: Value, S: Value, C: tl.constexpr, which: Value) -> Value:
    return records(P, S, C) + which * entry_count(S, C)


@triton.jit
def _last_at_most(table: Value, count: Value, value: Value, SCALE: tl.constexpr = 1, SLOPE: tl.constexpr = 0) -> Value:
    """The last i at which the rising `table[i] * SCALE + i * SLOPE` is at most `value`, and how far below it is."""
    index, above, found = value * 0, count, value * 0
    while above - index > 1:
        below, step = index, ceil_div(above - index, _WAYS)
        for way in tl.static_range(1, _WAYS):
            at = tl.minimum(below + way * step, above - 1)
            probe = tl.load(table + at) * SCALE + at * SLOPE
            index, found = tl.where(probe <= value, at, index), tl.where(probe <= value, probe, found)
        above = tl.minimum(index + step, above)
    return index, value - found


@triton.jit
def start_in_queue(P: Value, S: Value) -> Value:
    """A program's first ticket follows from its number."""
    ticket = tl.program_id(0)
    queue, length, other_length = ticket * 0, ticket * 0, ticket * 0
    if S.schedule.programs > 0:
        header = scratch_integers(P)
        first_of_second = tl.load(header + COMPUTE_PROGRAMS)
        lengths = tl.load(header + LENGTH), tl.load(header + LENGTH + 1)
        second = ticket >= first_of_second
        queue, ticket = second.to(tl.int32), tl.where(second, ticket - first_of_second, ticket)
        length, other_length = tl.where(second, lengths[1], lengths[0]), tl.where(second, lengths[0], lengths[1])
    return Cursor(queue, ticket, length, other_length, queue * 0 + 2)


@triton.jit
def _place_tile(S: Value, C: tl.constexpr, keys: Value, tiles: Value, local: Value) -> Value:
    """A KV head and a first row. The last rows, which see the most keys, come first, for as many heads as fit in L2."""
    # Counting from the end puts the fewest heads first. At the end they would leave the device half idle.
    local = tiles * C.kv_heads - 1 - local
    kv_head, tile = local % C.kv_heads, local // C.kv_heads
    if keys > S.schedule.l2_keys // C.kv_heads:
        together = clamp(S.schedule.l2_keys // keys, 1, C.kv_heads)
        first_head = local // (tiles * together) * together
        together = clamp(C.kv_heads - first_head, 1, together)
        local -= first_head * tiles
        kv_head, tile = first_head + local % together, local // together
    return kv_head, tile * C.tile.block_m


@triton.jit
def is_partial(first_key: Value, splits: Value) -> Value:
    """Whether an entry's results go through the combine kernel."""
    return (splits > 1) | (first_key != 0)


@triton.jit
def _claim(P: Value, S: Value, C: tl.constexpr, cursor: Value) -> Value:
    """An entry, a ticket's place among its own (-1 for none), its splits and first slot, and the cursor after."""
    queue, ticket, length, other_length, queues_left = cursor
    if ticket < 0:
        ticket = tl.atomic_add(scratch_integers(P) + NEXT_TICKET + queue, 1, sem="relaxed")
    exists, first_tickets = ticket < length, plan_table(P, S, C, FIRST_TICKET + queue)
    rank, local = _last_at_most(first_tickets, entry_count(S, C), tl.where(exists, ticket, 0))
    entry = tl.load(plan_table(P, S, C, ORDER) + rank)
    splits, slot = tl.load(plan_table(P, S, C, SPLIT_COUNT) + entry), tl.load(plan_table(P, S, C, FIRST_SLOT) + entry)
    if not exists:
        queue, length, queues_left, local = 1 - queue, other_length, queues_left - 1, local * 0 - 1
    return entry, local, splits, slot, Cursor(queue, ticket * 0 - 1, length, other_length, queues_left)


@triton.jit
def _take_in_turn(P: Value, S: Value, C: tl.constexpr, cursor: Value) -> Value:
    """The same with no plan. Each sequence has a ticket for each tile, and perhaps for one more that is empty."""
    ticket, programs, zero = cursor.ticket, tl.num_programs(0), cursor.ticket * 0
    if C.varlen_q:
        # With each sequence padded by just under a tile, its offset alone says where its tiles start.
        last_row, PADDING = (ticket // C.kv_heads + 1) * C.tile.block_m - 1, C.tile.block_m - C.row_step
        index, place = _last_at_most(P.cu_seqlens_q, S.sequences, last_row, C.group, PADDING)
        local = place // C.tile.block_m * C.kv_heads + ticket % C.kv_heads
    else:
        each = S.schedule.row_tiles * C.kv_heads
        index, local = ticket // each, ticket % each
    # Moving up by one in each round keeps a program from meeting the same tile of every sequence.
    next_round = cursor.length + programs
    ticket = tl.where(ticket + 1 == next_round, next_round, ticket + programs + 1)
    more = (ticket < S.schedule.tickets).to(tl.int32)
    return index, local, zero + 1, zero, Cursor(zero, ticket, next_round, zero, more)


@triton.jit
def take_from_queue(P: Value, S: Value, C: tl.constexpr, cursor: Value) -> Value:
    if S.schedule.programs > 0:
        entry, local, splits, slot, cursor = _claim(P, S, C, cursor)
    else:
        entry, local, splits, slot, cursor = _take_in_turn(P, S, C, cursor)
    seq, exists = load_entry(P, S, C, entry), local >= 0
    rows = seq.q_len * C.group
    tiles = tl.maximum(ceil_div(rows, C.tile.block_m), 1)
    # The next tile's loads wait for this, and each division takes as long as a load.
    ordinal, keys = local * 0, seq.k_len
    if splits > 1:
        ordinal, local, keys = local // (tiles * C.kv_heads), local % (tiles * C.kv_heads), keys // splits
    exists &= (ordinal < splits) & (local < tiles * C.kv_heads) & (rows > S.schedule.short_rows)
    kv_head, first_row = _place_tile(S, C, keys, tiles, tl.where(exists, local, 0))
    whole = whole_tile(P, S, C, seq, kv_head, tl.where(exists, first_row, -1))
    blocks = block_count(C, whole)
    if splits > 1:
        blocks = ceil_div(blocks, splits)
    slot = tl.where(is_partial(seq.first_key, splits), slot + (ordinal * C.kv_heads + kv_head) * rows, -1)
    return split_of(C, whole, ordinal, blocks, slot), cursor


@triton.jit
def _splits_of(P: Value, S: Value, C: tl.constexpr, entry: Value, tokens: Value, first_token: Value) -> Value:
    first_row = tl.load(plan_table(P, S, C, FIRST_SLOT) + entry) + first_token * C.group
    return Splits(first_row, tokens * C.group, tl.load(plan_table(P, S, C, SPLIT_COUNT) + entry))


@triton.jit
def find_split_row(P: Value, S: Value, C: tl.constexpr, row: Value) -> Value:
    """The sequence that has this one of all the split rows, the row's place among that sequence's, and its splits."""
    entry, place = _last_at_most(plan_table(P, S, C, ROWS_BEFORE), entry_count(S, C), row)
    seq = load_entry(P, S, C, entry)
    shared = Splits(0, 0, 0)
    if C.shares_prefixes:
        group, tokens, first_token = group_of(P, S, entry, seq.first_key > 0)
        first_row, head_rows, count = _splits_of(P, S, C, group, tokens, first_token)
        shared = Splits(first_row, head_rows, tl.where(seq.first_key > 0, count, 0))
    return seq, place, (shared, _splits_of(P, S, C, entry, seq.q_len, 0))
