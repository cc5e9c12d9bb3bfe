"""What the top-k kernels share: their arguments, a row's window, and what is written for a position."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from attn_hal.fallbacks.triton.common.arguments import Value
from attn_hal.fallbacks.triton.common.sequence import clamp, is_given


class TopkPointers(NamedTuple):
    scores: Value  # as their bits
    lengths: Value
    out: Value
    row_starts: Value
    page_table: Value
    row_to_batch: Value
    offsets: Value
    positions: Value


class TopkSizes(NamedTuple):
    scores_row: Value
    out_row: Value
    out_step: Value
    positions_row: Value
    positions_step: Value
    table_row: Value
    last_entry: Value  # of the table's storage
    width: Value
    k: Value
    page_size: Value  # 0 without a table
    pieces: Value  # programs for each row


@dataclass(frozen=True)
class TopkConfig:
    block: int  # scores at a time; below 2**15, so that two counts share an int32
    bits: int = 0  # of a score that one histogram of the Hopper kernel tells apart
    dependent_launch: bool = False


@triton.jit
def load_window(P: Value, S: Value, row: Value) -> Value:
    """A row's first score and its length. Nobody has checked them, so they are cut to the tensor."""
    first = clamp(tl.load(P.row_starts + row, mask=is_given(P.row_starts), other=0), 0, S.width)
    return P.scores + row * S.scores_row + first, tl.minimum(tl.load(P.lengths + row), tl.maximum(S.width - first, S.k))


@triton.jit
def translate(P: Value, S: Value, row: Value, length: Value, places: Value, wanted: Value) -> None:
    """Write these places of a row's result. They hold the chosen positions already if the row is longer than k."""
    offset = tl.load(P.offsets + row, mask=is_given(P.offsets), other=0)
    owner = tl.where(is_given(P.row_to_batch), tl.load(P.row_to_batch + row, mask=is_given(P.row_to_batch)), row)
    out, filled = P.out + row * S.out_row + places * S.out_step, wanted & (places < length)
    positions = tl.where(length > S.k, tl.load(out, mask=filled & (length > S.k), other=0), places)
    if is_given(P.positions):
        copies = P.positions + row * S.positions_row + places * S.positions_step
        tl.store(copies, tl.where(filled, positions, -1), mask=wanted)
    if S.page_size != 0:
        entries = tl.maximum(tl.minimum(owner * S.table_row + positions // S.page_size, S.last_entry), 0)
        pages = tl.load(P.page_table + entries, mask=filled & (S.last_entry >= 0), other=0)
        positions = pages * S.page_size + positions % S.page_size
    tl.store(out, tl.where(filled, positions + offset, -1), mask=wanted)
