"""Where each sequence of a request lies, and checks of its lengths, offsets and page numbers.

All of it reads tensors on the host.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from attn_hal.hal.ops import OPERATIONS, SPARSE_OPS, Request
from attn_hal.hal.ops.attention import MAX_LENGTH
from attn_hal.hal.ranges import IndexerRequest, check_ranges
from attn_hal.hal.tensors import extent, table_entries, table_row_capacity


class Span(NamedTuple):
    """One sequence. Token numbers count through a tensor's leading dimensions as if they were flattened."""

    batch: int
    q_start: int
    q_len: int
    row: int  # of the page table or the dense cache; 0 for varlen keys
    k_start: int  # where key 0 lies in that row
    k_len: int  # without left padding, with what is appended
    new_start: int
    new_len: int
    rotary_start: int

    @property
    def append_at(self) -> int:
        return self.k_start + self.k_len - self.new_len


def check_indices(request: Request | IndexerRequest) -> None:
    """Raise ValueError, naming the argument, if the request would reach outside a tensor.

    Table entries that hold no visible or appended key are not checked: engines free the pages behind a window.
    """
    if isinstance(request, IndexerRequest):
        check_ranges(request)
    elif request.op not in SPARSE_OPS and request.query.device.type != "meta":
        checked_spans(request)


def checked_spans(request: Request) -> list[Span]:
    """The sequences of a request that is not sparse, once they are known to lie inside its tensors."""
    q_starts, q_lens = _segments(request, "cu_seqlens_q", "q" if request.q is not None else "qv")
    q_lens = _bounded(request, "seqused_q", q_lens, "the sequence's rows of q") or q_lens
    new_lens = [0] * request.batch
    new_starts: Sequence[int] = new_lens
    if request.v_new is not None:
        new_starts, new_lens = _segments(request, "cu_seqlens_k_new", "v_new")
    rows = _rows(request)
    k_starts, lengths = _keys(request, rows, new_lens)
    if padding := _bounded(request, "cache_leftpad", lengths, "the sequence's cache_seqlens"):
        k_starts, k_lens = padding, [length - pad for length, pad in zip(lengths, padding, strict=True)]
    else:
        k_lens = lengths
    if request.v_new is not None:
        k_lens = [old + new for old, new in zip(k_lens, new_lens, strict=True)]
    turns = lengths if request.rotary_seqlens is None else request.rotary_seqlens.tolist()
    spans = list(map(Span, range(request.batch), q_starts, q_lens, rows, k_starts, k_lens, new_starts, new_lens, turns))
    if request.page_table is not None:
        _check_pages(request, request.page_table, spans)
    if request.rotary_cos is not None:
        _check_rotary(request, request.rotary_cos.shape[0], spans)
    return spans


def queries_turn_apart(request: Request) -> bool:
    """Whether rotary turns query i at the start + i. Otherwise every query turns at the start."""
    return request.window != (-1, -1) or request.attention_chunk > 0


def first_visible(request: Request, span: Span) -> int:
    """The first key that any of a sequence's queries sees, or its length if it has no queries."""
    if span.q_len == 0:
        return span.k_len
    position, left, chunk = span.k_len - span.q_len, request.window[0], int(request.attention_chunk)
    low = max(0, position - left if left >= 0 else 0, position - position % chunk if chunk else 0)
    if low and request.mm_prefix_range is not None:
        reach = position - request.span_left if request.span_left >= 0 else 0
        ranges = request.mm_prefix_range[span.batch].tolist()
        low = min([low, *(max(first, reach, 0) for first, last in ranges if last >= position)])
    return low


def _name(request: Request, field: str) -> str:
    return OPERATIONS[request.op].name_of(field)


def _fail(request: Request, field: str, index: object, value: int, expected: str) -> NoReturn:
    where = "" if getattr(request, field) is None else f"[{index}]"
    raise ValueError(f"{_name(request, field)}{where} is {value}, expected {expected}")


def _bounded(request: Request, field: str, limits: Sequence[int], why: str) -> list[int]:
    """A field's values, each from 0 to its limit. Empty if the field is None."""
    tensor: Tensor | None = getattr(request, field)
    values: list[int] = [] if tensor is None else tensor.tolist()
    for index, (value, limit) in enumerate(zip(values, limits, strict=False)):
        if not 0 <= value <= limit:
            _fail(request, field, index, value, f"0 to {limit} ({why})")
    return values


