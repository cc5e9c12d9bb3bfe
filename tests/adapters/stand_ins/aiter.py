"""AMD's aiter, on gfx942."""

import math

import torch

from tests.adapters.stand_ins import module, package
from tests.adapters.stand_ins.arithmetic import engine_kernel, flash


def unified_attention(
    q, k, v, out, cu_seqlens_q, max_seqlen_q, seqused_k, max_seqlen_k, softmax_scale, causal, window_size, block_table,
    softcap, q_descale, k_descale, v_descale, q_scales=None, alibi_slopes=None, output_scale=None, qq_bias=None,
    sinks=None,
):  # fmt: skip
    assert causal, "Only causal attention is supported"
    assert k.dtype in (torch.float16, torch.bfloat16, torch.float8_e4m3fnuz) and k.shape[1] >= 16
    if k_descale is None or v_descale is None:
        k_descale = v_descale = None
    sequences = cu_seqlens_q, seqused_k, block_table, max_seqlen_q
    scores = softmax_scale, window_size[0], (q_descale, k_descale, v_descale)
    return out.copy_(engine_kernel(q, k, v, *sequences, *scores, softcap=softcap, sinks=sinks)[0])


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, min_seqlen_q=0, dropout_p=0.0, softmax_scale=None,
    logits_soft_cap=0.0, causal=False, window_size=(-1, -1, 0), bias=None, alibi_slopes=None, deterministic=False,
    return_lse=False, return_attn_probs=False, how_v3_bf16_cvt=1, block_table=None, out=None,
):  # fmt: skip
    sequences = {"cu_q": cu_seqlens_q, "cu_k": cu_seqlens_k, "max_q": max_seqlen_q}
    out, lse = flash(q, k, v, scale=softmax_scale, causal=causal, tile=64, empty_lse=math.nan, **sequences)
    out = out.masked_fill(lse.isnan().T[..., None], math.nan)
    return (out, lse) if return_lse else out


def release():
    unified = "aiter.ops.triton.attention.unified_attention"
    return package(
        module("aiter", flash_attn_varlen_func), module(unified, unified_attention, e4m3_dtype=torch.float8_e4m3fnuz)
    )
