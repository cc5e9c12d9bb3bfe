"""vLLM 0.11 and 0.35."""

import torch

from tests.adapters.stand_ins import flash_mla, module, op, package
from tests.adapters.stand_ins.arithmetic import engine_kernel, fa3_tile, flash
from tests.adapters.stand_ins.flash_attn import fa2


def _options(scale, causal, softcap, left, right, cu_q, cu_k, lengths, table, max_q, max_k):
    left = -1 if left >= max_k - 1 else left
    windowed = left >= 0 or (right > 0 and not causal)
    return windowed, {
        "scale": scale, "causal": causal, "softcap": softcap, "cu_q": cu_q, "max_q": max_q, "cu_k": cu_k,
        "window": (max_k - 1 if windowed and left < 0 else left, right), "lengths": lengths, "table": table,
    }  # fmt: skip


@op(
    "(Tensor q, Tensor k, Tensor v, Tensor? q_v, Tensor(a!)? out, Tensor? q_descale, Tensor? k_descale, "
    "Tensor? v_descale, float scale, bool causal, float softcap, int left, int right, Tensor? cu_q, Tensor? cu_k, "
    "Tensor? lengths, Tensor? table, int? max_q, int? max_k) -> Tensor[]"
)
def vllm_fa3(q, k, v, q_v, out, q_descale, k_descale, v_descale, *rest):
    windowed, options = _options(*rest)
    tile = fa3_tile(q, k, v, options["max_q"], q_v, options["table"], key_by_key=windowed)
    descales = q_descale, k_descale, v_descale
    result, lse = flash(q, k, v, qv=q_v, descales=descales, tile=tile, exact_window=True, **options)
    return [result if out is None else out.copy_(result), lse, torch.empty(0), torch.empty(0)]


def flash_attn_varlen_func(
    q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k=None, seqused_k=None, q_v=None, dropout_p=0.0,
    softmax_scale=None, causal=False, window_size=None, softcap=0.0, alibi_slopes=None, deterministic=False,
    return_attn_probs=False, block_table=None, return_softmax_lse=False, out=None, scheduler_metadata=None,
    q_descale=None, k_descale=None, v_descale=None, num_splits=0, fa_version=2, s_aux=None,
):  # fmt: skip
    assert (cu_seqlens_k is None) != (seqused_k is None) and cu_seqlens_q is not None
    assert s_aux is None or fa_version == 4
    assert all(each.stride(-1) == 1 for each in (q, k, v))
    torch.empty_like(cu_seqlens_q)  # As the real one does, for FA2's sake.
    rest = (
        softmax_scale or q.shape[-1] ** -0.5, causal, softcap, *(window_size or (-1, -1)), cu_seqlens_q, cu_seqlens_k,
        seqused_k, block_table, max_seqlen_q, max_seqlen_k,
    )  # fmt: skip
    if fa_version == 2:
        assert num_splits <= 1 and (k.dim() == 3 or (block_table is not None and k.shape[1] % 16 == 0))
        assert seqused_k is None or seqused_k.max() <= max_seqlen_k, "its splits end at max_seqlen_k"
        result, lse = fa2(q, k, v, **_options(*rest)[1])
        result = result if out is None else out.copy_(result)
    elif fa_version == 4:
        tile = 128 if block_table is None or k.shape[1] % 128 == 0 else 1
        result, lse = flash(q, k, v, sinks=s_aux, tile=tile, **_options(*rest)[1])
    else:
        result, lse, _, _ = vllm_fa3(q, k, v, q_v, out, q_descale, k_descale, v_descale, *rest)
    return (result, lse) if return_softmax_lse else result


def _flash_attn(generations):
    return module("vllm.vllm_flash_attn", flash_attn_varlen_func, is_fa_version_supported=generations.__contains__)


def old(generations=(2, 3), verdict=(True, None)):
    name = "vllm.attention.ops.flashmla"
    mla = flash_mla.tensor_plans(name, "flash_mla_sparse_prefill", is_flashmla_supported=lambda: verdict)
    return package(mla, _flash_attn(generations))


def new(generations=(2, 3), verdict=(True, None)):
    checks = dict.fromkeys(("is_flashmla_dense_supported", "is_flashmla_sparse_supported"), lambda: verdict)
    return package(flash_mla.object_plans("vllm.v1.attention.ops.flashmla", **checks), _flash_attn(generations))


def blackwell():
    def sm100_cutlass_mla_get_workspace_size(max_seq_len, num_batches, sm_count, num_kv_splits):
        return 64 * num_batches

    def sm100_cutlass_mla_decode(
        out, lse, q_nope, q_pe, kv_c_and_k_pe_cache, seq_lens, page_table, workspace, scale, num_kv_splits
    ):
        cache, offsets = kv_c_and_k_pe_cache.unsqueeze(2), torch.arange(len(out) + 1, dtype=torch.int32)
        assert q_nope.shape[1] == 128 and page_table.shape[1] * cache.shape[1] % 128 == 0
        assert len(workspace) >= 64 * len(out)
        q = torch.cat([q_nope, q_pe], -1)
        result, sums = engine_kernel(q, cache, cache[..., :512], offsets, seq_lens, page_table, 1, scale, -1)
        out[:], lse[:] = result, sums.T

    ops = module("vllm._custom_ops", sm100_cutlass_mla_decode, sm100_cutlass_mla_get_workspace_size)
    return package(ops, _flash_attn((2, 4)))