def _segments(request: Request, field: str, owner: str) -> tuple[Sequence[int], list[int]]:
    """Each sequence's first token and token count in `owner`, from the offsets in `field` or else from its shape."""
    shape, batch = getattr(request, owner).shape, request.batch
    if getattr(request, field) is None:
        return [index * shape[1] for index in range(batch)], [shape[1]] * batch
    paged = field == "cu_seqlens_k" and request.page_table is not None
    limit, why = (2**31 - 1, "an offset") if paged else (shape[0], f"the tokens of {_name(request, owner)}")
    offsets = _bounded(request, field, [limit] * (batch + 1), why)
    counts = [end - start for start, end in pairwise(offsets)]
    for index, count in enumerate(counts):
        if count < 0:
            _fail(request, field, index + 1, offsets[index + 1], f"at least {offsets[index]}: offsets never fall")
    return offsets[:-1], counts


def _rows(request: Request) -> Sequence[int]:
    table = request.page_table
    if request.cache_batch_idx is not None:
        owner, count = ("k_cache", request.cache.shape[0]) if table is None else ("page_table", table.shape[0])
        return _bounded(request, "cache_batch_idx", [count - 1] * request.batch, f"the rows of {owner}")
    return range(request.batch) if request.cache.dim() == 4 else [0] * request.batch


def _keys(request: Request, rows: Sequence[int], new_lens: list[int]) -> tuple[Sequence[int], list[int]]:
    """Where each sequence's keys start, and its length as the caller counts it."""
    table, cache, batch = request.page_table, request.cache, request.batch
    owner = "k" if request.k is not None else "v"
    starts: Sequence[int] = [0] * batch
    lengths = rooms = [cache.shape[1]] * batch
    holder, field = _name(request, owner), "seqused_k"
    if request.cu_seqlens_k is not None:
        offsets, lengths = _segments(request, "cu_seqlens_k", owner)
        if table is None:
            starts, rooms = offsets, lengths
    elif table is not None:
        lengths = [table.shape[1] * cache.shape[1]] * batch
    if table is not None:
        capacity, entries, step = table_row_capacity(table), extent(table), table.stride(0)
        rooms = [max(min(capacity, entries - row * step), 0) * cache.shape[1] for row in rows]
        holder = _name(request, "page_table")
    if request.seqused_k is not None:
        lengths = request.seqused_k.tolist()
    elif request.uniform_seqlen_k is not None:
        lengths = [int(request.uniform_seqlen_k)] * batch
    else:
        field = "cu_seqlens_k"
    for index, (length, room, new) in enumerate(zip(lengths, rooms, new_lens, strict=True)):
        if not 0 <= length <= (room := min(room, MAX_LENGTH)) - new:
            why = f"{holder} has room for {room} of the sequence's keys" + f", and {new} are appended" * bool(new)
            if field == "cu_seqlens_k":
                raise ValueError(f"cu_seqlens_k gives sequence {index} {length} keys, expected at most {room} ({why})")
            _fail(request, field, index, length, f"0 to {room - new} ({why})")
    return starts, lengths


def _check_pages(request: Request, table: Tensor, spans: list[Span]) -> None:
    pool, page_size = request.cache.shape[:2]
    width = -(-max((span.k_start + span.k_len for span in spans), default=0) // page_size)
    if width == 0:
        return
    if width <= table.shape[1]:
        low, high = table[:, :width].aminmax()
        if int(low) >= 0 and int(high) < pool:
            return
    used = []
    for span in spans:
        start, end = min(span.k_start + first_visible(request, span), span.append_at), span.k_start + span.k_len
        used.append((span.row, start // page_size, -(-end // page_size) if start < end else 0))
    rows, firsts, ends = torch.tensor(used, device=table.device)[..., None].unbind(1)
    columns = torch.arange(width, device=table.device)
    pages = table[rows[:, 0], :width] if width <= table.shape[1] else table_entries(table, rows, columns)
    bad = ((pages < 0) | (pages >= pool)) & (columns >= firsts) & (columns < ends)
    if bad.any():
        index, column = bad.nonzero()[0].tolist()
        expected = f"0 to {pool - 1} (the pages of {_name(request, 'k' if request.k is not None else 'v')})"
        _fail(request, "page_table", f"{spans[index].row}, {column}", int(pages[index, column]), expected)


def _check_rotary(request: Request, positions: int, spans: list[Span]) -> None:
    apart = queries_turn_apart(request)
    field = "seqused_k" if request.rotary_seqlens is None else "rotary_seqlens"
    for span in spans:
        count = max(span.new_len, span.q_len if apart else min(span.q_len, 1))
        if count and not 0 <= span.rotary_start <= positions - count:
            expected = f"0 to {positions - count} (rotary_cos has {positions} positions, and {count} are needed)"
            _fail(request, field, span.batch, span.rotary_start, expected)
