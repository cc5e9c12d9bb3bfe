"""The indexer's logits. A program has a few tokens of one sequence, and every `splits`-th tile of their keys."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from attn_hal.fallbacks.triton.common.arguments import Value
from attn_hal.fallbacks.triton.common.fp8 import fp8_to_half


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
    splits: Value


@dataclass(frozen=True)
class LogitsConfig:
    heads: int
    heads_padded: int
    dim: int
    dim_padded: int
    tokens: int
    block_n: int
    page_size: int  # 0 for varlen keys
    relative: bool
    converts_e4m3fn: bool


@triton.jit
def _load_operand(C: tl.constexpr, rows: Value, wanted: Value) -> Value:
    columns = tl.arange(0, C.dim_padded)[None, :]
    codes = tl.load(rows[:, None] + columns, mask=wanted[:, None] & (columns < C.dim), other=0)
    return codes.to(tl.float8e4nv, bitcast=True) if C.converts_e4m3fn else fp8_to_half(codes, "e4m3fn", C)


@triton.jit
def _ranges(P: Value, S: Value, C: tl.constexpr, sequence: Value, tokens: Value) -> Value:
    """Cut to the tensors, since nobody has checked them."""
    live = tokens < S.queries
    ends = tl.minimum(tl.load(P.ends + sequence * S.ends_batch + tokens * S.ends_token, mask=live, other=0), S.keys)
    if C.page_size == 0:
        starts = tl.minimum(tl.maximum(tl.load(P.starts + tokens, mask=live, other=0), 0), S.keys)
    else:
        starts = tl.zeros([C.tokens], tl.int32)
    if C.relative:
        ends = tl.minimum(ends, starts + S.width)
    return starts, ends


@triton.jit
def _locate(P: Value, S: Value, C: tl.constexpr, sequence: Value, keys: Value, wanted: Value) -> Value:
    """Where each key's values and its scale lie."""
    if C.page_size == 0:
        values, scales = P.k + keys.to(tl.int64) * S.k_outer, P.k_scales + keys
    else:
        entries = tl.minimum(sequence * S.table_row + keys // C.page_size, S.last_entry)
        numbers = tl.load(P.page_table + entries, mask=wanted, other=0)
        pages = P.k + tl.minimum(tl.maximum(numbers, 0), S.last_page).to(tl.int64) * S.k_outer
        values = pages + keys % C.page_size * C.dim
        scales = (pages + C.page_size * C.dim).to(tl.pointer_type(tl.float32)) + keys % C.page_size
    return values, scales


@triton.jit
def indexer_logits(P: Value, S: Value, C: tl.constexpr) -> None:
    groups, group = tl.cdiv(S.queries, C.tokens), tl.program_id(0) // S.splits
    sequence, first_token = (group // groups).to(tl.int64), group % groups * C.tokens
    tokens = first_token + tl.arange(0, C.tokens)
    starts, ends = _ranges(P, S, C, sequence, tokens)
    low, high = tl.min(tl.where(starts < ends, starts, S.keys), 0), tl.max(tl.where(starts < ends, ends, 0), 0)
    first = (low // C.block_n + tl.program_id(0) % S.splits) * C.block_n
    if first < high:
        columns = tl.arange(0, C.tokens * C.heads_padded)
        token, head = first_token + columns // C.heads_padded, columns % C.heads_padded
        used = (token < S.queries) & (head < C.heads)
        q = _load_operand(C, P.q + sequence * S.q_batch + token * S.q_token + head * S.q_head, used)
        weights = tl.load(P.weights + (sequence * S.queries + token) * S.weights_row + head, mask=used, other=0)
        rows = P.logits + (sequence * S.queries + tokens) * S.logits_row
        if C.relative:
            rows -= starts
        for start in range(first, high, S.splits * C.block_n):
            keys = start + tl.arange(0, C.block_n)
            values, scales = _locate(P, S, C, sequence, keys, keys < high)
            scale = tl.load(scales, mask=keys < high, other=0)
            scores = tl.maximum(tl.dot(_load_operand(C, values, keys < high), tl.trans(q)), 0) * weights[None, :]
            logits = tl.sum(tl.reshape(scores, [C.block_n, C.tokens, C.heads_padded]), 2) * scale[:, None]
            in_range = (keys[:, None] >= starts[None, :]) & (keys[:, None] < ends[None, :])
            tl.store(rows[None, :] + keys[:, None], logits.to(P.logits.dtype.element_ty), mask=in_range)
