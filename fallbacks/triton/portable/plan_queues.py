"""One program that plans a mixed batch from its real lengths: how to split each sequence's keys, and in which order.

It tries several limits on the length of a piece of work, estimates when the last program would end under each, and
takes the best. Time is counted in what a full tile takes for one block of keys.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attn_hal.fallbacks.triton.common.arguments import INF, Value
from attn_hal.fallbacks.triton.common.dependent_launch import wait_for_previous_kernel
from attn_hal.fallbacks.triton.common.prefixes import entry_count, load_entry
from attn_hal.fallbacks.triton.common.queue import (
    COMPUTE_PROGRAMS,
    DEMAND,
    FIRST_SLOT,
    FIRST_TICKET,
    LENGTH,
    NEXT_TICKET,
    ORDER,
    ROW_MULTIPLE,
    ROWS_BEFORE,
    SPLIT_COUNT,
    SPLIT_ROWS,
    TABLES,
    is_partial,
    plan_table,
)
from attn_hal.fallbacks.triton.common.sequence import clamp, scratch_integers
from attn_hal.fallbacks.triton.common.work import ceil_div, tile_keys

# Entries that are sorted together. The second number of them meet all the candidates together, and are quicker to sort.
_MANY, _FEW = tl.constexpr(128), tl.constexpr(32)
_CANDIDATES = tl.constexpr(32)
# The time to start and finish a piece of work, and the shortest piece worth cutting.
_START_TIME, _SHORTEST = tl.constexpr(2.0), tl.constexpr(2.0)
# With a shorter share than this, a program that starts a second piece delays the whole batch.
_LONG_SHARE = tl.constexpr(16.0)
# The time that the combine kernel takes once it has anything to do.
_COMBINE_TIME = tl.constexpr(1.5)
# What a GPU computes while it reads one byte. Data-centre GPUs lie within a factor of two of this.
_FLOPS_PER_BYTE = tl.constexpr(150.0)
# Division is approximate, and must not round a whole number up.
_ROUNDING = tl.constexpr(1e-3)


class Demand(NamedTuple):
    """What each of some entries asks for."""

    first_key: Value
    rows: Value  # 0 where it has no part in this launch
    tiles: Value  # over all KV heads
    blocks: Value  # of its longest tile
    pace: Value  # the time for one block of that tile
    time: Value  # of all its tiles
    memory_bound: Value


# Each reduction across warps waits at barriers of its own, so several are taken as one.
@triton.jit
def three_sums_and_max(a: Value, b: Value, c: Value, d: Value, e: Value, f: Value, g: Value, h: Value) -> Value:
    return a + e, b + f, c + g, tl.maximum(d, h)


@triton.jit
def _two_sums(a: Value, b: Value, c: Value, d: Value) -> Value:
    return a + c, b + d


@triton.jit
def _blocks_seen(P: Value, S: Value, C: tl.constexpr, seq: Value, first_row: Value) -> Value:
    low, high, _, _ = tile_keys(P, S, C, seq, first_row, S.schedule.block_m)
    return tl.maximum(tl.ceil((high - low).to(tl.float32) * (1.0 / S.schedule.block_n)), 1.0)


@triton.jit
def _pace(S: Value, rows: Value) -> Value:
    """A kernel that skips a tile's empty rows still has to wait for its keys."""
    plan = S.schedule
    computed = tl.minimum(
        tl.ceil(rows.to(tl.float32) * (1.0 / plan.row_grain) - _ROUNDING) * plan.row_grain, plan.block_m.to(tl.float32)
    )
    return 0.44 + computed * (0.56 / plan.block_m)


@triton.jit
def _as_demand(S: Value, kept: Value) -> Value:
    """From what is kept of it, where floats are their bits."""
    first_key, rows, tiles, blocks, time = kept
    blocks, time = blocks.to(tl.float32, bitcast=True), time.to(tl.float32, bitcast=True)
    return Demand(first_key, rows, tiles, blocks, _pace(S, rows), time, 2 * rows <= S.schedule.block_m)


