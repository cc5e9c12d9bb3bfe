"""IPEX, the XPU kernels of sgl-kernel and vLLM, and the CPU ops of sgl-kernel."""

import math
from itertools import pairwise
from types import SimpleNamespace

import torch

from tests.adapters.stand_ins import module, package
from tests.adapters.stand_ins.arithmetic import attend, engine_kernel, paged


def _garbage_where_empty(out, lse):
    return out.masked_fill((lse == -math.inf).T[..., None], math.nan)


def _causal(queries, keys):
    return torch.arange(keys) <= torch.arange(queries)[:, None] + keys - queries


def ipex(build):
    """The CPU build's cache is (pages, Hk, P, D), and the XPU build's (pages, P, Hk, D)."""

    def keys_of(cache, row, count):
        return paged(cache.transpose(1, 2) if build == "cpu" else cache, row, torch.arange(count))

    class PagedAttention:
        @classmethod
        def single_query_cached_kv_attention(
            cls, output, query, key_cache, value_cache, head_mapping, scale, block_tables, context_lens, block_size,
            max_context_len, alibi_slopes, window_size=-1, k_scale=1.0, v_scale=1.0, softcap=-1.0,
        ):  # fmt: skip
            assert query.is_contiguous() and block_tables.is_contiguous() and context_lens.dtype == torch.int32
            assert key_cache.stride() == value_cache.stride() and 128 % block_size == 0
            beams = int((block_tables[:, 0] == block_tables[0, 0]).cumprod(0).sum())
            assert window_size > 0 or beams < 4 or len(query) % beams == 0, "num seqs is not divisible by beam size"
            for b, count in enumerate(context_lens.tolist()):
                assert count <= max_context_len and not 0 < window_size < count
                keys, values = (keys_of(cache, block_tables[b], count) for cache in (key_cache, value_cache))
                output[b : b + 1] = _garbage_where_empty(*attend(query[b : b + 1], keys, values, scale, None, softcap))

        @classmethod
        def flash_attn_varlen_func(
            cls, output, query, key_cache, value_cache, cu_seqlens_q, cu_seqlens_kv, max_seqlen_q, max_seqlen_kv, scale,
            is_cusal, block_tables, alibi_slopes, window_size_left=-1, window_size_right=-1, kv_cache_dtype="auto",
            k_scale=1.0, v_scale=1.0, softcap=-1.0,
        ):  # fmt: skip
            assert softcap != 0 and block_tables.is_contiguous()
            assert cu_seqlens_kv.dtype == block_tables.dtype == torch.int32
            for cache in (key_cache, value_cache):
                if build == "cpu":
                    assert cache.shape[2] == 1 or cache.stride(2) == query.shape[-1], "a page must be one matrix"
                else:
                    assert cache.is_contiguous() and query.is_contiguous() and query.shape[-1] % 64 == 0
            for b, (start, end) in enumerate(pairwise(cu_seqlens_q.tolist())):
                count = int(cu_seqlens_kv[b + 1] - cu_seqlens_kv[b])
                assert end - start <= max_seqlen_q and count <= max_seqlen_kv
                keys, values = (keys_of(cache, block_tables[b], count) for cache in (key_cache, value_cache))
                seen = _causal(end - start, count) if is_cusal else None
                output[start:end] = _garbage_where_empty(*attend(query[start:end], keys, values, scale, seen, softcap))

    llm = SimpleNamespace(modules=SimpleNamespace(PagedAttention=PagedAttention))
    return module("intel_extension_for_pytorch", llm=llm, __version__=f"2.8.0+{build}")


def _sycl(q, k, v, cu_q, lengths, table, max_q, max_k, scale, window, descales, sinks, even_up_to):
    assert q.element_size() == 2 and q.shape[-1] in (64, 96, 128, 192, 256) and q.shape[1] <= 16 * k.shape[2]
    assert all((each is not None) == (k.element_size() == 1) for each in descales) and lengths.max() <= max_k
    assert sinks is None or sinks.dtype == q.dtype
    sequences = cu_q, lengths, table, max_q
    return engine_kernel(q, k, v, *sequences, scale, window[0], (None, *descales), even_up_to, sinks=sinks)[0]


def sgl_xpu():
    def flash_attn_with_kvcache(
        q, k_cache, v_cache, k=None, v=None, qv=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
        cache_batch_idx=None, cache_leftpad=None, page_table=None, cu_seqlens_q=None, cu_seqlens_k_new=None,
        max_seqlen_q=0, max_seqlen_k=0, rotary_seqlens=None, q_descale=None, k_descale=None, v_descale=None,
        softmax_scale=None, sinks=None, causal=False, window_size=(-1, -1), softcap=0.0, rotary_interleaved=True,
        scheduler_metadata=None, num_splits=0, pack_gqa=None, sm_margin=0, return_softmax_lse=False, out=None,
    ):  # fmt: skip
        assert causal and k_cache.shape[1] in (64, 128) and (sinks is None or q.shape[-1] == 64)
        sequences = cu_seqlens_q, cache_seqlens, page_table, max_seqlen_q, max_seqlen_k
        return _sycl(q, k_cache, v_cache, *sequences, softmax_scale, window_size, (k_descale, v_descale), sinks, 1)

    return package(module("sgl_kernel.flash_attn", flash_attn_with_kvcache, is_fa3_supported=lambda: True))


