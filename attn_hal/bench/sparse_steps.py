"""The calls for the steps of a sparse model: the indexer's logits, the top-k, and DeepSeek V4's decode."""

import functools
import itertools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attn_hal import flash_mla, indexer
from attn_hal.bench.slots import shuffled_table, top_k_slots
from attn_hal.bench.workload import V4_WINDOW, Workload


def step_call(w: Workload, generator: torch.Generator) -> "functools.partial[Any]":
    """A sequence's queries are its last tokens, and each sees the keys up to its own."""
    device, lengths = generator.device, _row_lengths(w, generator.device)
    rows, width = len(lengths), max(w.kv_lengths)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device)

    if w.call == "topk":
        return functools.partial(indexer.topk, scores=normal(rows, width), lengths=lengths, k=w.topk)
    if w.call == "v4-decode":
        # Each query has a window of its own, and picks from its sequence's compressed tokens.
        windows = replace(w, batch=rows, q=1, kv=V4_WINDOW, topk=V4_WINDOW, skew=False)
        (window_table, window_pages), (table, pages) = shuffled_table(windows, generator), shuffled_table(w, generator)
        return functools.partial(
            flash_mla.flash_mla_with_kvcache,
            q=normal(w.batch, rows // w.batch, w.heads, w.dim).bfloat16(),
            extra_k_cache=flash_mla.pack_fp8_cache(normal(pages, w.page, 1, w.dim), "V4"),
            extra_indices_in_kvcache=top_k_slots(w, table, generator),
            k_cache=flash_mla.pack_fp8_cache(normal(window_pages, w.page, 1, w.dim), "V4"),
            indices=top_k_slots(windows, window_table, generator).view(w.batch, -1, V4_WINDOW),
            attn_sink=normal(w.heads) if w.sinks else None,
            block_table=None, cache_seqlens=None, head_dim_v=w.dim_v, tile_scheduler_metadata=None,
        )  # fmt: skip
    q, weights = normal(rows, w.heads, w.dim).to(torch.float8_e4m3fn), normal(rows, w.heads) * 0.05
    if w.call == "logits":
        firsts = torch.tensor([0, *itertools.accumulate(w.kv_lengths[:-1])], dtype=torch.int32, device=device)
        starts, keys = firsts.repeat_interleave(rows // w.batch), sum(w.kv_lengths)
        return functools.partial(
            indexer.fp8_fp4_mqa_logits,
            q=(q, None), kv=(normal(keys, w.dim).to(q.dtype), (normal(keys) * 0.3).exp()), weights=weights,
            cu_seq_len_k_start=starts, cu_seq_len_k_end=starts + lengths, max_seqlen_k=width,
        )  # fmt: skip
    table, pages = shuffled_table(w, generator)
    return functools.partial(
        indexer.fp8_fp4_paged_mqa_logits,
        q=(q.unflatten(0, (w.batch, -1)), None), kv_cache=indexer.pack_keys(normal(pages, w.page, 1, w.dim)),
        weights=weights, context_lens=lengths.view(w.batch, -1), block_table=table, schedule_meta=None,
        max_context_len=width,
    )  # fmt: skip


def comparable(w: Workload, step: "functools.partial[Any]", output: Tensor) -> Tensor:
    """What two right answers share: the logits within each row's range, and the scores that a top-k chose."""
    if w.call == "topk":
        chosen = step.keywords["scores"].gather(1, output.long().clamp(min=0))
        return chosen.masked_fill(output < 0, 0).sort().values
    if w.call == "v4-decode":
        return output
    columns = torch.arange(output.shape[1], device=output.device)
    return output.masked_fill(columns >= _row_lengths(w, output.device)[:, None], 0)


def _row_lengths(w: Workload, device: torch.device) -> Tensor:
    rising = [kv - back for q, kv in zip(w.q_lengths, w.kv_lengths, strict=True) for back in reversed(range(q))]
    return torch.tensor(rising, dtype=torch.int32, device=device)
