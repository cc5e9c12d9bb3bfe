"""The function that a transformers attention layer calls: it sends the call to our kernels, or else to torch."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers.utils.import_utils import is_tracing

from attn_hal.engines.transformers import varlen
from attn_hal.engines.transformers.calls import Spans, plan, run
from attn_hal.engines.transformers.fallback import Scores, give_way, torch_attention
from attn_hal.engines.transformers.masks import SpanMask, read_spans
from attn_hal.engines.transformers.rules import Rule, mask_of
from attn_hal.engines.transformers.varlen import Sequences
from attn_hal.hal.devices import is_capturing
from attn_hal.hal.errors import UnsupportedError
from attn_hal.hal.tensors import FLOAT_DTYPES

# Models hand their own keywords down to every layer. These are known to leave the scores alone.
_NOT_FOR_ATTENTION = frozenset({
    "cache", "cache_position", "deterministic", "encoder_attention_mask", "encoder_hidden_states", "input_ids",
    "interpolate_pos_encoding", "labels", "logits_to_keep", "mm_token_type_ids", "num_items_in_batch",
    "output_hidden_states", "output_router_logits", "past_key_values", "position_embeddings", "position_ids",
    "return_dict", "seq_idx", "shift_labels", "token_type_ids", "use_cache",
})  # fmt: skip
# SDPA ignores these, which is right only if the model has put them into its mask as well.
_SELECTING_KEYS = ("block_indices", "indices")

Mask = SpanMask | Sequences | Tensor


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | Tensor | None = None,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, tokens, dim) and returns (batch, tokens, heads, dim), with no attention weights."""
    if query.shape[0] != key.shape[0]:  # Learned queries are shared by a batch.
        batch = max(query.shape[0], key.shape[0])
        query, key, value = [states.expand(batch, -1, -1, -1) for states in (query, key, value)]
    scale = float(scaling) if isinstance(scaling, Tensor) else scaling
    scores = Scores(scale, softcap or 0.0, sinks if s_aux is None else s_aux, position_bias, dropout)
    # Eager attention masks nothing unless it is given a mask, so a layer that does not say is not causal.
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    mask = mask_of_layer(module, attention_mask, query, key.shape[2], causal, sliding_window, others)
    if not (reason := _obstacle(query, key, value, mask, scores, others)):
        try:
            return _on_kernels(query, key, value, mask, scores), None
        except UnsupportedError as error:
            reason = str(error)
    if isinstance(mask, Sequences) and mask.pages is not None:
        raise UnsupportedError(f"{reason}, and SDPA can't read a paged cache: {varlen.PAGES_HINT}")
    for name in _SELECTING_KEYS:
        if others.get(name) is not None and not isinstance(mask, Tensor):
            raise UnsupportedError(f"the model passes {name} to attention, and no mask made from them: use 'sdpa'")
    give_way(reason)
    return torch_attention(query, key, value, *_for_sdpa(mask, query, key.shape[2]), scores), None


def mask_of_layer(module: Any, mask: Any, query: Tensor, keys: int, causal: bool, sliding: Any, others: dict) -> Mask:
    """The layer's own `causal` and `sliding` window count only where it has no mask, or only padding."""
    reach = sliding - 1 if sliding and isinstance(sliding, int) else -1
    window = reach, 0 if causal else reach
    batch, queries = query.shape[0], query.shape[2]
    shape = torch.Size((batch, 1, queries, keys))
    spans = isinstance(mask, SpanMask) and mask.tensor is None
    if others.get("cu_seq_lens_q") is not None and (mask is None or (spans and mask.rule and mask.shape == shape)):
        rule = Rule(window) if mask is None else mask.rule
        if varlen.offsets_apply(module, shape, rule.window, others):
            sequences = varlen.sequences_of(module, rule.window, query.device, others)
            if mask is None or mask.window:
                return sequences
            # A varlen call takes no padding, and transformers' chunks must begin again with each sequence.
            ids, positions = sequences.tokens(queries)
            rule = rule._replace(sequence_ids=ids, positions=positions)
            return mask_of(rule, shape, (0, 0), mask.spans.seen, mask.dtype, query.device)
    if spans and mask.shape == shape:
        return mask
    if spans and mask.hides_nothing():  # Eager attention would have no mask, and so no shape to match.
        mask, window = None, (-1, -1)
    elif isinstance(mask, SpanMask):
        mask = mask.as_tensor()
    if mask is not None and not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask is a {type(mask).__name__}, expected a tensor or None")
    if mask is None or _is_padding(mask, shape):
        seen = None if mask is None else mask.bool()
        return mask_of(Rule(window), shape, (keys - queries, 0), seen, query.dtype, query.device)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"attention_mask has dtype {mask.dtype}, expected bool or floating point")
    sizes = zip(reversed(mask.shape), (keys, queries, query.shape[1], batch), strict=False)
    if mask.dim() > 4 or any(size != 1 and size != full for size, full in sizes):
        raise ValueError(f"attention_mask has shape {tuple(mask.shape)}, expected {tuple(shape)}")
    return mask[(None,) * (4 - mask.dim())]


def _is_padding(mask: Tensor, shape: torch.Size) -> bool:
    """SDPA takes a 2-D mask for (queries, keys), so it is (batch, keys) only where SDPA would refuse it."""
    if mask.shape != (shape[0], shape[3]) or mask.is_floating_point():
        return False
    return mask.dtype != torch.bool or shape[0] not in (1, shape[2])


