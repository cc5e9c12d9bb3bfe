"""Checks of the indexer's ranges, lengths and page numbers. All of it reads tensors on the host."""

import torch
from torch import Tensor

from attn_hal.hal.ops import OPERATIONS, LogitsRequest, TopkRequest
from attn_hal.hal.ops.declaration import MAX_COUNT
from attn_hal.hal.tensors import extent, table_entries, table_row_capacity

IndexerRequest = LogitsRequest | TopkRequest


def check_ranges(request: IndexerRequest) -> None:
    """Raise ValueError, naming the argument, if the request would reach outside a tensor."""
    if request[0].is_meta:
        return
    if isinstance(request, TopkRequest):
        _check_topk(request)
    elif request.page_table is None:
        _check_packed(request)
    else:
        _check_paged(request, request.page_table)


def _require(request: IndexerRequest, field: str, low: Tensor | int, high: Tensor | int, why: str) -> None:
    values = getattr(request, field)
    bad = (values < low) | (values > high)
    if bad.any():
        at = tuple(bad.nonzero()[0].tolist())
        least, most = (int(torch.as_tensor(bound).expand(bad.shape)[at]) for bound in (low, high))
        name = f"{OPERATIONS[request.op].name_of(field)}[{', '.join(map(str, at))}]"
        raise ValueError(f"{name} is {int(values[at])}, expected {least} to {most} ({why})")


def _check_packed(request: LogitsRequest) -> None:
    assert request.starts is not None
    for field in ("starts", "ends"):
        _require(request, field, 0, MAX_COUNT, "a key's position")
    if request.relative:
        last = request.starts.long() + request.logits.shape[1]
        why = "at most max_seqlen_k past the row's start"
        _require(request, "ends", 0, last.masked_fill_(last >= len(request.k), MAX_COUNT), why)


def _check_paged(request: LogitsRequest, table: Tensor) -> None:
    (pool, page_size), rows = request.k.shape[:2], torch.arange(len(table), device=table.device)
    room = _room(table, rows, page_size).clamp_(max=request.logits.shape[1])
    _require(request, "ends", 0, room[:, None], "the lesser of max_context_len and the room in block_table")
    if request.ends.numel():
        _check_pages(request, rows, request.ends.amax(1), page_size, pool, "the pages of kv_cache")


def _check_topk(request: TopkRequest) -> None:
    lengths, table, width, k = request.lengths, request.page_table, request.scores.shape[1], request.out.shape[1]
    room: Tensor | int = max(width, k)  # A row of up to k reads no score.
    if request.row_starts is not None:
        _require(request, "row_starts", 0, MAX_COUNT, "a column of scores")
        room = (width - request.row_starts).clamp_(min=k)
    _require(request, "lengths", 0, room, "k, or the room in scores")
    if request.offsets is not None:
        _require(request, "offsets", 0, MAX_COUNT - lengths, "so that every position fits an int32")
    if table is not None:
        rows = torch.arange(len(lengths), device=table.device)
        if request.row_to_batch is not None:
            _require(request, "row_to_batch", 0, len(table) - 1, "the rows of page_table")
            rows = request.row_to_batch.long()
        _require(request, "lengths", 0, _room(table, rows, request.page_size), "the room in page_table")
        longest = lengths.new_zeros(len(table)).scatter_reduce_(0, rows, lengths, "amax")
        pool, why = (MAX_COUNT + 1) // request.page_size, "so that every slot fits an int32"
        _check_pages(request, torch.arange(len(table), device=table.device), longest, request.page_size, pool, why)


def _room(table: Tensor, rows: Tensor, page_size: int) -> Tensor:
    """How many keys each of these rows holds."""
    return (extent(table) - rows * table.stride(0)).clamp_(0, table_row_capacity(table)) * page_size


def _check_pages(request: IndexerRequest, rows: Tensor, lengths: Tensor, page_size: int, pool: int, why: str) -> None:
    """Entries past a row's length may hold anything."""
    table = request.page_table
    assert table is not None
    columns = torch.arange(-(-int(lengths.max()) // page_size) if len(lengths) else 0, device=table.device)
    fits = len(columns) <= table.shape[1]
    pages = table[:, : len(columns)] if fits else table_entries(table, rows[:, None], columns)
    used = request._replace(page_table=pages * (columns * page_size < lengths[:, None]))
    _require(used, "page_table", 0, pool - 1, why)
