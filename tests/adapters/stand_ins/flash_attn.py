"""FlashAttention 2, 3 and 4, as Dao-AILab and sgl-kernel spell them."""

import functools
import math

import torch

from tests.adapters.stand_ins import module, package
from tests.adapters.stand_ins.arithmetic import fa3_tile, flash


def fa2(q, k, v, **options):
    assert q.element_size() == 2 and q.shape[-1] == v.shape[-1] <= 256
    assert q.shape[-1] % 8 == 0, "it would pad a copy of the cache"
    if options.get("max_q") == 1 and q.shape[-2] > k.shape[-2]:
        assert options["cu_q"].diff().eq(1).all(), "it folds the heads of one query for each sequence"
    return flash(q, k, v, empty_lse=math.inf, **options)


def _keys(k, cu_seqlens_k, block_table, page_step):
    if block_table is None:
        return {"cu_k": cu_seqlens_k}
    assert k.shape[1] % page_step == 0
    return {"table": block_table, "lengths": cu_seqlens_k.diff()}


def version_2(page_step=256, has_softcap=True):
    def flash_attn_with_kvcache(
        q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
        cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False,
        window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0,
        return_softmax_lse=False,
    ):  # fmt: skip
        assert block_table is None or (k_cache.shape[1] % page_step == 0 and cache_batch_idx is None)
        out, lse = fa2(
            q, k_cache, v_cache, scale=softmax_scale, causal=causal, window=window_size, softcap=softcap * has_softcap,
            lengths=cache_seqlens, table=block_table, batch_idx=cache_batch_idx, leftpad=cache_leftpad,
        )  # fmt: skip
        out = out.transpose(1, 2).contiguous().transpose(1, 2)  # It follows q's strides, whatever those are.
        return (out, lse) if return_softmax_lse else out

    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None,
        causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False,
        return_attn_probs=False, block_table=None,
    ):  # fmt: skip
        out, lse = fa2(
            q, k, v, scale=softmax_scale, causal=causal, window=window_size, softcap=softcap * has_softcap,
            cu_q=cu_seqlens_q, max_q=max_seqlen_q, **_keys(k, cu_seqlens_k, block_table, page_step),
        )  # fmt: skip
        return (out, lse, None) if return_attn_probs else out

    return module("flash_attn", flash_attn_with_kvcache, flash_attn_varlen_func)


def hygon():
    """flash-attention-das. Its paged varlen ignores return_attn_probs."""

    def flash_attn_with_kvcache(
        q, k_cache, v_cache, cache_seqlens=None, cache_batch_idx=None, block_table=None, softmax_scale=None,
        causal=False, window_size=(-1, -1), softcap=0.0, num_splits=0, s_aux=None, return_softmax_lse=False,
    ):  # fmt: skip
        assert (block_table is None or k_cache.shape[1] == 64) and (s_aux is None or s_aux.dtype == q.dtype)
        out, lse = fa2(
            q, k_cache, v_cache, scale=softmax_scale, causal=causal, window=window_size, lengths=cache_seqlens,
            table=block_table, batch_idx=cache_batch_idx, sinks=s_aux,
        )  # fmt: skip
        return (out, lse) if return_softmax_lse else out

    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=0, max_seqlen_k=0, dropout_p=0.0, seqused_k=None,
        q_v=None, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None,
        deterministic=False, return_attn_probs=False, block_table=None, return_softmax_lse=False, out=None, s_aux=None,
    ):  # fmt: skip
        options = {"scale": softmax_scale, "causal": causal, "window": window_size, "max_q": max_seqlen_q}
        options["sinks"] = s_aux
        if block_table is None:
            out, lse = fa2(q, k, v, cu_q=cu_seqlens_q, cu_k=cu_seqlens_k, **options)
            return (out, lse, None) if return_attn_probs else out
        assert q.shape[-1] % 64 == 0 and (max_seqlen_q >= 16 or (cu_seqlens_q.diff() == max_seqlen_q).all())
        return fa2(q, k, v, cu_q=cu_seqlens_q, lengths=seqused_k, table=block_table, **options)[0]

    return module("flash_attn", flash_attn_with_kvcache, flash_attn_varlen_func)


def amd_triton():
    """2.8.3 under USE_TRITON_ROCM. It reads the pool as a dense cache."""
    made = version_2(1)
    paged = made.flash_attn_with_kvcache
    made.flash_attn_with_kvcache = functools.wraps(paged)(lambda **given: paged(**given | {"block_table": None}))
    return package(made, module("flash_attn.flash_attn_interface", USE_TRITON_ROCM=True))


def _fa3(q, k, v, max_q, qv, table=None, leftpad=None, **options):
    tile = fa3_tile(q, k, v, max_q, qv, table, key_by_key=leftpad is not None)
    return flash(q, k, v, max_q=max_q, qv=qv, table=table, leftpad=leftpad, tile=tile, **options)