def _obstacle(query: Tensor, key: Tensor, value: Tensor, mask: Mask, scores: Scores, others: dict) -> str:
    """Why our kernels can't serve this call, as far as that shows without reading a tensor."""
    inputs = (query, key, value, scores.sinks, mask)
    if torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in inputs):
        return "attention's inputs need gradients outside torch.no_grad()"
    if scores.dropout:
        return "attention has dropout outside model.eval()"
    if scores.bias is not None:
        return "the model passes position_bias to attention"
    if scores.sinks is not None and scores.sinks.dim() > 1:
        return "the model has a sink for each token"
    for name, given in others.items():
        if given is not None and given is not False and name not in _NOT_FOR_ATTENTION and name not in varlen.KEYWORDS:
            return f"the model passes {name} to attention"
    if value.dtype not in FLOAT_DTYPES:
        return f"attention's inputs are {value.dtype}"
    if query.numel() == 0 or key.numel() == 0:
        return "attention's inputs are empty"
    if is_compiling():
        return "attention_mask is a dense tensor under torch.compile" if isinstance(mask, Tensor) else ""
    traced = is_tracing(query) and not is_capturing(query.device)
    if traced or query.is_meta or torch._C._are_functorch_transforms_active():
        return "attention's inputs have no values, or are traced by something other than torch.compile"
    return ""


def _on_kernels(query: Tensor, key: Tensor, value: Tensor, mask: Mask, scores: Scores) -> Tensor:
    if isinstance(mask, Sequences):
        return mask.run(query, key, value, scores)
    if isinstance(mask, Tensor):
        return _under_dense_mask(query, key, value, mask, scores)
    if mask.calls is None:
        if is_compiling():
            return _attend_spans(query, key, value, *mask.spans, scores.scale, scores.softcap, scores.sinks)
        _check_readable(query)
        mask.calls = plan(mask.spans)
    return run(mask.calls, query, key, value, scores)


def _check_readable(query: Tensor) -> None:
    if query.shape[2] > 1 and is_capturing(query.device):
        raise UnsupportedError("attention_mask must be read during graph capture, for more than one query token")


def _under_dense_mask(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scores: Scores) -> Tensor:
    batch, queries, keys, added = query.shape[0], query.shape[2], key.shape[2], mask.is_floating_point()
    if is_capturing(query.device):
        if added or mask.shape[1] > 1 or queries > 1:
            raise UnsupportedError("attention_mask is a dense tensor during graph capture")
        whole = mask_of(Rule(), torch.Size((batch, 1, 1, keys)), (0, 0), None, query.dtype, query.device).spans
        return run(plan(whole._replace(seen=mask[:, 0, 0].expand(batch, keys))), query, key, value, scores)
    if added and not ((mask == 0) | (mask <= torch.finfo(mask.dtype).min)).all():
        raise UnsupportedError("attention_mask adds a bias to the scores")
    visible = mask == 0 if added else mask
    if mask.shape[1] > 1 and (visible != visible[:, :1]).any():
        raise UnsupportedError("attention_mask differs between heads")
    dense = visible[:, 0].expand(batch, queries, keys)
    if not (spans := read_spans(lambda start, stop: dense[:, start:stop], batch, queries, keys, mask.device)):
        raise UnsupportedError("attention_mask lets a query skip keys that other queries see")
    out = run(plan(spans), query, key, value, scores)
    if added and scores.sinks is None and (blind := spans.starts == spans.ends).any():
        # A finite mask swamps the scores of a query that sees no key, which leaves an average of the values.
        blind &= (mask[:, 0] > -torch.inf).all(-1)
        average = value.mean(2).repeat_interleave(query.shape[1] // value.shape[1], 1)
        out = torch.where(blind[..., None, None], average[:, None], out)
    return out


def _for_sdpa(mask: Mask, query: Tensor, keys: int) -> tuple[Tensor | None, bool]:
    """Its `attn_mask` and `is_causal`. It is fastest with no mask."""
    if isinstance(mask, Tensor):
        return mask, False
    if isinstance(mask, Sequences):
        return mask.visible(query.shape[2], keys), False
    if mask.hides_nothing():
        return None, False
    if mask.window == (-1, 0) and mask.calls and mask.calls[0].ends is None and query.shape[2] == keys:
        return None, True
    return mask.visible().to(query.device), False


@torch.library.custom_op("attn_hal::attend_spans", mutates_args=())
def _attend_spans(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    ends: Tensor,
    seen: Tensor | None,
    scale: float | None,
    softcap: float,
    sinks: Tensor | None,
) -> Tensor:
    """Planning branches on the spans' values, so the compiler gets it as one op that plans when the graph runs."""
    shape = torch.Size((query.shape[0], 1, query.shape[2], key.shape[2]))
    mask = SpanMask(Spans(starts, ends, seen), shape, query.dtype, query.device)
    states = [each.detach().to(value.dtype) for each in (query, key, value)]
    with torch.no_grad():
        return attend(torch.nn.Identity(), *states, mask, scaling=scale, softcap=softcap, sinks=sinks)[0]  # type: ignore


@_attend_spans.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return value.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3])
