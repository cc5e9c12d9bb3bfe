"""The entries that the queues are planned from, given the groups of sequences whose tables begin with the same pages.

Each sequence is an entry. Where prefixes are looked for, as many entries come before those, one for the group that each
sequence may head. A group's entry has all its members' queries against the shared keys, and a member's has the rest.
"""

import triton
import triton.language as tl

from attn_hal.fallbacks.triton.common.arguments import Value
from attn_hal.fallbacks.triton.common.sequence import Sequence, load_sequence, scratch_integers

# By sequence: the group that it would join, and how many keys it could share there. Then the keys that it does share,
# its group's head, its first token's place in that group, the group's tokens, and where they start in the list.
CHOICE, MATCHED, SHARED_KEYS, HEAD = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)
PLACE, GROUP_TOKENS, GROUP_START, PREFIX_TABLES = tl.constexpr(4), tl.constexpr(5), tl.constexpr(6), tl.constexpr(7)


@triton.jit
def prefix_table(P: Value, S: Value, which: Value) -> Value:
    return scratch_integers(P) + S.schedule.prefixes_at + which * S.sequences


@triton.jit
def _group_entries(S: Value) -> Value:
    return tl.where(S.schedule.least_prefix > 0, S.sequences, 0)


@triton.jit
def entry_count(S: Value, C: tl.constexpr) -> Value:
    return S.sequences + _group_entries(S) if C.shares_prefixes else S.sequences


@triton.jit
def load_entry(P: Value, S: Value, C: tl.constexpr, entry: Value) -> Value:
    if C.shares_prefixes:
        is_group = entry < _group_entries(S)
        index = tl.where(is_group, entry, entry - _group_entries(S))
        batch, q_start, q_len, cache_row, k_start, k_len, _ = load_sequence(P, S, C, index)
        shared = tl.load(prefix_table(P, S, SHARED_KEYS) + index, S.schedule.least_prefix > 0, 0)
        heads_it = tl.load(prefix_table(P, S, HEAD) + index, is_group, -1) == index
        q_start = tl.load(prefix_table(P, S, GROUP_START) + index, is_group, q_start)
        q_len = tl.load(prefix_table(P, S, GROUP_TOKENS) + index, is_group, q_len)
        q_len, k_len = tl.where(is_group & ~heads_it, 0, q_len), tl.where(is_group, shared, k_len)
        seq = Sequence(batch, q_start, q_len, cache_row, k_start, k_len, tl.where(is_group, -1, shared))
    else:
        seq = load_sequence(P, S, C, entry)
    return seq


@triton.jit
def group_of(P: Value, S: Value, entry: Value, wanted: Value) -> Value:
    """For a member's entry: its group's entry, the group's tokens, and where its own start among them."""
    index = entry - S.sequences
    head = tl.load(prefix_table(P, S, HEAD) + index, wanted, 0)
    tokens = tl.load(prefix_table(P, S, GROUP_TOKENS) + index, wanted, 0)
    return head, tokens, tl.load(prefix_table(P, S, PLACE) + index, wanted, 0)
