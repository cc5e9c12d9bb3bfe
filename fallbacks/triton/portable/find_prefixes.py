"""Finds the groups of sequences whose tables begin with the same pages, in two launches with a program a sequence.

First each sequence compares a few of its pages with every other's. It chooses the depth at which sharing saves it most,
and checks all its pages against the first sequence that matches there. Then those that chose alike make a group, which
shares as many keys as all of them matched.
"""

import triton
import triton.language as tl

from attn_hal.fallbacks.triton.common.arguments import Value
from attn_hal.fallbacks.triton.common.dependent_launch import wait_for_previous_kernel
from attn_hal.fallbacks.triton.common.mask import visible_keys
from attn_hal.fallbacks.triton.common.prefixes import (
    CHOICE,
    GROUP_START,
    GROUP_TOKENS,
    HEAD,
    MATCHED,
    PLACE,
    SHARED_KEYS,
    prefix_table,
)
from attn_hal.fallbacks.triton.common.sequence import listed_token, load_descale, load_pages, load_sequence
from attn_hal.fallbacks.triton.portable.plan_queues import three_sums_and_max

_DEPTHS = tl.constexpr(16)
# Sequences, pages and KV heads that are compared at a time.
_SEQUENCES, _PAGES, _HEADS = tl.constexpr(128), tl.constexpr(1024), tl.constexpr(32)
_NONE = tl.constexpr(2**30)


