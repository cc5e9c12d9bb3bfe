"""vLLM's Triton attention as a peer, launched as the TRITON_ATTN and TRITON_MLA backends of version 0.35 launch it."""

import torch
import triton
from torch import Tensor
from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd
from vllm.v1.attention.ops.triton_prefill_attention import context_attention_fwd
from vllm.v1.attention.ops.triton_unified_attention import MAX_3D_QUERY_LEN, unified_attention
from vllm.v1.kv_cache_interface import KVQuantMode

from attn_hal.bench import Contender, Inputs, NotApplicable
from attn_hal.bench.contenders import Call
from attn_hal.bench.workload import DTYPES

_SMALLEST_UNSPLIT_GRID, _SPLITS, _MLA_KEYS_PER_SPLIT = 128, 16, 512


def _paged(x: Inputs) -> Call:
    w = x.workload
    q, out = x.q.to(x.k.dtype), torch.empty_like(x.q, dtype=DTYPES[w.dtype])
    most_split = _SMALLEST_UNSPLIT_GRID // w.kv_heads
    parts = most_split * MAX_3D_QUERY_LEN, w.heads, _SPLITS
    scratch = [torch.empty(*parts, *rest, device=q.device) for rest in ([triton.next_power_of_2(w.dim)], [], [])]

    def call() -> Tensor:
        unified_attention(
            q, x.k, x.v, out, x.cu_seqlens_q, x.max_q, x.kv_lengths, x.max_kv, x.scale, w.causal,
            (w.window, 0) if w.window >= 0 else (-1, -1), x.page_table, w.softcap, x.descale, x.descale, x.descale,
            most_split, _SPLITS, *scratch,
            sinks=x.sinks, kv_quant_mode=KVQuantMode.FP8_PER_TENSOR if w.fp8 else KVQuantMode.NONE,
        )  # fmt: skip
        return out

    return call


def _unpaged(x: Inputs) -> Call:
    """The kernel of vLLM's encoders. Its decoders prefill through the cache, which the `kvcache` rows time."""
    w, out = x.workload, torch.empty_like(x.q)
    if w.q_lengths != w.kv_lengths or w.window >= 0 or w.softcap or w.fp8:
        raise NotApplicable("takes only whole 16-bit prompts without a cache, with no window or softcap")

    def call() -> Tensor:
        context_attention_fwd(x.q, x.k, x.v, out, x.cu_seqlens_q, x.kv_lengths, x.max_q, w.causal, sinks=x.sinks)
        return out

    return call


def _mla(x: Inputs) -> Call:
    """Each query token is a sequence of its own, and q stays in 16 bits beside an FP8 cache."""
    w = x.workload
    if w.mix or x.page_table is None:
        raise NotApplicable("takes MLA only with queries of one length")
    q = x.q.flatten(0, 1).to(DTYPES[w.dtype])
    table = x.page_table.repeat_interleave(x.max_q, 0)
    lengths = (x.kv_lengths[:, None] + torch.arange(1 - x.max_q, 1).to(x.kv_lengths) * w.causal).flatten()
    sms = torch.cuda.get_device_properties(q.device).multi_processor_count
    splits = min(triton.next_power_of_2(max(1, x.max_kv // _MLA_KEYS_PER_SPLIT)), 2 * sms)
    parts = torch.empty(len(q), w.heads, splits, w.dim_v + 1, device=q.device)
    out, lse, scale = q.new_empty(len(q), w.heads, w.dim_v), parts.new_empty(len(q), w.heads), parts.new_ones(())

    def call() -> Tensor:
        decode_attention_fwd(
            q, x.k, x.k[..., : w.dim_v], out, lse, table, lengths, parts, splits, x.scale, w.page,
            k_scale=scale, v_scale=scale, is_mla=True,
        )  # fmt: skip
        return out

    return call


def vllm_triton(x: Inputs) -> Call:
    w = x.workload
    if w.call == "mla":
        return _mla(x)
    if w.call not in ("kvcache", "varlen") or w.dim != w.dim_v:
        raise NotApplicable("has no sparse attention, and no V of another width")
    return _paged(x) if w.call == "kvcache" else _unpaged(x)


PEERS = [Contender("vLLM Triton", vllm_triton)]
