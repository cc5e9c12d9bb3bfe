"""Each generation of FlashMLA."""

import math

import torch

from attn_hal.conformance import tokens as packed
from tests.adapters.stand_ins import module, op
from tests.adapters.stand_ins.arithmetic import attend, flash, require_tensor_map


def dense(q, k_cache, table, lengths, head_dim_v, scale, causal):
    assert k_cache.shape[1:] == (64, 1, 576) and head_dim_v == 512 and q.element_size() == 2
    options = {"scale": scale, "causal": causal, "empty_lse": math.inf}
    return flash(q, k_cache, k_cache[..., :512], table=table, lengths=lengths, **options)


def _sparse(q, tokens, indices, scale, sink, empty_lse=math.inf):
    """For (T, H, D) queries and, for each, a tensor of slots."""
    assert q.dtype == torch.bfloat16 and q.shape[1] in (64, 128) and q.shape[2] == tokens.shape[-1]
    assert sink is None or sink.dtype == torch.float32
    results = []
    for query, slots in zip(q[:, None], indices, strict=True):
        keys = tokens[slots.long()]
        out, lse = attend(query, keys, keys[..., :512], scale)
        scores = torch.cat([query[0].float() @ keys[:, 0].float().T * scale, lse.new_full(lse.shape, -math.inf)], 1)
        out = out[0] if sink is None else out[0] * (lse - sink[:, None]).sigmoid()
        results.append((out.bfloat16(), scores.amax(1), lse[:, 0].masked_fill(lse[:, 0] == -math.inf, empty_lse)))
    return tuple(map(torch.stack, zip(*results, strict=True)))


def sparse_decode(q, k_cache, indices, scale, sink=None, topk_length=None):
    assert k_cache.shape[1:] == (64, 1, 656) and k_cache.stride(1) == 656 and indices.shape[-1] % 64 == 0
    assert topk_length is None, "V3.2 does not support dynamic topk length"
    require_tensor_map(q, indices)
    raw = k_cache.view(torch.uint8).flatten(0, 1)
    assert ((indices >= -1) & (indices < len(raw))).all(), "illegal memory access"
    scales = raw[..., 512:528].contiguous().view(torch.float32).repeat_interleave(128, -1)
    latent, rope = raw[..., :512].view(torch.float8_e4m3fn).float() * scales, raw[..., 528:].view(torch.bfloat16)
    slots = [row[row != -1] for row in indices.flatten(0, 1)]
    out, _, lse = _sparse(q.flatten(0, 1), torch.cat([latent, rope], -1), slots, scale, sink)
    return out.unflatten(0, q.shape[:2]), lse.unflatten(0, q.shape[:2]).transpose(1, 2)


def v4_decode(q, plan, scale, sink, *caches):
    """Each cache comes with its indices and lengths."""
    pools, slots, layout, counts = [], [], packed.LAYOUTS["V4"], []
    for cache, indices, lengths in (each for each in caches if each[0] is not None):
        assert cache.stride(0) % 576 == 0 and cache.stride(1) == 584 and indices.shape[-1] % 64 == 0
        require_tensor_map(q, indices)
        assert ((indices >= -1) & (indices < cache.shape[0] * cache.shape[1])).all(), "illegal memory access"
        counts.append([indices.shape[-1]] * len(q) if lengths is None else lengths.tolist())
        assert all(0 <= count <= indices.shape[-1] for count in counts[-1]), "illegal memory access"
        rows = [row[:count] for sequence, count in zip(indices, counts[-1], strict=True) for row in sequence]
        slots.append([row[row != -1] + sum(map(len, pools)) for row in rows])
        pools.append(packed.decode(packed.join_pages(cache, layout), layout).float().flatten(0, 1))
    assert plan.tile_scheduler_metadata in (None, counts), "a stale plan"
    plan.tile_scheduler_metadata = counts
    out, _, lse = _sparse(
        q.flatten(0, 1), torch.cat(pools), list(map(torch.cat, zip(*slots, strict=True))), scale, sink
    )
    return out.unflatten(0, q.shape[:2]), lse.unflatten(0, q.shape[:2]).transpose(1, 2)