@triton.jit
def _depth(S: Value, number: Value) -> Value:
    """In keys. Each is half an octave beyond the last."""
    return (S.schedule.least_prefix * (2 + number % 2) // 2) << (number // 2)


@triton.jit
def _reach(P: Value, S: Value, C: tl.constexpr, seq: Value) -> Value:
    """The keys that all of a sequence's queries see. One whose rows fill most of a tile has nothing to gain."""
    _, high = visible_keys(P, S, C, seq, seq.q_len * 0)
    return tl.where((seq.q_len > 0) & (2 * seq.q_len * C.group <= S.schedule.block_m), high, 0)


@triton.jit
def _choose(P: Value, S: Value, C: tl.constexpr, seq: Value, index: Value) -> Value:
    """The first sequence that matches at the best depth, and that depth's number and keys."""
    numbers = tl.arange(0, _DEPTHS)[:, None]
    depths = _depth(S, numbers)
    reached = depths <= _reach(P, S, C, seq)
    own = load_pages(P, S, C, seq, depths - 1, reached)
    counts, firsts = tl.zeros([_DEPTHS, _SEQUENCES], tl.int32), tl.full([_DEPTHS, _SEQUENCES], _NONE, tl.int32)
    for first in range(0, S.sequences, _SEQUENCES):
        indices = first + tl.arange(0, _SEQUENCES)[None, :]
        others = load_sequence(P, S, C, tl.minimum(indices, S.sequences - 1))
        wanted = reached & (indices < S.sequences) & (depths <= _reach(P, S, C, others))
        same = wanted & (load_pages(P, S, C, others, depths - 1, wanted) == own)
        counts, firsts = counts + same.to(tl.int32), tl.minimum(firsts, tl.where(same, indices, _NONE))
    count = tl.maximum(tl.sum(counts, 1, keep_dims=True), 1)
    number = tl.max((depths - depths // count) * _DEPTHS + numbers) % _DEPTHS
    leader = tl.minimum(tl.min(tl.where(numbers == number, firsts, _NONE)), index)
    return leader, number, _depth(S, number)


@triton.jit
def _same_descales(P: Value, S: Value, C: tl.constexpr, one: Value, other: Value) -> Value:
    pointers, differing = (P.q_descale, P.k_descale, P.v_descale), tl.zeros([_HEADS], tl.int32)
    for first in range(0, C.kv_heads, _HEADS):
        heads = tl.minimum(first + tl.arange(0, _HEADS), C.kv_heads - 1)
        for which in tl.static_range(3):
            own = load_descale(pointers[which], S, C, which, one.batch, heads)
            differing += (own != load_descale(pointers[which], S, C, which, other.batch, heads)).to(tl.int32)
    return tl.sum(differing) == 0


@triton.jit
def _match(P: Value, S: Value, C: tl.constexpr, seq: Value, index: Value) -> None:
    leader, number, depth = _choose(P, S, C, seq, index)
    other = load_sequence(P, S, C, leader)
    reach = tl.minimum(_reach(P, S, C, seq), _reach(P, S, C, other))
    ends = tl.zeros([_PAGES], tl.int32) + reach
    for first in range(0, tl.cdiv(reach, C.page_size), _PAGES):
        pages = first + tl.arange(0, _PAGES)
        keys, wanted = pages * C.page_size, pages < tl.cdiv(reach, C.page_size)
        differs = load_pages(P, S, C, seq, keys, wanted) != load_pages(P, S, C, other, keys, wanted)
        ends = tl.where(differs, tl.minimum(ends, keys), ends)
    matched = tl.min(ends)
    joins = matched >= depth
    if C.descaled:
        joins &= _same_descales(P, S, C, seq, other)
    tl.store(prefix_table(P, S, CHOICE) + index, tl.where(joins, leader * _DEPTHS + number, _NONE))
    tl.store(prefix_table(P, S, MATCHED) + index, matched)


@triton.jit
def _join(P: Value, S: Value, C: tl.constexpr, seq: Value, index: Value) -> None:
    """The groups' tokens are listed in the order of their choices."""
    choice, zeros = tl.load(prefix_table(P, S, CHOICE) + index), tl.zeros([_SEQUENCES], tl.int32)
    start, place, tokens, heads, keys = zeros, zeros, zeros, zeros + _NONE, zeros + _NONE
    for first in range(0, S.sequences, _SEQUENCES):
        indices = first + tl.arange(0, _SEQUENCES)
        q_lens = load_sequence(P, S, C, tl.minimum(indices, S.sequences - 1)).q_len
        choices = tl.load(prefix_table(P, S, CHOICE) + indices, indices < S.sequences, _NONE)
        matched = tl.load(prefix_table(P, S, MATCHED) + indices, indices < S.sequences, 0)
        same = (choices == choice) & (choice != _NONE)
        start, tokens = start + tl.where(choices < choice, q_lens, 0), tokens + tl.where(same, q_lens, 0)
        place += tl.where(same & (indices < index), q_lens, 0)
        heads, keys = tl.where(same, tl.minimum(heads, indices), heads), tl.where(same, tl.minimum(keys, matched), keys)
    start, place, tokens, minus_keys = tl.reduce((start, place, tokens, -keys), 0, three_sums_and_max)
    shared = -minus_keys // S.schedule.block_n * S.schedule.block_n
    joins = (tokens > seq.q_len) & (shared > 0) & (start + tokens <= S.schedule.most_tokens)
    tl.store(prefix_table(P, S, SHARED_KEYS) + index, tl.where(joins, shared, 0))
    tl.store(prefix_table(P, S, HEAD) + index, tl.where(joins, tl.min(heads), -1))
    tl.store(prefix_table(P, S, PLACE) + index, place)
    tl.store(prefix_table(P, S, GROUP_TOKENS) + index, tokens)
    tl.store(prefix_table(P, S, GROUP_START) + index, start)
    own = tl.arange(0, _SEQUENCES)
    entries, wanted = listed_token(P, S, start + place + own), joins & (own < seq.q_len)
    tl.store(entries, seq.batch, wanted)
    tl.store(entries + 1, seq.q_start + own, wanted)


@triton.jit
def find_prefixes(P: Value, S: Value, C: tl.constexpr) -> None:
    wait_for_previous_kernel(C)
    index = tl.program_id(0)
    seq = load_sequence(P, S, C, index)
    if S.schedule.grouping:
        _join(P, S, C, seq, index)
    else:
        _match(P, S, C, seq, index)
