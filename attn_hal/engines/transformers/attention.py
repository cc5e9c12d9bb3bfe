"""The function that a transformers attention layer calls."""

from typing import Any

import torch
from torch import Tensor

from attn_hal.engines.transformers.masks import layer_mask
from attn_hal.flash_attn import flash_attn_with_kvcache
from attn_hal.hal.errors import UnsupportedError

# Models hand their own keywords down to every layer. These are known to leave the scores alone.
_NOT_FOR_ATTENTION = frozenset({
    "cache_position", "deterministic", "encoder_attention_mask", "encoder_hidden_states", "input_ids",
    "interpolate_pos_encoding", "labels", "logits_to_keep", "mm_token_type_ids", "num_items_in_batch",
    "output_hidden_states", "output_router_logits", "past_key_values", "position_embeddings", "position_ids",
    "return_dict", "shift_labels", "token_type_ids", "use_cache",
})  # fmt: skip


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, tokens, dim) and returns (batch, tokens, heads, dim), with no attention weights."""
    if dropout:
        raise UnsupportedError(f"dropout is {dropout}, expected 0: attn_hal is for inference, so call model.eval()")
    for name, given in others.items():
        if given is not None and given is not False and name not in _NOT_FOR_ATTENTION:
            raise UnsupportedError(f"the model passes {name} to attention, which attn_hal can't honour: use 'eager'")
    if query.shape[0] == 1:  # Learned queries are shared by a batch.
        query = query.expand(key.shape[0], -1, -1, -1)
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    mask = layer_mask(attention_mask, query, key.shape[2], causal, sliding_window)

    def here(tensor: Tensor | None) -> Tensor | None:
        """A model may be spread over devices."""
        return None if tensor is None else tensor.to(query.device)

    def as_cache(states: Tensor) -> Tensor:
        if (order := here(mask.key_order)) is not None:
            states = states.gather(2, order[:, None, :, None].expand_as(states))
        # Under autocast, rotary embeddings leave q and k wider than v.
        states = states.to(value.dtype)
        return (states if states.stride(-1) == 1 else states.contiguous()).transpose(1, 2)

    q = query.to(value.dtype).transpose(1, 2)
    packed = mask.cu_seqlens_q is not None
    out = flash_attn_with_kvcache(
        q.flatten(0, 1) if packed else q,
        as_cache(key),
        as_cache(value),
        cache_seqlens=here(mask.ends),
        cache_batch_idx=here(mask.batch_rows),
        cache_leftpad=here(mask.starts),
        cu_seqlens_q=here(mask.cu_seqlens_q),
        max_seqlen_q=q.shape[1] if packed else None,
        softmax_scale=scaling,
        causal=mask.causal,
        window_size=(mask.window, -1),
        softcap=softcap or 0.0,
        sinks=sinks if s_aux is None else s_aux,
    )
    return out.view(*q.shape[:3], value.shape[-1]), None
