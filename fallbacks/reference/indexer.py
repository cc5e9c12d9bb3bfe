"""The indexer's logits and its top-k."""

import math

import torch
from torch import Tensor

from attn_hal.fallbacks.reference.softmax import block_elements
from attn_hal.hal.ops import Feature, LogitsRequest, TopkRequest
from attn_hal.hal.tensors import table_entries

FEATURES = frozenset({Feature.MXFP4})
_KEY_BLOCK = 2048


def fill_logits(request: LogitsRequest) -> None:
    """For a request whose ranges have been checked."""
    ends, weights, device = request.ends.flatten().long(), request.weights, request.q.device
    if request.starts is None:
        starts, together = torch.zeros_like(ends), max(request.q.shape[1], 1)
    else:
        starts, ends = request.starts.long(), ends.clamp(max=len(request.k))
        together = max(block_elements(device) // (_KEY_BLOCK * weights.shape[1]), 1)
    queries = _values(request, request.q, request.q_scales).flatten(0, -3)
    ranges = list(zip(starts.tolist(), ends.tolist(), strict=True))
    for first in range(0, len(ranges), together):
        rows = slice(first, first + together)
        lows, highs = zip(*[each for each in ranges[rows] if each[0] < each[1]] or [(0, 0)], strict=True)
        for start in range(min(lows), max(highs), _KEY_BLOCK):
            positions = torch.arange(start, min(start + _KEY_BLOCK, max(highs)), device=device)
            keys, scales = _keys(request, first // together, positions)
            logits = (weights[rows, None] @ (queries[rows] @ keys.T).relu_())[:, 0] * scales
            row, key = ((positions >= starts[rows, None]) & (positions < ends[rows, None])).nonzero().unbind(1)
            columns = positions[key] - starts[rows][row] * request.relative
            request.logits[first + row, columns] = logits[row, key].to(request.logits.dtype)


def _values(request: LogitsRequest, codes: Tensor, scales: Tensor | None) -> Tensor:
    """In float32. An FP8 key's scale is left out, since it applies after the sum."""
    if request.q_scales is None or scales is None:
        return codes.view(torch.float8_e4m3fn).float()
    exponents = scales[..., None] >> torch.arange(0, 32, 8, device=scales.device)
    tokens = torch.cat([codes.view(torch.uint8), exponents.to(torch.uint8)], dim=-1)
    return request.cache_format.decode(tokens, torch.float32)


def _keys(request: LogitsRequest, sequence: int, positions: Tensor) -> tuple[Tensor, Tensor | float]:
    if request.page_table is None:
        assert request.k_scales is not None
        codes, scales = request.k.view(torch.uint8)[positions], request.k_scales[positions]
    else:
        page_size = request.k.shape[1]
        pages = table_entries(request.page_table, positions.new_tensor(sequence), positions // page_size)
        tokens = request.cache_format.tokens_at(request.k, pages.long(), positions % page_size)
        codes, scales = tokens[:, :-4], tokens.view(torch.int32)[:, -1]
    return _values(request, codes, scales), scales.view(torch.float32) if request.q_scales is None else 1.0


def fill_topk(request: TopkRequest) -> None:
    """For a request whose ranges have been checked."""
    scores, (count, k) = request.scores, request.out.shape
    steps = torch.arange(k, device=scores.device)
    chosen = steps.repeat(count, 1)
    long_rows = (request.lengths > k).nonzero()[:, 0]
    if len(long_rows) and k:
        positions = torch.arange(int(request.lengths.max()), device=scores.device)
        for rows in long_rows.split(max(block_elements(scores.device) // len(positions), 1)):
            columns = positions if request.row_starts is None else positions + request.row_starts[rows, None]
            ranks = _ranks(scores[rows[:, None], columns.clamp(max=scores.shape[1] - 1)]) * 2**31 - positions
            ranks.masked_fill_(positions >= request.lengths[rows, None], torch.iinfo(torch.int64).min)
            chosen[rows] = ranks.topk(k, sorted=False).indices.sort().values
    write_topk(request, chosen.masked_fill_(steps >= request.lengths[:, None], -1))


def write_topk(request: TopkRequest, positions: Tensor) -> None:
    """Fill the results from the chosen positions, among which −1 is padding."""
    chosen, count = positions.clamp(min=0), len(positions)
    if request.page_table is not None and request.page_table.numel():
        owners = torch.arange(count, device=chosen.device) if request.row_to_batch is None else request.row_to_batch
        pages = table_entries(request.page_table, owners[:, None].long(), chosen // request.page_size)
        chosen = pages * request.page_size + chosen % request.page_size
    elif request.offsets is not None:
        chosen += request.offsets[:, None]
    request.out.copy_(chosen.masked_fill_(positions < 0, -1))
    if request.positions is not None:
        request.positions.copy_(positions)


def _ranks(scores: Tensor) -> Tensor:
    """Integers in the scores' order, as a sort has it: the two zeros are equal, and NaN is above infinity."""
    bits = scores.masked_fill(scores.isnan(), math.nan).view(torch.int32).long()
    return torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
