"""The former home of `SpanMask`."""

import torch

from attn_hal.engines.transformers.calls import Spans
from attn_hal.engines.transformers.masks import Rows, SpanMask, read_spans
from attn_hal.hal.errors import UnsupportedError

__all__ = ["Rows", "SpanMask", "span_mask"]


def span_mask(rows: Rows, batch: int, queries: int, keys: int, device: torch.device) -> SpanMask:
    """A mask for `attend`, from its values."""
    shape, spans = torch.Size((batch, 1, queries, keys)), None
    if queries == 1 or 0 in shape:  # Nothing need be read, so this works under graph capture.
        starts = torch.zeros(batch, queries, dtype=torch.int64, device=device)
        spans = Spans(starts, starts + keys, None if 0 in shape else rows(0, 1)[:, 0])
    if not (spans := spans or read_spans(rows, batch, queries, keys, device)):
        raise UnsupportedError("attention_mask lets a query skip keys that other queries see")
    return SpanMask(spans, shape, torch.float32, device)
