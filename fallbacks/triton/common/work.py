"""The unit that every schedule hands out: a tile of query rows against a range of keys."""

from typing import NamedTuple

import triton
import triton.language as tl

from attn_hal.fallbacks.triton.common.arguments import Value
from attn_hal.fallbacks.triton.common.mask import visible_keys


class Work(NamedTuple):
    """A row is one query token of one head. A KV head's rows run token by token."""

    seq: Value
    kv_head: Value
    first_row: Value  # -1 where there is nothing to do
    origin: Value  # of the first key block
    low: Value  # keys outside [low, high) must not be read
    high: Value
    shared_low: Value  # keys inside [shared_low, shared_high) need no mask
    shared_high: Value
    slot: Value  # the scratch row for the partial results of row 0; -1 where the range has all the keys


@triton.jit
def ceil_div(a: Value, b: Value) -> Value:
    return (a + b - 1) // b


@triton.jit
def block_origin(C: tl.constexpr, low: Value) -> Value:
    """Where the first block of keys starts."""
    return low // C.block_alignment * C.block_alignment


@triton.jit
def block_count(C: tl.constexpr, work: Value) -> Value:
    """At least one, so that rows with no keys take the common path."""
    return tl.maximum(ceil_div(work.high - work.origin, C.tile.block_n), 1)


@triton.jit
def tile_keys(P: Value, S: Value, C: tl.constexpr, seq: Value, first_row: Value, rows: Value) -> Value:
    """The keys [low, high) that some row of a tile sees, then those that all of them see."""
    low, shared_high = visible_keys(P, S, C, seq, first_row // C.group)
    shared_low, high = visible_keys(P, S, C, seq, tl.minimum((first_row + rows - 1) // C.group, seq.q_len - 1))
    return low, high, shared_low, shared_high


@triton.jit
def whole_tile(P: Value, S: Value, C: tl.constexpr, seq: Value, kv_head: Value, first_row: Value) -> Value:
    """A tile of rows against all its keys."""
    low, high, shared_low, shared_high = tile_keys(P, S, C, seq, first_row, C.tile.block_m)
    return Work(seq, kv_head, first_row, block_origin(C, low), low, high, shared_low, shared_high, kv_head * 0 - 1)


@triton.jit
def key_range(whole: Value, origin: Value, high: Value, slot: Value) -> Value:
    """The same tile against the keys [origin, high)."""
    seq, kv_head, first_row, _, low, _, shared_low, shared_high, _ = whole
    return Work(seq, kv_head, first_row, origin, low, high, shared_low, tl.minimum(shared_high, high), slot)


@triton.jit
def split_of(C: tl.constexpr, whole: Value, ordinal: Value, blocks: Value, slot: Value) -> Value:
    """One of a tile's splits, of which each has this many key blocks."""
    origin = whole.origin + ordinal * blocks * C.tile.block_n
    return key_range(whole, origin, tl.minimum(whole.high, origin + blocks * C.tile.block_n), slot)
