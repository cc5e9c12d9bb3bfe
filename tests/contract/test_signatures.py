"""Engines call these positionally, so names, order and defaults are all part of the contract."""

import inspect

import pytest

import attn_hal
from attn_hal import flash_attn, flash_mla

MLA_NINE = (
    "q k_cache block_table cache_seqlens head_dim_v tile_scheduler_metadata num_splits=None softmax_scale=None "
    "causal=False"
)
FA_TAIL = "pack_gqa=None sm_margin=0 return_softmax_lse=False sinks=None score_mod=None aux_tensors=None ver=3"
DESCALES = "q_descale=None k_descale=None v_descale=None"
MERGE = "v_a s_a v_b s_b v_merged=None s_merged=None"
# Positional parameters, then those by keyword only.
MASKS = "alibi_slopes=None mm_prefix_range=None mm_prefix_clamp_sliding_window=False"
SIGNATURES = {
    flash_attn.flash_attn_with_kvcache: (
        "q k_cache v_cache k=None v=None qv=None rotary_cos=None rotary_sin=None cache_seqlens=None "
        "cache_batch_idx=None cache_leftpad=None page_table=None cu_seqlens_q=None cu_seqlens_k_new=None "
        f"max_seqlen_q=None rotary_seqlens=None {DESCALES} softmax_scale=None causal=False window_size=(-1,-1) "
        f"attention_chunk=None softcap=0.0 rotary_interleaved=True scheduler_metadata=None num_splits=0 {FA_TAIL}",
        f"only_qv=False out=None max_seqlen_k=None mask_mod=None {MASKS}",
    ),
    flash_attn.flash_attn_varlen_func: (
        "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q=None max_seqlen_k=None seqused_q=None seqused_k=None "
        f"page_table=None softmax_scale=None causal=False qv=None {DESCALES} window_size=(-1,-1) attention_chunk=0 "
        f"softcap=0.0 num_splits=1 {FA_TAIL}",
        f"only_qv=False out=None mask_mod=None scheduler_metadata=None {MASKS}",
    ),
    flash_attn.is_fa3_supported: ("device=None", ""),
    flash_mla.get_mla_metadata: (
        "cache_seqlens=None num_q_tokens_per_head_k=None num_heads_k=None num_heads_q=None is_fp8_kvcache=False "
        "topk=None",
        "",
    ),
    flash_mla.flash_mla_with_kvcache: (
        f"{MLA_NINE} descale_q=None descale_k=None is_fp8_kvcache=False indices=None",
        "attn_sink=None topk_length=None out=None kv_format=None enable_batch_invariant=False use_legacy=False "
        "extra_k_cache=None extra_indices_in_kvcache=None extra_topk_length=None",
    ),
    flash_mla.flash_mla_with_kvcache_fp8: (f"{MLA_NINE} descale_q=None descale_k=None", ""),
    flash_mla.flash_mla_with_kvcache_quantization: (
        f"{MLA_NINE} k_scale=None kv_cache_dtype=None is_fp8_kvcache=True",
        "",
    ),
    flash_mla.flash_mla_sparse_fwd: (
        "q kv indices sm_scale d_v=512 attn_sink=None topk_length=None",
        "out=None return_log2_lse=False",
    ),
    attn_hal.merge_state: (MERGE, ""),
    attn_hal.merge_state_v2: (MERGE, ""),
}


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__name__)
def test_signature(function):
    def spelled(kind):
        parameters = (p for p in inspect.signature(function).parameters.values() if p.kind is kind)
        return " ".join(p.name + f"={p.default}".replace(" ", "") * (p.default is not p.empty) for p in parameters)

    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    assert tuple(map(spelled, kinds)) == SIGNATURES[function]


def test_every_device_is_supported():
    assert all(flash_attn.is_fa3_supported(device) is True for device in (None, "cpu", "cuda:7"))