def flash_attn_with_kvcache(
    q, k_cache, v_cache, k=None, v=None, qv=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
    cache_batch_idx=None, cache_leftpad=None, page_table=None, cu_seqlens_q=None, cu_seqlens_k_new=None,
    max_seqlen_q=None, rotary_seqlens=None, q_descale=None, k_descale=None, v_descale=None, softmax_scale=None,
    causal=False, window_size=(-1, -1), attention_chunk=0, softcap=0.0, rotary_interleaved=True,
    scheduler_metadata=None, num_splits=0, pack_gqa=None, sm_margin=0, return_softmax_lse=False,
):  # fmt: skip
    out, lse = _fa3(
        q, k_cache, v_cache, max_seqlen_q, qv, page_table, cache_leftpad, scale=softmax_scale, causal=causal,
        window=window_size, softcap=softcap, cu_q=cu_seqlens_q, lengths=cache_seqlens, batch_idx=cache_batch_idx,
        descales=(q_descale, k_descale, v_descale),
    )  # fmt: skip
    return (out, lse, None, None) if return_softmax_lse else out


def version_3():
    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, seqused_k=None,
        softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None,
        window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False,
        sm_margin=0, return_attn_probs=False,
    ):  # fmt: skip
        out, lse = _fa3(
            q, k, v, max_seqlen_q, qv, scale=softmax_scale, causal=causal, window=window_size, softcap=softcap,
            cu_q=cu_seqlens_q, cu_k=cu_seqlens_k, lengths=seqused_k, descales=(q_descale, k_descale, v_descale),
        )  # fmt: skip
        return (out, lse) if return_attn_probs else out

    return module("flash_attn_interface", flash_attn_with_kvcache, flash_attn_varlen_func)


def _fa4_varlen(
    q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None, seqused_q=None,
    seqused_k=None, page_table=None, softmax_scale=None, causal=False, window_size=(None, None), learnable_sink=None,
    softcap=0.0, num_splits=1, pack_gqa=None, score_mod=None, mask_mod=None, aux_tensors=None, return_lse=False,
    gather_kv_indices=None, config=None,
):  # fmt: skip
    """Here a score_mod takes the scores and the aux tensors; the real one is compiled."""
    assert q.element_size() == 2 and (max(q.shape[-1], v.shape[-1]) <= 128 or q.shape[-1] == 192 or qv is not None)
    assert mask_mod is None and not (score_mod and softcap)
    assert learnable_sink is None or learnable_sink.dtype == torch.bfloat16
    assert qv is None or (window_size == (None, None) and not return_lse), "its LSE is then (T, H)"
    window = [-1 if side is None else side for side in window_size]
    out, lse = flash(
        q, k, v, scale=softmax_scale, causal=causal, softcap=softcap, cu_q=cu_seqlens_q, max_q=max_seqlen_q or len(q),
        cu_k=cu_seqlens_k, lengths=seqused_k, table=page_table, window=window, qv=qv, sinks=learnable_sink,
        score_mod=score_mod and (lambda scores: score_mod(scores, aux_tensors)),
        tile=128 if page_table is None or k.shape[1] % 128 == 0 else 1,
    )  # fmt: skip
    return out, lse if return_lse else None


def version_4(name="flash_attn.cute"):
    return module(name, flash_attn_varlen_func=_fa4_varlen)


def sgl(name="sgl_kernel.flash_attn", has_fa4=True, supported=True):
    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q=None, max_seqlen_k=None, seqused_q=None, seqused_k=None,
        page_table=None, softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None,
        window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, sm_margin=0,
        return_softmax_lse=False, sinks=None, score_mod=None, aux_tensors=None, ver=3,
    ):  # fmt: skip
        options = {"softmax_scale": softmax_scale, "causal": causal, "softcap": softcap, "seqused_k": seqused_k}
        if ver == 4 and has_fa4:
            options["window_size"] = tuple(None if side < 0 else side for side in window_size)
            result = _fa4_varlen(
                q, k, v, None, cu_seqlens_q, cu_seqlens_k, page_table=page_table, score_mod=score_mod,
                aux_tensors=aux_tensors, return_lse=return_softmax_lse, **options,
            )  # fmt: skip
        else:  # It drops page_table and score_mod.
            assert supported and max_seqlen_q and max_seqlen_k
            result = version_3().flash_attn_varlen_func(
                q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, qv=qv, q_descale=q_descale,
                k_descale=k_descale, v_descale=v_descale, return_attn_probs=True, **options,
            )  # fmt: skip
        return result if return_softmax_lse else result[0]

    fa4 = {"flash_attn_varlen_func_v4": _fa4_varlen} if has_fa4 else {}
    return module(name, flash_attn_with_kvcache, flash_attn_varlen_func, is_fa3_supported=lambda: supported, **fa4)
