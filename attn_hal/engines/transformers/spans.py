"""Turns a mask's values into arguments of `flash_attn_with_kvcache`, or refuses it.

A mask can be expressed if each query sees one unbroken span of keys, once the keys that no query sees are left out.
Neighbouring queries whose spans grow or slide by one key then form a causal sequence of their own.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, NoReturn

import torch
from torch import Tensor

from attn_hal.hal.devices import is_capturing
from attn_hal.hal.errors import UnsupportedError

# The mask's rows from `start` to `stop`, as (batch, queries, keys) booleans.
Rows = Callable[[int, int], Tensor]
# A mask is read this many entries at a time, so that memory stays linear in the length.
_BLOCK_ENTRIES = 1 << 24


class _UsedAsTensor(UnsupportedError, AttributeError):
    """An AttributeError too, so that `hasattr` still tells a SpanMask from a tensor."""


@dataclass(frozen=True, eq=False)
class SpanMask:
    """What a model passes to its layers in place of a mask tensor."""

    shape: tuple[int, int, int, int]  # of the tensor that it stands for: (batch, 1, queries, keys)
    causal: bool
    window: int = -1
    starts: Tensor | None = None  # each sequence's first key; None for 0
    ends: Tensor | None = None  # one past its last key; None for all keys
    batch_rows: Tensor | None = None  # each sequence's row of the batch; None if every row is one sequence
    cu_seqlens_q: Tensor | None = None
    key_order: Tensor | None = None  # (batch, keys): moves the keys that are seen to the front

    ndim: ClassVar[int] = 4

    def _refuse_use(self, *_: object) -> NoReturn:
        raise _UsedAsTensor("this model computes with its attention_mask, which attn_hal can't follow: use 'eager'")

    __add__ = __radd__ = __and__ = __rand__ = __or__ = __ror__ = __mul__ = __rmul__ = __rsub__ = _refuse_use
    __getitem__ = __invert__ = _refuse_use

    def __getattr__(self, name: str) -> NoReturn:
        if hasattr(Tensor, name):
            self._refuse_use()
        raise AttributeError(name)


def span_mask(rows: Rows, batch: int, queries: int, keys: int, device: torch.device) -> SpanMask:
    """This waits for the device once or twice, except for one query under graph capture."""
    shape = (batch, 1, queries, keys)
    if 0 in shape:
        return SpanMask(shape, causal=False)
    if is_capturing(device):
        if queries > 1:
            raise UnsupportedError("attention_mask can't be read during graph capture, except with one query token")
        seen = rows(0, 1)[:, 0]
        return SpanMask(shape, causal=False, ends=seen.sum(-1, dtype=torch.int32), key_order=_seen_first(seen))
    starts, ends, key_order = _spans(rows, batch, queries, keys, device)
    mask = replace(_sequences(starts.cpu(), ends.cpu(), shape), key_order=key_order)
    tensors = {name: value for name, value in vars(mask).items() if isinstance(value, Tensor)}
    return replace(mask, **{name: value.to(device) for name, value in tensors.items()})  # type: ignore[arg-type]


def _seen_first(seen: Tensor) -> Tensor:
    return seen.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)


def _spans(
    rows: Rows, batch: int, queries: int, keys: int, device: torch.device
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each query's first key and one past its last, and the order of keys in which these count."""
    seen = torch.zeros(batch, keys, dtype=torch.bool, device=device)
    blocks = []
    step = max(1, _BLOCK_ENTRIES // (batch * keys))
    for start in range(0, queries, step):
        block = rows(start, min(queries, start + step))
        seen |= block.any(1)
        ones = block.to(torch.uint8)
        blocks.append(torch.stack([ones.argmax(-1), keys - 1 - ones.flip(-1).argmax(-1), ones.sum(-1)]))
    first, last, count = torch.cat(blocks, dim=-1)
    key_order = None
    if ((count > 0) & (last - first + 1 != count)).any():
        key_order, rank = _seen_first(seen), seen.cumsum(-1) - 1
        first, last = rank.gather(1, first), rank.gather(1, last)
        if broken := ((count > 0) & (last - first + 1 != count)).nonzero().tolist():
            row, query = broken[0]
            raise UnsupportedError(
                f"attention_mask lets query {query} of batch row {row} skip keys that other queries see, "
                "expected one unbroken span of keys for each query: use 'sdpa' or 'eager' for this mask"
            )
    starts = first * (count > 0)
    return starts.int(), (starts + count).int(), key_order


def _sequences(starts: Tensor, ends: Tensor, shape: tuple[int, int, int, int]) -> SpanMask:
    """Groups (batch, queries) spans into as few sequences as one call can take."""
    batch, _, queries, _ = shape
    widths, start_steps, end_steps = ends - starts, starts.diff(), ends.diff()
    if not (start_steps.any() or end_steps.any()):
        return SpanMask(shape, causal=False, starts=_unless_zero(starts[:, 0]), ends=ends[:, 0].contiguous())
    widest, after_empty = int(widths.max()), widths[:, :-1] == 0
    grows = (start_steps == 0) & (end_steps == 1)
    slides = (start_steps == 1) & (end_steps == 1) & (widths[:, 1:] == widest)
    # Bottom-right alignment leaves the queries before a sequence's first key empty, as left padding needs.
    continues = grows | slides | (after_empty & (widths[:, 1:] <= 1))
    edge = torch.ones(batch, 1, dtype=torch.bool)
    opens, closes = torch.cat([edge, ~continues], 1).flatten(), torch.cat([~continues, edge], 1).flatten()
    first, last = opens.nonzero()[:, 0], closes.nonzero()[:, 0]
    starts, ends, widths = starts.flatten(), ends.flatten(), widths.flatten()
    # A sequence's keys start where those of its first query that sees any do.
    empties = torch.zeros_like(first).index_add_(0, opens.cumsum(0) - 1, (widths == 0).long())
    mask = SpanMask(
        shape,
        causal=True,
        window=widest - 1 if slides.any() else -1,
        starts=_unless_zero(starts[torch.minimum(first + empties, last)]),
        ends=ends[last],
    )
    if len(first) == batch:
        return mask
    offsets = torch.cat([first, first.new_tensor([batch * queries])])
    return replace(mask, batch_rows=(first // queries).int(), cu_seqlens_q=offsets.int())


def _unless_zero(starts: Tensor) -> Tensor | None:
    """More providers serve a call that has no left padding."""
    return starts.contiguous() if starts.any() else None
