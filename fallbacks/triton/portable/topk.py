"""An exact top-k, a program to a row. It finds the kth largest score a byte at a time, and then keeps what passes."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from attn_hal.fallbacks.triton.common.arguments import Value


class TopkPointers(NamedTuple):
    scores: Value  # as their bits
    lengths: Value
    out: Value
    row_starts: Value
    page_table: Value
    row_to_batch: Value
    offsets: Value


class TopkSizes(NamedTuple):
    scores_row: Value
    out_row: Value
    out_step: Value
    table_row: Value
    last_entry: Value  # of the table's storage
    width: Value
    k: Value
    page_size: Value  # 0 without a table
    has_row_starts: Value
    has_row_to_batch: Value
    has_offsets: Value


@dataclass(frozen=True)
class TopkConfig:
    block: int  # below 2**15, so that two counts share an int32


@triton.jit
def _load_ranks(scores: Value, positions: Value, length: Value) -> Value:
    """Integers in the scores' order, as a sort has it: the two zeros are equal, and NaN is above infinity."""
    bits = tl.load(scores + positions, mask=positions < length, other=0)
    size = bits & 0x7FFFFFFF
    return tl.where(size > 0x7F800000, 0x7FFFFFFF, tl.where(bits < 0, -size, size))


@triton.jit
def _threshold(C: tl.constexpr, scores: Value, length: Value, k: Value) -> Value:
    """The kth largest rank, and how many that equal it are among the k."""
    digits, wanted = tl.arange(0, 256), k
    prefix, least = tl.cast(0, tl.int32), tl.cast(-128, tl.int32)
    for byte in range(4):
        counts = tl.zeros([256], tl.int32)
        for start in range(0, length, C.block):
            positions = start + tl.arange(0, C.block)
            digit = (_load_ranks(scores, positions, length) >> (24 - 8 * byte)) - least
            counts += tl.histogram(digit & 255, 256, mask=(positions < length) & (digit >= 0) & (digit < 256))
        above = tl.sum(counts, 0) - tl.cumsum(counts, 0)
        chosen = tl.sum((above >= wanted).to(tl.int32), 0)
        wanted -= tl.sum(tl.where(digits == chosen, above, 0), 0)
        prefix = least + chosen
        least = prefix << 8
    return prefix, wanted


@triton.jit
def _choose(S: Value, C: tl.constexpr, scores: Value, length: Value, out: Value) -> None:
    threshold, ties_wanted = _threshold(C, scores, length, S.k)
    above_so_far, ties_so_far = tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    for start in range(0, length, C.block):
        positions = start + tl.arange(0, C.block)
        ranks = _load_ranks(scores, positions, length)
        marks = tl.where((positions < length) & (ranks >= threshold), tl.where(ranks == threshold, 1 << 16, 1), 0)
        before, total = tl.cumsum(marks, 0) - marks, tl.sum(marks, 0)
        ties = ties_so_far + (before >> 16)
        places = above_so_far + (before & 0xFFFF) + tl.minimum(ties, ties_wanted)
        kept = (marks == 1) | ((marks > 1) & (ties < ties_wanted))
        tl.store(out + places * S.out_step, positions, mask=kept & (places < S.k))
        above_so_far += total & 0xFFFF
        ties_so_far += total >> 16


@triton.jit
def exact_topk(P: Value, S: Value, C: tl.constexpr) -> None:
    """Nobody has checked the starts, the lengths or the table's rows, so each is cut to its tensor."""
    row = tl.program_id(0).to(tl.int64)
    first = tl.minimum(tl.maximum(tl.load(P.row_starts + row, mask=S.has_row_starts != 0, other=0), 0), S.width)
    length, out = tl.minimum(tl.load(P.lengths + row), tl.maximum(S.width - first, S.k)), P.out + row * S.out_row
    if length > S.k:
        _choose(S, C, P.scores + row * S.scores_row + first, length, out)
    tl.debug_barrier()  # Other threads now read what was chosen.
    offset = tl.load(P.offsets + row, mask=S.has_offsets != 0, other=0)
    owner = tl.load(P.row_to_batch + row, mask=S.has_row_to_batch != 0, other=0) + row * (1 - S.has_row_to_batch)
    for start in range(0, S.k, C.block):
        places = start + tl.arange(0, C.block)
        filled = places < tl.minimum(length, S.k)
        positions = tl.where(length > S.k, tl.load(out + places * S.out_step, mask=filled, other=0), places)
        if S.page_size != 0:
            entries = tl.maximum(tl.minimum(owner * S.table_row + positions // S.page_size, S.last_entry), 0)
            pages = tl.load(P.page_table + entries, mask=filled & (S.last_entry >= 0), other=0)
            positions = pages * S.page_size + positions % S.page_size
        tl.store(out + places * S.out_step, tl.where(filled, positions + offset, -1), mask=places < S.k)
