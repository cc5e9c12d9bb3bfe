"""Turns each query's span of keys into calls of `flash_attn_with_kvcache`, in time linear in the length.

Neighbouring queries whose spans grow or slide by one key form a causal sequence. Those with the same span form a
sequence with no mask. Each kind takes one call, in which the queries of the other kind see nothing.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_hal.engines.transformers.fallback import Scores
from attn_hal.flash_attn import flash_attn_with_kvcache
from attn_hal.hal.devices import is_capturing


class Spans(NamedTuple):
    """A query sees the keys from its start to before its end, if they are `seen`."""

    starts: Tensor  # (batch, queries), int64, from 0 to the number of keys
    ends: Tensor  # likewise, and no less than `starts`
    seen: Tensor | None = None  # (batch, keys); None for all

    def visible(self, keys: int) -> Tensor:
        """As (batch, 1, queries, keys) booleans."""
        key = torch.arange(keys, device=self.starts.device)
        inside = (key >= self.starts[..., None]) & (key < self.ends[..., None])
        return (inside if self.seen is None else inside & self.seen[:, None])[:, None]

    def among_seen(self) -> tuple[Tensor, Tensor]:
        """The starts and ends, counted in the keys that are seen."""
        assert self.seen is not None
        before = torch.nn.functional.pad(self.seen.cumsum(-1), (1, 0))
        return before.gather(1, self.starts), before.gather(1, self.ends)


class Call(NamedTuple):
    window: tuple[int, int] = (-1, -1)  # (-1, 0) is causal
    starts: Tensor | None = None  # each sequence's first key; None for 0
    ends: Tensor | None = None  # one past its last key; None for all keys
    batch_rows: Tensor | None = None  # each sequence's row of the batch; None if every row is one sequence
    cu_seqlens_q: Tensor | None = None
    key_order: Tensor | None = None  # (batch, keys): moves the keys that are seen to the front


def plan(spans: Spans) -> list[Call]:
    """This waits for the device, except under graph capture, where it takes one query in each row."""
    starts, ends, seen = spans
    device, key_order = starts.device, None
    if seen is not None:
        starts, ends = spans.among_seen()
        if is_capturing(device) or ((seen[:, 1:] > seen[:, :-1]).sum(-1) + seen[:, 0] > 1).any():
            key_order = seen.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)
        else:  # Padding at the two ends needs no copy.
            padding = seen.to(torch.uint8).argmax(-1, keepdim=True)
            starts, ends = starts + padding, ends + padding
    if is_capturing(device):
        return [Call(starts=starts[:, 0].int(), ends=ends[:, 0].int(), key_order=key_order)]
    starts, ends = (torch.stack([starts, ends]) * (ends > starts)).int().cpu()
    same = (starts.diff() == 0) & (ends.diff() == 0)
    if same.all():
        calls = [_sequences(starts, ends, same, (-1, -1))]
    else:
        fixed = (_opens(same) & _closes(same)).logical_not() & (ends > 0)
        calls = [_causal(starts * ~fixed, ends * ~fixed)] if (ends * ~fixed).any() else []
        if fixed.any():
            starts, ends = starts * fixed, ends * fixed
            calls.append(_sequences(starts, ends, (starts.diff() == 0) & (ends.diff() == 0), (-1, -1)))
    return [_on(device, call._replace(key_order=key_order)) for call in calls]


def _opens(continues: Tensor) -> Tensor:
    return torch.nn.functional.pad(~continues, (1, 0), value=True)


def _closes(continues: Tensor) -> Tensor:
    return torch.nn.functional.pad(~continues, (0, 1), value=True)


def _causal(starts: Tensor, ends: Tensor) -> Call:
    widths, start_steps, end_steps = ends - starts, starts.diff(), ends.diff()
    widest = int(widths.max())
    grows = (start_steps == 0) & (end_steps == 1)
    slides = (start_steps == 1) & (end_steps == 1) & (widths[:, 1:] == widest)
    # Bottom-right alignment leaves the queries before a sequence's first key empty, as left padding needs.
    begins = (widths[:, :-1] == 0) & (widths[:, 1:] <= 1)
    return _sequences(starts, ends, grows | slides | begins, (widest - 1 if slides.any() else -1, 0))


def _sequences(starts: Tensor, ends: Tensor, continues: Tensor, window: tuple[int, int]) -> Call:
    """`continues` says whether each query but the first is in the sequence of the one before it."""
    batch, queries = starts.shape
    opens = _opens(continues).flatten()
    first, last = opens.nonzero()[:, 0], _closes(continues).flatten().nonzero()[:, 0]
    starts, ends = starts.flatten(), ends.flatten()
    # A sequence's keys start where those of its first query that sees any do.
    empties = torch.zeros_like(first).index_add_(0, opens.cumsum(0) - 1, (ends == 0).long())
    starts = starts[torch.minimum(first + empties, last)]
    # More providers serve a call that has no left padding.
    call = Call(window, starts if starts.any() else None, ends[last])
    if len(first) == batch:
        return call
    offsets = torch.cat([first, first.new_tensor([batch * queries])])
    return call._replace(batch_rows=(first // queries).int(), cu_seqlens_q=offsets.int())


def _on(device: torch.device, call: Call) -> Call:
    return Call(*[each.to(device) if isinstance(each, Tensor) else each for each in call])  # type: ignore[arg-type]


def tokens_first(states: Tensor, dtype: torch.dtype) -> Tensor:
    """From transformers' layout to ours. Under autocast, rotary embeddings leave q and k wider than v."""
    states = states.to(dtype)
    return (states if states.stride(-1) == 1 else states.contiguous()).transpose(1, 2)


def keywords(scores: Scores, window: tuple[int, int]) -> dict[str, Any]:
    """Those that both of our attention functions take."""
    masking = {"causal": window[1] == 0, "window_size": (window[0], window[1] or -1)}
    return {"softmax_scale": scores.scale, "softcap": scores.softcap, "sinks": scores.sinks, **masking}


def run(calls: list[Call], query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
    """In the layouts of `attend`."""
    calls = [_on(query.device, call) for call in calls]  # A model may be spread over devices.
    if (order := calls[0].key_order) is not None:
        key, value = [states.gather(2, order[:, None, :, None].expand_as(states)) for states in (key, value)]
    q, k, v = [tokens_first(states, value.dtype) for states in (query, key, value)]
    outputs = [
        flash_attn_with_kvcache(
            q if call.cu_seqlens_q is None else q.flatten(0, 1),
            k,
            v,
            cache_seqlens=call.ends,
            cache_batch_idx=call.batch_rows,
            cache_leftpad=call.starts,
            cu_seqlens_q=call.cu_seqlens_q,
            max_seqlen_q=None if call.cu_seqlens_q is None else q.shape[1],
            **keywords(scores, call.window),
        ).view(*q.shape[:3], v.shape[-1])
        for call in calls
    ]
    return functools.reduce(torch.add, outputs)
