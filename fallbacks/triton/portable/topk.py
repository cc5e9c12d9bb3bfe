"""An exact top-k, a program to a row. It finds the kth largest score a byte at a time, and then keeps what passes."""

import triton
import triton.language as tl

from attn_hal.fallbacks.triton.common.arguments import Value
from attn_hal.fallbacks.triton.common.topk import load_window, translate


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
    row = tl.program_id(0).to(tl.int64)
    scores, length = load_window(P, S, row)
    if length > S.k:
        _choose(S, C, scores, length, P.out + row * S.out_row)
    tl.debug_barrier()  # Other threads now read what was chosen.
    for start in range(0, S.k, C.block):
        places = start + tl.arange(0, C.block)
        translate(P, S, row, length, places, places < S.k)
