"""The indexer's logits. A program has a few tokens of one sequence, and every `splits`-th tile of their keys."""

import triton
import triton.language as tl

from attn_hal.fallbacks.triton.common.arguments import Value
from attn_hal.fallbacks.triton.common.fp8 import fp8_to_half
from attn_hal.fallbacks.triton.common.logits import (
    load_ranges,
    locate,
    locate_entries,
    locate_heads,
    locate_rows,
    place_of,
)


@triton.jit
def _load_operand(C: tl.constexpr, rows: Value, wanted: Value) -> Value:
    columns = tl.arange(0, C.dim_padded)[None, :]
    codes = tl.load(rows[:, None] + columns, mask=wanted[:, None] & (columns < C.dim), other=0)
    return codes.to(tl.float8e4nv, bitcast=True) if C.converts_e4m3fn else fp8_to_half(codes, "e4m3fn", C)


@triton.jit
def indexer_logits(P: Value, S: Value, C: tl.constexpr) -> None:
    sequence, first_token = place_of(S, C, tl.program_id(0) // S.splits)
    tokens = first_token + tl.arange(0, C.tokens)
    starts, ends = load_ranges(P, S, C, sequence, tokens)
    first, high = (tl.min(starts, 0) // C.block_n + tl.program_id(0) % S.splits) * C.block_n, tl.max(ends, 0)
    if first < high:
        columns = tl.arange(0, C.tokens * C.heads_padded)
        token, head = first_token + columns // C.heads_padded, columns % C.heads_padded
        q_rows, weight_cells, used = locate_heads(P, S, C, sequence, token, head)
        q, weights = _load_operand(C, q_rows, used), tl.load(weight_cells, mask=used, other=0)
        rows = locate_rows(P, S, C, sequence, tokens, starts)
        for start in range(first, high, S.splits * C.block_n):
            keys = start + tl.arange(0, C.block_n)
            pages = tl.load(locate_entries(P, S, C, sequence, keys), mask=keys < high, other=0) if C.page_size else keys
            values, scales = locate(P, S, C, keys, pages)
            scale = tl.load(scales, mask=keys < high, other=0)
            scores = tl.maximum(tl.dot(_load_operand(C, values, keys < high), tl.trans(q)), 0) * weights[None, :]
            logits = tl.sum(tl.reshape(scores, [C.block_n, C.tokens, C.heads_padded]), 2) * scale[:, None]
            in_range = (keys[:, None] >= starts[None, :]) & (keys[:, None] < ends[None, :])
            tl.store(rows[None, :] + keys[:, None], logits.to(P.logits.dtype.element_ty), mask=in_range)
