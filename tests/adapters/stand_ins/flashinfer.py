"""FlashInfer 0.6.12 to 0.7.6: the functions that take a page table."""

import math

import torch

from tests.adapters.stand_ins import module, package
from tests.adapters.stand_ins.arithmetic import engine_kernel


def _even_offsets(tokens, step):
    return torch.arange(0, tokens + 1, step, dtype=torch.int32)


def _run(query, kv_cache, workspace, table, lengths, cu_q, max_q, max_k, scales, left, out, sinks, layout):
    k, v = kv_cache if layout == "NHD" else (cache.transpose(1, 2) for cache in kv_cache)
    assert workspace.dtype == torch.uint8 and not workspace[:4096].any(), "its counters start at 0"
    assert lengths.max() <= max_k and len(lengths) == len(cu_q) - 1 == len(table)
    assert sinks is None or sinks.dtype == torch.float32
    assert all(isinstance(each, float) or each.dtype == torch.float32 for each in scales)
    descales = None, None, scales[1]
    result, lse = engine_kernel(query, k, v, cu_q, lengths, table, max_q, float(scales[0]), left, descales, sinks=sinks)
    return result if out is None else out.copy_(result), lse


def xqa_batch_decode_with_kv_cache(
    query, kv_cache, workspace_buffer, block_tables, seq_lens, max_seq_len, bmm1_scale=1.0, bmm2_scale=1.0,
    window_left=-1, out=None, sinks=None, kv_layout="NHD", enable_pdl=None, q_len_per_req=1, o_scale=1.0, mask=None,
):  # fmt: skip
    assert query.element_size() == 2 and kv_cache[0].shape[1] in (16, 32, 64, 128) and kv_cache[0].is_contiguous()
    lengths = seq_lens.view(torch.int32)
    assert q_len_per_req == 1 and lengths.min() > 0
    if kv_cache[0].element_size() == 2:  # It folds the output's scale into q's, and then leaves it out.
        bmm1_scale, bmm2_scale = bmm1_scale / bmm2_scale, 1.0
    sequences = block_tables, lengths, _even_offsets(len(query), 1), 1, max_seq_len
    scores = (bmm1_scale, bmm2_scale), window_left
    return _run(query, kv_cache, workspace_buffer, *sequences, *scores, out, sinks, kv_layout)[0]


def trtllm_batch_decode_with_kv_cache(
    query, kv_cache, workspace_buffer, block_tables, seq_lens, max_seq_len, bmm1_scale=1.0, bmm2_scale=1.0,
    window_left=-1, out=None, out_dtype=None, o_sf_scale=None, o_sf_vec_size=None, sinks=None, kv_layout="HND",
    enable_pdl=None, backend="auto", q_len_per_req=1, o_scale=1.0, mask=None, max_q_len=None, cum_seq_lens_q=None,
):  # fmt: skip
    assert query.dtype == kv_cache[0].dtype
    if q_len_per_req is not None:
        max_q_len, cum_seq_lens_q = q_len_per_req, _even_offsets(len(query), q_len_per_req)
    sequences = block_tables, seq_lens, cum_seq_lens_q, max_q_len, max_seq_len
    scores = (bmm1_scale, bmm2_scale), window_left
    return _run(query, kv_cache, workspace_buffer, *sequences, *scores, out, sinks, kv_layout)[0]


def trtllm_batch_context_with_kv_cache(
    query, kv_cache, workspace_buffer, block_tables, seq_lens, max_q_len, max_kv_len, bmm1_scale, bmm2_scale,
    batch_size, cum_seq_lens_q, cum_seq_lens_kv, window_left=-1, out=None, out_dtype=None, o_sf_scale=None,
    o_sf_vec_size=None, kv_layout="HND", enable_pdl=None, sinks=None,
):  # fmt: skip
    assert query.dtype == kv_cache[0].dtype and batch_size == len(seq_lens) and cum_seq_lens_kv.diff().equal(seq_lens)
    sequences = block_tables, seq_lens, cum_seq_lens_q, max_q_len, max_kv_len
    scores = (bmm1_scale, bmm2_scale), window_left
    return _run(query, kv_cache, workspace_buffer, *sequences, *scores, out, sinks, kv_layout)[0]


def trtllm_batch_decode_with_kv_cache_mla(
    query, kv_cache, workspace_buffer, qk_nope_head_dim, kv_lora_rank, qk_rope_head_dim, block_tables, seq_lens,
    max_seq_len, sparse_mla_top_k=0, out=None, bmm1_scale=1.0, bmm2_scale=1.0, sinks=None, enable_pdl=None,
    backend="auto", lse=None, return_lse=False,
):  # fmt: skip
    (batch, queries, *_), (_, page_size, width) = query.shape, kv_cache.shape
    assert page_size in (32, 64) and block_tables.shape[1] * page_size % 128 == 0 and backend == "trtllm-gen"
    assert width == kv_lora_rank + qk_rope_head_dim and query.dtype == kv_cache.dtype != torch.float16
    caches = kv_cache[:, :, None], kv_cache[:, :, None, :kv_lora_rank]
    sequences = block_tables, seq_lens, _even_offsets(batch * queries, queries), queries, max_seq_len
    scores = (bmm1_scale, bmm2_scale), -1
    out, lse = _run(query.flatten(0, 1), caches, workspace_buffer, *sequences, *scores, None, sinks, "NHD")
    out = out.unflatten(0, (batch, queries))
    return (out, lse.T.contiguous() / math.log(2)) if return_lse else out


def release():
    return package(
        module("flashinfer.decode", xqa_batch_decode_with_kv_cache, trtllm_batch_decode_with_kv_cache),
        module("flashinfer.prefill", trtllm_batch_context_with_kv_cache),
        module("flashinfer.mla", trtllm_batch_decode_with_kv_cache_mla),
    )
