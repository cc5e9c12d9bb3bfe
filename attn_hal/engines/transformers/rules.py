"""Turns the function that transformers makes for a mask into spans, without evaluating it on every pair.

Masks are never judged by a model's keywords: nothing announces Llama 4's chunks, for one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers.masking_utils import (
    bidirectional_mask_function,
    causal_mask_function,
    prepare_padding_mask,
    sdpa_mask,
)
from transformers.utils.import_utils import is_tracing

from attn_hal.engines.transformers.calls import Call, Spans
from attn_hal.engines.transformers.masks import SpanMask, additive, read_spans

# transformers builds its mask functions from these. We label their results, as the compiler can't read a closure.
FACTORIES = (
    "and_masks",
    "chunked_overlay",
    "packed_sequence_mask_function",
    "remap_positions_for_packed_sequence",
    "sliding_window_bidirectional_overlay",
    "sliding_window_overlay",
)
_LABELS_COMPILE = torch.__version__ >= "2.9"


def labelling(factory: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls one of the FACTORIES."""
    function = factory(*args, **kwargs)
    if not kwargs and (_LABELS_COMPILE or not is_compiling()):
        function.attn_hal_label = (factory.__name__, args)
    return function


class Rule(NamedTuple):
    window: tuple[int, int] = (-1, -1)  # as `window_size`
    chunks: tuple[int, Tensor] | None = None  # their size, and the position at which each row's first begins
    sequence_ids: Tensor | None = None  # (batch, tokens), never falling along a row
    positions: Tensor | None = None  # (batch, tokens): where chunks count from within each packed sequence


def _rule_of(function: Any) -> Rule | None:
    """None if some part of it is not known."""
    if function is causal_mask_function:
        return Rule((-1, 0))
    if function is bidirectional_mask_function:
        return Rule()
    label: tuple[str, Any] = getattr(function, "attn_hal_label", ("", ()))
    name, arguments = label
    if name == "sliding_window_overlay" and arguments[0] > 0:
        return Rule((arguments[0] - 1, -1))
    if name == "sliding_window_bidirectional_overlay" and arguments[0] >= 0:
        return Rule((arguments[0], arguments[0]))
    if name == "chunked_overlay":
        return Rule(chunks=arguments)
    if name == "packed_sequence_mask_function":
        return Rule(sequence_ids=arguments[0])
    if name == "remap_positions_for_packed_sequence":
        inner = _rule_of(arguments[0])
        return None if inner is None else inner._replace(positions=arguments[1])
    if name == "and_masks" and len(arguments) == 2:
        return _both(_rule_of(arguments[0]), _rule_of(arguments[1]))
    return None


def _both(a: Rule | None, b: Rule | None) -> Rule | None:
    if a is None or b is None or any(x is not None and y is not None for x, y in zip(a[1:], b[1:], strict=True)):
        return None
    left, right = [max(x, y) if min(x, y) < 0 else min(x, y) for x, y in zip(a.window, b.window, strict=True)]
    return Rule((left, right), *[y if x is None else x for x, y in zip(a[1:], b[1:], strict=True)])  # type: ignore[arg-type]


def _limits(rule: Rule, query: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """The starts and the ends that a rule sets for (batch, queries) positions."""
    left, right = rule.window
    starts, ends = [query - left] if left >= 0 else [], [query + right + 1] if right >= 0 else []
    if rule.chunks is not None:
        size, first = rule.chunks
        position = query if rule.positions is None else rule.positions.gather(1, query)
        starts.append(query - (position - first[:, None]) % size)
        ends.append(starts[-1] + size)
    if rule.sequence_ids is not None:
        ids = rule.sequence_ids.contiguous()
        starts.append(torch.searchsorted(ids, ids.gather(1, query)))
        ends.append(torch.searchsorted(ids, ids.gather(1, query), right=True))
    return starts, ends


def mask_of(
    rule: Rule, shape: torch.Size, offsets: tuple[Any, Any], seen: Tensor | None, dtype: torch.dtype, device: Any
) -> SpanMask:
    """`offsets` are the positions of the first query and of the first key. Nothing here waits for the device."""
    (batch, _, queries, keys), (q_offset, kv_offset) = shape, offsets
    query = (torch.arange(queries, device=device) + q_offset).expand(batch, -1)
    starts, ends = torch.zeros_like(query), torch.full_like(query, keys)
    lower, upper = _limits(rule, query)
    for limit in lower:
        starts = torch.maximum(starts, limit - kv_offset).clamp(max=keys)
    for limit in upper:
        ends = torch.minimum(ends, limit - kv_offset)
    mask = SpanMask(Spans(starts, torch.maximum(starts, ends), seen), shape, dtype, query.device, rule)
    if seen is None and rule.chunks is None:
        mask.window = rule.window
        if rule.sequence_ids is None:
            mask.calls = _plain_calls(mask, q_offset - kv_offset)
    return mask


def _plain_calls(mask: SpanMask, past: Any) -> list[Call] | None:
    """One call, if the last query stands at the last key that counts, as our functions take it to."""
    assert mask.window is not None
    queries, keys = mask.shape[2:]
    static = isinstance(past, Tensor)  # A static cache counts on the device, and has room for its queries.
    if mask.window == (-1, -1) or (not static and past + queries == keys):
        return [Call(mask.window)]
    if mask.window[1] == 0 and queries and (static or 0 <= past + queries < keys):
        return [Call(mask.window, ends=mask.spans.ends[:, -1].int())]
    return None


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,  # an int, or a static cache's tensor
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | SpanMask | None = None,
    dtype: torch.dtype = torch.float32,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_: Any,
) -> SpanMask | Tensor:
    """Called once a forward pass for each type of layer. Never None, which a model could take for no mask at all."""
    if isinstance(attention_mask, SpanMask):  # `generate` makes masks ahead of the model for a static cache.
        return attention_mask
    device = torch.device(device)
    readable = device.type != "meta" and not is_tracing(attention_mask)

    def rows(start: int, stop: int) -> Tensor:
        sizes = (batch_size, stop - start, kv_length, q_offset + start, kv_offset)
        options = {"allow_is_causal_skip": False, "use_vmap": use_vmap, "device": device}
        return sdpa_mask(*sizes, mask_function, attention_mask, **options)[:, 0]  # type: ignore[index, arg-type]

    if torch.jit.is_tracing():  # Sizes are tensors there.
        return additive(rows(0, q_length)[:, None], dtype)
    shape = torch.Size((batch_size, 1, q_length, kv_length))
    rule = _rule_of(mask_function)
    # Positions stand for tokens only inside a packed sequence, where both step by one.
    if rule is not None and (rule.positions is None or rule.sequence_ids is not None):
        seen = prepare_padding_mask(attention_mask, kv_length, kv_offset)
        if seen is not None:
            seen = seen[:batch_size, kv_offset : kv_offset + kv_length].bool().expand(batch_size, -1)
            seen = None if readable and seen.all() else seen
        return mask_of(rule, shape, (q_offset, kv_offset), seen, dtype, device)
    if q_length == 1:  # One query's mask is all padding.
        return mask_of(Rule(), shape, (0, 0), rows(0, 1)[:, 0], dtype, device)
    if readable and 0 not in shape and (spans := read_spans(rows, batch_size, q_length, kv_length, device)):
        return SpanMask(spans, shape, dtype, device)
    return additive(rows(0, q_length)[:, None], dtype)
