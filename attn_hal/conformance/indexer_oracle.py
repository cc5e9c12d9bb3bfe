"""What the indexer's functions must return, from their keyword arguments. It shares no code with any provider."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from attn_hal.conformance import tokens

Arguments = Mapping[str, Any]


def logits(given: Arguments) -> tuple[Tensor, Tensor]:
    """The logits in float64, with NaN where they may be anything, and the size that each would usually have."""
    q, q_scales = given["q"] if isinstance(given["q"], tuple) else (given["q"], None)
    layout = tokens.fp8_index(q.shape[-1]) if q_scales is None else tokens.MXFP4
    queries = (q.double() if q_scales is None else tokens.decode(_joined(q, q_scales), layout)).flatten(0, -3)
    width = given["max_context_len"] if "kv_cache" in given else given.get("max_seqlen_k") or len(given["kv"][0])
    clean = given.get("clean_logits", "kv" in given and not isinstance(given["q"], tuple))
    result = queries.new_full((len(queries), width), -torch.inf if clean else torch.nan)
    sizes = torch.zeros_like(result)
    for row, (column, stored) in enumerate(
        _paged_rows(given, q, layout) if "kv_cache" in given else _packed_rows(given)
    ):
        keys, weights = tokens.decode(stored, layout), given["weights"][row].double()
        # An FP8 key's scale applies after the sum, which differs from applying it before only by its sign.
        signs = (
            stored[:, -4:].clone(memory_format=torch.contiguous_format).view(torch.float32)[:, 0].sign().double()
            if q_scales is None
            else 1
        )
        columns = slice(column, column + len(keys))
        result[row, columns] = weights @ (queries[row] @ keys.T * signs).relu() * signs
        sizes[row, columns] = weights.abs() @ queries[row].norm(dim=1) * keys.norm(dim=1) / keys.shape[1] ** 0.5
    return result, sizes


def _joined(codes: Tensor, scales: Tensor) -> Tensor:
    scale_bytes = scales[..., None].clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return torch.cat([codes.view(torch.uint8), scale_bytes], -1)


def _packed_rows(given: Arguments) -> Iterator[tuple[int, Tensor]]:
    """Each row's first column, and its keys as bytes."""
    keys = _joined(*given["kv"])
    for start, end in zip(given["cu_seq_len_k_start"].tolist(), given["cu_seq_len_k_end"].tolist(), strict=True):
        yield 0 if given.get("max_seqlen_k") else start, keys[start:end]


def _paged_rows(given: Arguments, q: Tensor, layout: tokens.Layout) -> Iterator[tuple[int, Tensor]]:
    cache, lengths, count = tokens.join_pages(given["kv_cache"], layout), given["context_lens"], q.shape[1]
    for b in range(len(q)):
        for t in range(count):
            length = int(lengths[b, t]) if lengths.dim() == 2 else max(int(lengths[b]) - count + t + 1, 0)
            positions = torch.arange(length, device=q.device)
            yield 0, cache[given["block_table"][b, positions // cache.shape[1]].long(), positions % cache.shape[1], 0]


def topk(arguments: Arguments) -> Tensor:
    """By a stable sort of each row, on the CPU."""
    given = {name: value.cpu() for name, value in arguments.items() if isinstance(value, Tensor)}
    k, page_size = arguments["k"], arguments.get("page_size", 1)
    result = torch.full((len(given["scores"]), k), -1, dtype=torch.int32)
    for row, length in enumerate(given["lengths"].tolist()):
        chosen, start = torch.arange(length), int(given["row_starts"][row]) if "row_starts" in given else 0
        if length > k:
            order = given["scores"][row, start : start + length].double().sort(descending=True, stable=True).indices
            chosen = order[:k].sort().values
        if "page_table" in given:
            pages = given["page_table"][given["row_to_batch"][row] if "row_to_batch" in given else row]
            chosen = pages[chosen // page_size] * page_size + chosen % page_size
        result[row, : len(chosen)] = chosen + (given["offsets"][row] if "offsets" in given else 0)
    return result.to(arguments["scores"].device)