def sparse_prefill(q, kv, indices, scale, sink=None, topk_length=None, base2=False):
    assert kv.dtype == torch.bfloat16 and indices.shape[-1] % 128 == 0
    require_tensor_map(q, kv)
    counts = [None] * len(q) if topk_length is None else topk_length.tolist()
    rows = [row[:count] for row, count in zip(indices[:, 0], counts, strict=True)]
    slots = [row[(row >= 0) & (row < len(kv))] for row in rows]
    out, max_logits, lse = _sparse(q, kv, slots, scale, sink, -math.inf if base2 else math.inf)
    return (out, max_logits / math.log(2), lse / math.log(2)) if base2 else (out, max_logits, lse)


def _plan(lengths, rows, topk=None):
    """Tensors that say what they were made for, which the kernel then checks."""
    assert 0 < len(lengths) <= 4096
    return torch.tensor([[rows, topk or 0]]), lengths.clone()


def _require_plan(plan, splits, q, lengths, indices=None):
    assert plan.tolist() == [[q.shape[1] * q.shape[2], 0 if indices is None else indices.shape[-1]]], "another's plan"
    assert torch.equal(splits, lengths), "a stale plan"


def dense_only():
    def get_mla_metadata(cache_seqlens, num_heads_per_head_k, num_heads_k):
        return _plan(cache_seqlens, num_heads_per_head_k)

    def flash_mla_with_kvcache(
        q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits, softmax_scale=None,
        causal=False,
    ):  # fmt: skip
        _require_plan(tile_scheduler_metadata, num_splits, q, cache_seqlens)
        return dense(q, k_cache, block_table, cache_seqlens, head_dim_v, softmax_scale, causal)

    return module("flash_mla", get_mla_metadata, flash_mla_with_kvcache)


def hygon():
    """FlashMLA-das. Only its FP8 kernels take tensors for a plan."""
    with_kvcache = dense_only().flash_mla_with_kvcache

    def get_mla_decoding_metadata_dense_fp8(cache_seqlens, num_heads_per_head_k, num_heads_k):
        return _plan(cache_seqlens, num_heads_per_head_k)

    def flash_mla_with_kvcache_quantization(
        q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits, softmax_scale=None,
        causal=False, k_scale=None, kv_cache_dtype=None,
    ):  # fmt: skip
        assert k_scale.shape == (1,) and kv_cache_dtype == "fp8_e5m2"
        plan = tile_scheduler_metadata, num_splits
        cache, scale = k_cache.view(torch.float8_e5m2).to(q.dtype), softmax_scale * float(k_scale)
        out, lse = with_kvcache(q, cache, block_table, cache_seqlens, head_dim_v, *plan, scale, causal)
        return (out * k_scale).to(q.dtype), lse

    functions = get_mla_decoding_metadata_dense_fp8, flash_mla_with_kvcache_quantization
    return object_plans(**{function.__name__: function for function in functions})


def tensor_plans(name="flash_mla", prefill_name="flash_mla_sparse_fwd", **attributes):
    def get_mla_metadata(
        cache_seqlens, num_q_tokens_per_head_k, num_heads_k, num_heads_q=None, is_fp8_kvcache=False, topk=None
    ):
        assert topk is None or (num_heads_q and is_fp8_kvcache)
        return _plan(cache_seqlens, num_q_tokens_per_head_k, topk)

    def flash_mla_with_kvcache(
        q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits, softmax_scale=None,
        causal=False, is_fp8_kvcache=False, indices=None,
    ):  # fmt: skip
        _require_plan(tile_scheduler_metadata, num_splits, q, cache_seqlens, indices)
        assert block_table.dtype == torch.int32 and len(block_table) == len(q)
        if indices is None:
            return dense(q, k_cache, block_table, cache_seqlens, head_dim_v, softmax_scale, causal)
        assert is_fp8_kvcache and not causal
        return sparse_decode(q, k_cache, indices, softmax_scale)

    def prefill(q, kv, indices, sm_scale, d_v=512):
        return sparse_prefill(q, kv, indices, sm_scale, base2=True)

    return module(name, get_mla_metadata, flash_mla_with_kvcache, **{prefill_name: prefill}, **attributes)


