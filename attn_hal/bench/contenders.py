"""Who can be timed: our providers, and the baselines that come with torch."""

import contextvars
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from attn_hal import flash_attn, flash_mla
from attn_hal.bench.inputs import Inputs
from attn_hal.bench.workload import DTYPES, SPARSE_CALLS, Workload
from attn_hal.hal.dispatch import explain
from attn_hal.hal.policy import use

# Returns the output, or a tuple that starts with it.
Call = Callable[[], Any]
_DECODE_QUERIES = 16


class NotApplicable(Exception):
    """A contender has no kernel for this workload."""


@dataclass(frozen=True)
class Contender:
    """`bind` does all planning and returns the call to time. Of contenders with one name, the fastest is reported."""

    name: str
    bind: Callable[[Inputs], Call]
    peer: bool = True
    variant: str = ""
    capturable: bool = True


def our_call(x: Inputs) -> "functools.partial[Any]":
    """The public call for these inputs, spelled as SGLang spells it, under whatever `attn_hal.use` is in force."""
    w = x.workload
    if x.step is not None:
        return x.step
    if w.call == "sparse-prefill":
        return functools.partial(flash_mla.flash_mla_sparse_fwd, x.q, x.k, x.indices, x.scale, w.dim_v)  # type: ignore[arg-type]
    descale = x.descale.expand(w.batch, 1) if w.through_qv and x.descale is not None else x.descale
    q_descale = descale if w.fp8 is True else None
    options: dict[str, Any]
    if x.v is None and not w.through_qv:
        if w.call == "mla":
            options = {"causal": w.causal, "descale_q": q_descale, "descale_k": descale}
        else:
            options = {"is_fp8_kvcache": True, "indices": x.indices}
        arguments = x.q, x.k, x.page_table, x.kv_lengths, w.dim_v, *flash_mla.get_mla_metadata()
        return functools.partial(flash_mla.flash_mla_with_kvcache, *arguments, softmax_scale=x.scale, **options)
    options = {
        "cu_seqlens_q": x.cu_seqlens_q,
        "max_seqlen_q": x.max_q,
        "softmax_scale": x.scale,
        "causal": w.causal,
        "window_size": (w.window, 0) if w.window >= 0 else (-1, -1),
        "softcap": w.softcap,
        "sinks": x.sinks,
        "q_descale": q_descale,
        "k_descale": descale,
        "v_descale": descale,
    }
    q, k, v, options["qv"] = x.split_latent() if x.v is None else (x.q, x.k, x.v, None)
    if w.call == "varlen":
        options |= {"cu_seqlens_k": x.cu_seqlens_k, "max_seqlen_k": x.max_kv}
        return functools.partial(flash_attn.flash_attn_varlen_func, q, k, v, **options)
    options |= {"page_table": x.page_table, "cache_seqlens": x.kv_lengths}
    return functools.partial(flash_attn.flash_attn_with_kvcache, q, k, v, **options)


def provider(name: str, batch_invariant: bool | None = None) -> Contender:
    """One of our providers, reached through the public call."""

    def bind(inputs: Inputs) -> Call:
        call = our_call(inputs)
        with use(name, batch_invariant=batch_invariant, ordinary_inputs=True):
            explanation, overrides = explain(call), contextvars.copy_context()
        if explanation.provider is None:
            raise NotApplicable("; ".join(explanation.refusals[name]))
        # A program enters `use` once, so that stays out of the timing.
        return functools.partial(overrides.run, call)

    return Contender(name, bind, peer=False, capturable=name != "torch")


def baselines(device: torch.device | str) -> list[Contender]:
    """What a user of plain torch would write on this device."""
    if torch.device(device).type != "cuda":
        return [Contender("SDPA", _gather_and_sdpa)]
    return [] if torch.version.hip else [Contender("cuDNN", _cudnn)]


def _cudnn(x: Inputs) -> Call:
    w = x.workload
    dense = w.call == "varlen" and {*w.q_lengths, *w.kv_lengths} == {w.kv}
    if not dense or w.window >= 0 or w.sinks or w.softcap or w.fp8 or x.v is None:
        raise NotApplicable("takes only dense prefill")
    q, k, v = (tensor.unflatten(0, (w.batch, w.kv)).transpose(1, 2) for tensor in (x.q, x.k, x.v))

    def call() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = scaled_dot_product_attention(q, k, v, is_causal=w.causal, enable_gqa=w.heads != w.kv_heads)
        return out.transpose(1, 2)

    return call


def _gather_and_sdpa(x: Inputs) -> Call:
    w = x.workload
    if w.call in SPARSE_CALLS or x.step or w.sinks or w.softcap:
        raise NotApplicable("has no sinks, softcap or sparse attention")
    dtype = DTYPES[w.dtype]
    queries = x.q.flatten(0, -3).to(dtype).split(w.q_lengths)
    starts, lengths = x.cu_seqlens_k.tolist(), w.kv_lengths
    masks = [_mask(len(q), length, w, x.q.device) for q, length in zip(queries, lengths, strict=True)]

    def gather(cache: Tensor, sequence: int) -> Tensor:
        length = lengths[sequence]
        if x.page_table is None:
            tokens = cache[starts[sequence] : starts[sequence + 1]]
        else:
            pages = cache.view(torch.uint8) if w.fp8 else cache  # Older torch can't gather FP8.
            tokens = pages.index_select(0, x.page_table[sequence, : -(-length // w.page)]).flatten(0, 1)[:length]
            tokens = tokens.view(cache.dtype)
        return tokens.to(dtype).transpose(0, 1)[:, None]

    def attend(sequence: int) -> Tensor:
        k = gather(x.k, sequence)
        v = k[..., : w.dim_v] if x.v is None else gather(x.v, sequence)
        q, mask = queries[sequence].unflatten(1, (w.kv_heads, -1)), masks[sequence]
        if len(q) <= _DECODE_QUERIES:  # The heads that share a key become rows, so that it is read once.
            rows = q.transpose(0, 1).flatten(1, 2)
            mask = mask if mask is None else mask.repeat_interleave(q.shape[2], 0)
            out = scaled_dot_product_attention(rows[None], k.transpose(0, 1), v.transpose(0, 1), mask)
            return out[0].unflatten(1, (len(q), -1)).transpose(0, 1)
        k, v = (tensor.expand(-1, q.shape[2], -1, -1) for tensor in (k, v))
        causal = w.causal and mask is None
        return scaled_dot_product_attention(q.permute(1, 2, 0, 3), k, v, mask, is_causal=causal).movedim(2, 0)

    return lambda: torch.cat([attend(sequence) for sequence in range(w.batch)])


def _mask(queries: int, keys: int, w: Workload, device: torch.device) -> Tensor | None:
    """None where SDPA needs none: its own causal mask is aligned top left."""
    if not w.causal or (w.window < 0 and (queries == 1 or queries == keys > _DECODE_QUERIES)):
        return None
    behind = torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)
    return (behind >= 0) & (behind <= (w.window if w.window >= 0 else keys))
