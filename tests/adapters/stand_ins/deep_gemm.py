"""DeepGEMM's logits: the earlier spelling as in its source of June 2026, and the later one as in vLLM 0.35's 2.8.1."""

import torch

from attn_hal.conformance import indexer_oracle
from tests.adapters.stand_ins import module, package

_SMS, _GARBAGE = 132, 1e30


def _require_tma(*tensors):
    for each in tensors:
        assert each.is_contiguous() and each.data_ptr() % 16 == 0
        assert all(stride * each.itemsize % 16 == 0 for stride in each.stride()[:-1])


def _require_query(q, weights):
    values, scales = q
    assert values.dtype == (torch.float8_e4m3fn if scales is None else torch.int8)
    assert values.shape[-2] in (32, 64) and values.shape[-1] in (32, 64, 128) and weights.dtype == torch.float32
    _require_tma(values, weights, *[scales] * (scales is not None))


def _result(**given):
    exact = indexer_oracle.logits(given)[0]
    padded = torch.empty(len(exact), -(-exact.shape[1] // 256) * 256)
    return padded[:, : exact.shape[1]].copy_(exact.nan_to_num(_GARBAGE))


def _packed(q, kv, weights, starts, ends, max_seqlen_k):
    _require_query(q, weights)
    _require_tma(*kv)
    assert starts.is_contiguous() and ends.is_contiguous()
    assert (starts <= ends).all(), "the count of key blocks wraps around"
    assert not max_seqlen_k or (ends - starts <= max_seqlen_k).all(), "a row is written into the next"
    return _result(
        q=q, kv=kv, weights=weights, cu_seq_len_k_start=starts, cu_seq_len_k_end=ends, max_seqlen_k=max_seqlen_k
    )


def _paged(q, cache, weights, lengths, table, schedule, width):
    _require_query(q, weights)
    assert cache.dtype == torch.uint8 and cache.shape[1] == 64 and (cache.data_ptr() | cache.stride(0)) % 16 == 0
    assert lengths.shape == q[0].shape[:2] and lengths.shape[1] in (1, 2) and table.stride(1) == 1
    assert schedule.shape == (_SMS + 1, 2) and schedule[0, 0] == lengths[:, -1].sum(), "planned for other lengths"
    last = lengths[:, -1:].expand_as(lengths)
    pages = table.clamp(0, len(cache) - 1)  # TMA reads no page outside the cache.
    return _result(q=q, kv_cache=cache, weights=weights, context_lens=last, block_table=pages, max_context_len=width)


def get_num_sms():
    return _SMS


def get_paged_mqa_logits_metadata(context_lens, block_kv, num_sms, indices=None):
    assert context_lens.dim() == 2 and context_lens.is_contiguous() and block_kv == 64
    assert context_lens.any(), "the plan is read past its end"
    return context_lens[:, -1].sum().int().expand(num_sms + 1, 2)


def fp8_mqa_logits(q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, clean_logits=True, max_seqlen_k=0):
    assert not clean_logits
    return _packed((q, None), kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, max_seqlen_k)


def fp8_paged_mqa_logits(
    q, kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len, clean_logits=False, indices=None
):
    assert not clean_logits
    return _paged((q, None), kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len)


def fp8_fp4_mqa_logits(
    q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, max_seqlen_k, logits_dtype=torch.float32, schedule_meta=None
):
    assert max_seqlen_k > 0
    return _packed(q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, max_seqlen_k).to(logits_dtype)


def fp8_fp4_paged_mqa_logits(
    q, kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len, logits_dtype=torch.float32,
    indices=None,
):  # fmt: skip
    return _paged(q, kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len).to(logits_dtype)


def earlier():
    return [module("deep_gemm", fp8_mqa_logits, fp8_paged_mqa_logits, get_paged_mqa_logits_metadata, get_num_sms)]


def later(name="deep_gemm"):
    return package(
        module(name, fp8_fp4_mqa_logits, fp8_fp4_paged_mqa_logits, get_paged_mqa_logits_metadata, get_num_sms)
    )