@triton.jit
def _measure_demand(P: Value, S: Value, C: tl.constexpr, indices: Value) -> Value:
    """It is kept for `_load_demand`."""
    plan, exists = S.schedule, indices < entry_count(S, C)
    seq = load_entry(P, S, C, tl.minimum(indices, entry_count(S, C) - 1))
    rows = seq.q_len * C.group
    rows = tl.where(exists & (rows > plan.short_rows), rows, 0)
    tiles = ceil_div(rows, plan.block_m)
    last_row = tl.maximum(tiles - 1, 0) * plan.block_m
    time = (tiles - 1 + _pace(S, rows - last_row)) * _blocks_seen(P, S, C, seq, last_row // 2) * C.kv_heads
    blocks, time = tl.where(rows > 0, _blocks_seen(P, S, C, seq, last_row), 0.0), tl.where(rows > 0, time, 0.0)
    kept = seq.first_key, rows, tiles * C.kv_heads, blocks.to(tl.int32, bitcast=True), time.to(tl.int32, bitcast=True)
    for field in tl.static_range(len(kept)):
        tl.store(plan_table(P, S, C, DEMAND + field) + indices, kept[field], exists)
    return _as_demand(S, kept)


@triton.jit
def _load_demand(P: Value, S: Value, C: tl.constexpr, indices: Value) -> Value:
    kept: Value = ()
    for field in tl.static_range(TABLES - DEMAND):
        kept += (tl.load(plan_table(P, S, C, DEMAND + field) + indices, indices < entry_count(S, C), 0),)
    return _as_demand(S, kept)


@triton.jit
def _totals(P: Value, S: Value, C: tl.constexpr, WIDTH: tl.constexpr) -> Value:
    """The time of the compute-bound work, of the memory-bound, of reading every key once, and of the longest tile."""
    zeros = tl.zeros([WIDTH], tl.float32)
    compute, memory, blocks, longest = zeros, zeros, zeros, zeros
    for first in range(0, entry_count(S, C), WIDTH):
        demand = _measure_demand(P, S, C, first + tl.arange(0, WIDTH))
        compute += tl.where(demand.memory_bound, 0.0, demand.time)
        memory += tl.where(demand.memory_bound, demand.time, 0.0)
        blocks, longest = blocks + demand.blocks, tl.maximum(longest, demand.blocks * demand.pace)
    KEY_BYTES: tl.constexpr = (C.dim + C.dim_v) * (P.k.dtype.element_ty.primitive_bitwidth // 8)
    ROW_FLOPS: tl.constexpr = 2 * (C.dim + C.dim_v * (2 if C.has_qv else 1))
    compute, memory, blocks, longest = tl.reduce((compute, memory, blocks, longest), 0, three_sums_and_max)
    reading = blocks * (C.kv_heads * KEY_BYTES * _FLOPS_PER_BYTE / ROW_FLOPS) / S.schedule.block_m
    return compute, memory, reading, longest


@triton.jit
def _limit(candidate: Value, fair: Value) -> Value:
    """A little more than a program's fair share, over 1 to 7 rounds. The first four are longer, and one is endless."""
    rounds, step = candidate // 4, (candidate % 4 + 1).to(tl.float32)
    limit = tl.where(rounds > 0, fair * (1.0 + 0.02 * step * step) / tl.maximum(rounds, 1), fair * step * 0.9)
    return tl.where(candidate == 0, INF, tl.maximum(limit, _SHORTEST))


@triton.jit
def _split_count(S: Value, demand: Value, rate: Value, filler: Value) -> Value:
    """`rate` and `filler` are the inverses of the limit, and of that for memory-bound work."""
    rate = tl.where(demand.memory_bound & (rate > 0), tl.maximum(rate, filler), rate)
    return clamp(tl.ceil(demand.blocks * demand.pace * rate), 1.0, S.schedule.max_splits.to(tl.float32))


@triton.jit
def _best_limit(P: Value, S: Value, C: tl.constexpr, totals: Value, filler: Value) -> Value:
    """The best limit, and the time of the longest piece under it."""
    plan = S.schedule
    compute, memory, _, longest = totals
    limits = _limit(tl.arange(0, _CANDIDATES), (compute + memory) / plan.programs)
    zeros, rates = tl.zeros([_FEW, _CANDIDATES], tl.float32), 1.0 / limits[None, :]
    busy, count, long_count, long_time, piece, slots = zeros, zeros, zeros, zeros, zeros, zeros
    # A row's partial result is written and read again, in float32.
    row_time = 5.0 * C.dim_v_padded / (C.dim + C.dim_v) / plan.block_n
    upcoming = _load_demand(P, S, C, tl.arange(0, _FEW)[:, None])
    for first in range(0, entry_count(S, C), _FEW):
        demand, upcoming = upcoming, _load_demand(P, S, C, first + _FEW + tl.arange(0, _FEW)[:, None])
        splits = _split_count(S, demand, rates, filler)
        pieces, partial = splits * demand.tiles, is_partial(demand.first_key, splits)
        rows = tl.where(partial, splits * (demand.rows * C.kv_heads), 0.0)
        time = demand.time + pieces * _START_TIME + rows * row_time
        each = tl.ceil(demand.blocks / splits - _ROUNDING) * demand.pace
        is_long = 2 * each > tl.minimum(limits, longest)[None, :]
        busy, count, slots, piece = busy + time, count + pieces, slots + rows, tl.maximum(piece, each)
        long_count, long_time = long_count + tl.where(is_long, pieces, 0.0), long_time + tl.where(is_long, time, 0.0)
    busy, count, slots, piece = tl.reduce((busy, count, slots, piece), 0, three_sums_and_max)
    long_count, long_time = tl.reduce((long_count, long_time), 0, _two_sums)
    # Long pieces run in whole rounds, and short ones fill the gaps. Those that don't fit take at least one more.
    in_rounds = tl.ceil((long_count - 0.5) / plan.programs) * long_time / tl.maximum(long_count, 1.0)
    short_piece = (busy - long_time) / tl.maximum(count - long_count, 1.0)
    in_rounds += tl.where(busy > in_rounds * plan.programs, short_piece, 0.0)
    end = tl.maximum(tl.maximum(busy / plan.programs, in_rounds), piece + _START_TIME)
    # Programs end up to a piece apart, and further where two kinds of work compete.
    end += piece * (0.1 + 0.6 * tl.minimum(compute, memory) / tl.maximum(compute + memory, 1.0))
    end = tl.where(slots > plan.scratch_rows, INF, end + tl.where(slots > 0, _COMBINE_TIME, 0.0))
    best = tl.arange(0, _CANDIDATES) == tl.argmin(end, 0)
    return tl.max(tl.where(best, limits, 0.0)), tl.max(tl.where(best, piece, 0.0))


@triton.jit
def _write_tables(P: Value, S: Value, C: tl.constexpr, WIDTH: tl.constexpr, limit: Value, filler: Value) -> Value:
    """Returns the lengths of the two queues, and how many rows were split."""
    place = tl.arange(0, WIDTH)
    compute_tickets, memory_tickets, slots, split_rows = 0, 0, 0, 0
    for first in range(0, entry_count(S, C), WIDTH):
        index = first + place
        demand, wanted = _load_demand(P, S, C, index), index < entry_count(S, C)
        tile_time, rows = demand.blocks * demand.pace, demand.rows * C.kv_heads
        # However this rounds, there must be no more splits than the estimate found room for.
        splits = _split_count(S, demand, (1.0 - _ROUNDING) / limit, (1.0 - _ROUNDING) * filler).to(tl.int32)
        partial = is_partial(demand.first_key, splits)
        own_slots = tl.where(partial, splits * rows, 0)
        slot_ends = slots + tl.cumsum(own_slots, 0)
        # So this changes nothing. It keeps Triton from computing all the above again for each pair that is compared.
        splits = tl.where(slot_ends <= S.schedule.scratch_rows, splits, 1)
        combined = partial & (demand.first_key >= 0)
        own_rows = tl.where(combined, ceil_div(demand.rows, ROW_MULTIPLE) * ROW_MULTIPLE * C.kv_heads, 0)
        tl.store(plan_table(P, S, C, SPLIT_COUNT) + index, splits, wanted)
        tl.store(plan_table(P, S, C, FIRST_SLOT) + index, slot_ends - own_slots, wanted)
        rows_before = split_rows + tl.cumsum(own_rows, 0) - own_rows
        tl.store(plan_table(P, S, C, ROWS_BEFORE) + index, rows_before, wanted)

        # The compute-bound come first, and among each kind the longest pieces.
        length = tl.minimum(4 * tile_time / splits, 2.0**22 - 1).to(tl.int32)
        key = (length + tl.where(demand.memory_bound, 0, 1 << 22)) * WIDTH + (WIDTH - 1 - place)
        ahead, tickets = key[:, None] > key[None, :], splits * demand.tiles
        rank, before = first + tl.sum(ahead.to(tl.int32), 0), tl.sum(tl.where(ahead, tickets[:, None], 0), 0)
        memory_only = tl.where(demand.memory_bound, tickets, 0)
        ends = tickets - memory_only, memory_only, own_rows, slot_ends
        compute, memory, more_rows, slots = tl.reduce(ends, 0, three_sums_and_max)
        first_tickets = plan_table(P, S, C, FIRST_TICKET) + rank
        tl.store(plan_table(P, S, C, ORDER) + rank, index, wanted)
        tl.store(first_tickets, compute_tickets + tl.minimum(before, compute), wanted)
        tl.store(first_tickets + entry_count(S, C), memory_tickets + tl.maximum(before - compute, 0), wanted)
        compute_tickets, memory_tickets = compute_tickets + compute, memory_tickets + memory
        split_rows += more_rows
    return compute_tickets, memory_tickets, split_rows


@triton.jit
def _plan(P: Value, S: Value, C: tl.constexpr, WIDTH: tl.constexpr) -> None:
    programs, totals = S.schedule.programs, _totals(P, S, C, WIDTH)
    compute, memory, reading, piece = totals
    tl.debug_barrier()
    # Splitting memory-bound work costs little, so beside the other kind it is cut small, to fill the gaps.
    fair = (compute + memory) / programs
    filler = tl.where((compute > 0) & (fair > _LONG_SHARE), 1.0 / tl.maximum(fair / 6, 4 * _START_TIME), 0.0)
    limit = piece * 0 + INF
    if S.schedule.max_splits > 1:
        limit, piece = _best_limit(P, S, C, totals, filler)
    compute_tickets, memory_tickets, split_rows = _write_tables(P, S, C, WIDTH, limit, filler)
    # Enough programs that the compute-bound work ends a little before the rest.
    end = tl.maximum(tl.maximum(compute + memory, reading) / programs, 1.0)
    end = tl.maximum(end, tl.ceil(fair / tl.maximum(piece, 1.0) - 0.2) * piece)
    compute_programs = tl.minimum(tl.ceil(compute / tl.maximum(end - piece / 2, end / 2)).to(tl.int32), programs)
    header = scratch_integers(P)
    tl.store(header + NEXT_TICKET, compute_programs)
    tl.store(header + NEXT_TICKET + 1, programs - compute_programs)
    tl.store(header + LENGTH, compute_tickets)
    tl.store(header + LENGTH + 1, memory_tickets)
    tl.store(header + COMPUTE_PROGRAMS, compute_programs)
    tl.store(header + SPLIT_ROWS, split_rows)


@triton.jit
def plan_queues(P: Value, S: Value, C: tl.constexpr) -> None:
    wait_for_previous_kernel(C)
    if entry_count(S, C) <= _FEW:
        _plan(P, S, C, _FEW)
    else:
        _plan(P, S, C, _MANY)
