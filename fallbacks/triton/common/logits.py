"""What the kernels for the indexer's logits share: their arguments, a row's range, and where a key lies."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from attn_hal.fallbacks.triton.common.arguments import Value
from attn_hal.fallbacks.triton.common.sequence import clamp

# The Hopper kernel shares out the keys of this many groups of tokens at a time.
SECTION = tl.constexpr(256)


class LogitsPointers(NamedTuple):
    q: Value
    k: Value
    weights: Value
    ends: Value
    logits: Value
    starts: Value
    k_scales: Value
    page_table: Value


class LogitsSizes(NamedTuple):
    """Varlen keys are one sequence."""

    q_batch: Value
    q_token: Value
    q_head: Value
    k_outer: Value  # from one key, or one page, to the next
    weights_row: Value
    ends_batch: Value
    ends_token: Value
    logits_row: Value
    table_row: Value
    last_entry: Value  # of the table's storage
    last_page: Value
    queries: Value
    keys: Value  # No range goes past this.
    width: Value
    groups: Value
    splits: Value  # programs for each group, or on Hopper for each section


@dataclass(frozen=True)
class LogitsConfig:
    heads: int
    heads_padded: int
    dim: int
    dim_padded: int
    tokens: int  # in a group, which is of one sequence and reads its keys once
    block_n: int
    page_size: int  # 0 for varlen keys
    relative: bool
    converts_e4m3fn: bool
    stages: int = 0  # of the Hopper kernel
    dependent_launch: bool = False


@triton.jit
def place_of(S: Value, C: tl.constexpr, group: Value) -> Value:
    """A group's sequence and its first token."""
    groups = tl.cdiv(S.queries, C.tokens)
    return (group // groups).to(tl.int64), group % groups * C.tokens


@triton.jit
def load_ranges(P: Value, S: Value, C: tl.constexpr, sequence: Value, tokens: Value) -> Value:
    """Cut to the tensors, since nobody has checked them. An empty one is (keys, 0), and so widens no group's."""
    live = tokens < S.queries
    ends = tl.minimum(tl.load(P.ends + sequence * S.ends_batch + tokens * S.ends_token, mask=live, other=0), S.keys)
    starts = clamp(tl.load(P.starts + tokens, mask=live, other=0), 0, S.keys) if C.page_size == 0 else tokens * 0
    if C.relative:
        ends = tl.minimum(ends, starts + S.width)
    return tl.where(starts < ends, starts, S.keys), tl.where(starts < ends, ends, 0)


@triton.jit
def locate_entries(P: Value, S: Value, C: tl.constexpr, sequence: Value, keys: Value) -> Value:
    return P.page_table + tl.minimum(sequence * S.table_row + keys.to(tl.uint32) // C.page_size, S.last_entry)


@triton.jit
def locate(P: Value, S: Value, C: tl.constexpr, keys: Value, pages: Value) -> Value:
    """Where each key's values and its scale lie."""
    if C.page_size == 0:
        values, scales = P.k + keys.to(tl.int64) * S.k_outer, P.k_scales + keys
    else:
        page = P.k + clamp(pages, 0, S.last_page).to(tl.int64) * S.k_outer
        token = (keys.to(tl.uint32) % C.page_size).to(tl.int64)
        values, scales = page + token * C.dim, (page + C.page_size * C.dim).to(tl.pointer_type(tl.float32)) + token
    return values, scales


@triton.jit
def locate_heads(P: Value, S: Value, C: tl.constexpr, sequence: Value, tokens: Value, heads: Value) -> Value:
    """Where each head's q and its weight lie, and whether it exists."""
    q = P.q + sequence * S.q_batch + tokens * S.q_token + heads * S.q_head
    weights = P.weights + (sequence * S.queries + tokens) * S.weights_row + heads
    return q, weights, (tokens < S.queries) & (heads < C.heads)


@triton.jit
def locate_rows(P: Value, S: Value, C: tl.constexpr, sequence: Value, tokens: Value, starts: Value) -> Value:
    """Where each token's logit for key 0 would lie."""
    rows = P.logits + (sequence * S.queries + tokens) * S.logits_row
    return rows - starts if C.relative else rows