def vllm_xpu():
    def flash_attn_varlen_func(
        q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k=None, seqused_k=None, q_v=None, dropout_p=0.0,
        softmax_scale=None, causal=False, window_size=None, softcap=0.0, alibi_slopes=None, deterministic=False,
        return_attn_probs=False, block_table=None, return_softmax_lse=False, out=None, scheduler_metadata=None,
        q_descale=None, k_descale=None, v_descale=None, num_splits=0, fa_version=2, s_aux=None,
    ):  # fmt: skip
        assert causal and q_descale is None and (k.shape[1] in (16, 32) or k.shape[1] % 64 == 0)
        sequences = cu_seqlens_q, seqused_k, block_table, max_seqlen_q, max_seqlen_k
        return _sycl(q, k, v, *sequences, softmax_scale, window_size, (k_descale, v_descale), s_aux, 16)

    return package(module("vllm_xpu_kernels.flash_attn_interface", flash_attn_varlen_func))


def _require_indices(q, *indices):
    assert q.element_size() == 2 and q.shape[-1] % 32 == 0
    assert all(index.dtype == torch.int64 and index.is_contiguous() for index in indices)


def _decode(q, k_buffer, v_buffer, out, key, value, loc, logits, req_to_token, requests, lengths, scale, logit_cap):
    _require_indices(q, loc, req_to_token, requests, lengths)
    k_buffer[loc], v_buffer[loc] = key, value
    for b, (request, count) in enumerate(zip(requests.tolist(), lengths.tolist(), strict=True)):
        slots, step = req_to_token[request, :count], max(-(-count // logits.shape[2]), 1)
        logits[b, ..., :-1] = 0
        for split, some in enumerate(slots.split(step) if count else ()):  # An empty split's LSE is left as it was.
            part, lse = attend(q[b : b + 1], k_buffer[some], v_buffer[some], scale, None, logit_cap)
            logits[b, :, split] = torch.cat([part[0], lse], dim=1)
        out[b] = (logits[b, ..., -1:].softmax(1) * logits[b, ..., :-1]).sum(1)


def _extend(q, k, v, out, k_buffer, v_buffer, req_to_token, requests, lengths, counts, starts, longest, scale, _cap):
    _require_indices(q, req_to_token, requests, lengths, counts, starts)
    assert longest <= 4096, "its causal mask leaks"
    for request, length, count, start in torch.stack([requests, lengths, counts, starts], 1).tolist():
        assert count <= min(length, longest), "prefix len < 0!"
        prefix, own = req_to_token[request, : length - count], slice(start, start + count)
        keys, values = torch.cat([k_buffer[prefix], k[own]]), torch.cat([v_buffer[prefix], v[own]])
        out[own] = attend(q[own], keys, values, scale, _causal(count, length))[0]


def _op(function, arity):
    function.default = SimpleNamespace(_schema=SimpleNamespace(arguments=[None] * arity))
    return function


def _ending_in(kernel, count, tail):
    def op(*arguments):
        assert arguments[count:] == tail
        kernel(*arguments[:count])

    return _op(op, count + len(tail))


def amx_ops(sglang):
    """What goes in `torch.ops.sgl_kernel`."""
    if sglang == "0.5.4":
        return SimpleNamespace(decode_attention_cpu=_op(_decode, 13), extend_attention_cpu=_op(_extend, 14))

    if sglang != "1.0.1":
        tail = (False, 0, None, None, None, True)[: 4 if sglang == "0.5.14" else 6]
        decode, extend = _ending_in(_decode, 13, tail[:4]), _ending_in(_extend, 14, tail)
        return SimpleNamespace(decode_attention_cpu=decode, extend_attention_cpu=extend)

    def decode(q, k_buffer, v_buffer, k_scale, v_scale, *rest):
        assert (k_scale, v_scale, *rest[10:]) == (1.0, 1.0, False, 0, None, None)
        _decode(q, k_buffer, v_buffer, *rest[:10])

    def extend(q, k, v, out, k_buffer, v_buffer, k_scale, v_scale, *rest):
        assert (k_scale, v_scale, *rest[8:]) == (1.0, 1.0, False, 0, None, None, None, True)
        _extend(q, k, v, out, k_buffer, v_buffer, *rest[:8])

    return SimpleNamespace(decode_attention_cpu=_op(decode, 19), extend_attention_cpu=_op(extend, 22))
