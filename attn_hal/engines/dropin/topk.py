"""The top-k functions of sgl-kernel and of SGLang's JIT, on `attn_hal.indexer.topk`. Ours is always deterministic."""

from typing import Any

import torch
from torch import Tensor

from attn_hal import indexer


def fast_topk_v2(score: Tensor, lengths: Tensor, topk: int, row_starts: Tensor | None = None) -> Tensor:
    return indexer.topk(score, lengths, topk, row_starts=row_starts)


def fast_topk_transform_fused(
    score: Tensor,
    lengths: Tensor,
    page_table_size_1: Tensor,
    cu_seqlens_q: Tensor,
    topk: int,
    row_starts: Tensor | None = None,
) -> Tensor:
    rows = torch.arange(len(score), dtype=cu_seqlens_q.dtype, device=cu_seqlens_q.device)
    owners = torch.searchsorted(cu_seqlens_q[1:-1], rows, right=True, out_int32=True)
    return indexer.topk(score, lengths, topk, row_starts=row_starts, page_table=page_table_size_1, row_to_batch=owners)


def fast_topk_transform_ragged_fused(
    score: Tensor, lengths: Tensor, topk_indices_offset: Tensor, topk: int, row_starts: Tensor | None = None
) -> Tensor:
    return indexer.topk(score, lengths, topk, row_starts=row_starts, offsets=topk_indices_offset)


def plan_topk_v2(seq_lens: Tensor, static_threshold: int = -1, *, out: Tensor | None = None) -> Tensor:
    """A placeholder, which nothing here reads."""
    return seq_lens.new_zeros(len(seq_lens) + 1, 2) if out is None else out


def topk_transform_paged_v2(
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor | None,
    out_page_indices: Tensor,
    page_size: int,
    metadata: Any,
    out_raw_indices: Tensor | None = None,
    *,
    deterministic: bool = False,
    trigger_at_entry: bool = False,
) -> None:
    indexer.topk(
        scores, seq_lens, out_page_indices.shape[1], page_table=page_tables, page_size=page_size,
        out=out_page_indices, positions=out_raw_indices,
    )  # fmt: skip


def topk_transform_packed_v2(
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor,
    out_page_indices: Tensor,
    page_size: int,
    *,
    row_starts: Tensor,
    row_to_batch: Tensor | None = None,
    deterministic: bool = False,
) -> None:
    indexer.topk(
        scores, seq_lens, out_page_indices.shape[1], row_starts=row_starts, page_table=page_tables,
        page_size=page_size, row_to_batch=row_to_batch, out=out_page_indices,
    )  # fmt: skip


def topk_transform_ragged_v2(
    scores: Tensor,
    seq_lens: Tensor,
    *,
    out_offsets: Tensor,
    out_indices: Tensor,
    row_starts: Tensor | None = None,
    deterministic: bool = False,
) -> None:
    indexer.topk(scores, seq_lens, out_indices.shape[1], row_starts=row_starts, offsets=out_offsets, out=out_indices)