@op(
    "(Tensor q, Tensor k_cache, Tensor? table, Tensor? lengths, int head_dim_v, float scale, bool causal, "
    "Tensor? indices, Tensor? sink, Tensor? topk_length, Tensor? plan, Tensor? splits, Tensor(a!)? out, "
    "str? kv_format=None) "
    "-> (Tensor, Tensor, Tensor?, Tensor?)"
)
def mla_decode(q, k_cache, table, lengths, head_dim_v, scale, causal, indices, sink, topk_length, plan, splits, out):
    """It plans where it is given no plan, and returns the one that it used."""
    counts = lengths if indices is None else torch.full((len(q),), indices.shape[-1])
    if plan is None:
        plan, splits = _plan(counts, q.shape[1] * q.shape[2], None if indices is None else indices.shape[-1])
    _require_plan(plan, splits, q, counts, indices)
    if indices is None:
        result, lse = dense(q, k_cache, table, lengths, head_dim_v, scale, causal)
        assert out is None or out.shape == (len(q), 1, q.shape[1] * q.shape[2], 512), "out must be by KV head"
    else:
        result, lse = sparse_decode(q, k_cache, indices, scale, sink, topk_length)
        assert out is None or out.shape == result.shape
    return result if out is None else out.view(result.shape).copy_(result), lse, plan, splits


@op("(Tensor q, Tensor kv, Tensor indices, float scale, Tensor? sink, Tensor? topk_length) -> Tensor?[]")
def mla_prefill(*arguments):
    return list(sparse_prefill(*arguments))


class FlashMLASchedMeta:
    tile_scheduler_metadata = num_splits = None


def object_plans(name="flash_mla", **attributes):
    def get_mla_metadata(*args, **kwargs):
        return FlashMLASchedMeta(), None

    def flash_mla_with_kvcache(
        q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits=None,
        softmax_scale=None, causal=False, is_fp8_kvcache=False, indices=None, attn_sink=None, extra_k_cache=None,
        extra_indices_in_kvcache=None, topk_length=None, extra_topk_length=None, out=None,
    ):  # fmt: skip
        plan = tile_scheduler_metadata
        assert isinstance(plan, FlashMLASchedMeta) and num_splits is None
        assert attn_sink is None if indices is None else is_fp8_kvcache and not causal
        if k_cache.shape[-1] == 584:
            extra = extra_k_cache, extra_indices_in_kvcache, extra_topk_length
            result, lse = v4_decode(q, plan, softmax_scale, attn_sink, (k_cache, indices, topk_length), extra)
            return result if out is None else out.copy_(result), lse
        out, lse, plan.tile_scheduler_metadata, plan.num_splits = mla_decode(
            q, k_cache, block_table, cache_seqlens, head_dim_v, softmax_scale, causal, indices, attn_sink, topk_length,
            plan.tile_scheduler_metadata, plan.num_splits, out,
        )  # fmt: skip
        return out, lse

    def flash_mla_sparse_fwd(q, kv, indices, sm_scale, d_v=512, attn_sink=None, topk_length=None):
        return mla_prefill(q, kv, indices, sm_scale, attn_sink, topk_length)

    return module(name, get_mla_metadata, flash_mla_with_kvcache, flash_mla_sparse_fwd, **attributes)


def blackwell_only():
    def flash_mla_with_kvcache(
        q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits=None,
        softmax_scale=None, causal=False, is_fp8_kvcache=None, indices=None, attn_sink=None, topk_length=None,
        enable_batch_invariant=False,
    ):  # fmt: skip
        raise AssertionError("Only head_size_k == 512 is supported")

    return module("flash_mla", object_plans().get_mla_metadata, flash_mla_with_kvcache)


def with_legacy(built=True):
    """sgl-flash-mla."""
    legacy = object_plans()

    def flash_mla_with_kvcache(
        q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits=None,
        softmax_scale=None, causal=False, is_fp8_kvcache=None, indices=None, attn_sink=None, topk_length=None,
        enable_batch_invariant=False, use_legacy=False,
    ):  # fmt: skip
        assert use_legacy and built
        return legacy.flash_mla_with_kvcache(
            q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits, softmax_scale,
            causal, is_fp8_kvcache, indices, attn_sink, topk_length=topk_length,
        )  # fmt: skip

    def flash_mla_sparse_fwd(q, kv, indices, sm_scale, d_v=512, attn_sink=None, topk_length=None, use_legacy=False):
        assert use_legacy and built
        return sparse_prefill(q, kv, indices, sm_scale, attn_sink, topk_length)

    functions = legacy.get_mla_metadata, flash_mla_with_kvcache, flash_mla_sparse_fwd
    return module("flash_mla", *functions, has_legacy=lambda: built)
