"""SGLang 0.5's `intel_xpu`, `dual_chunk_flash_attn` and `nsa` backends: their own code, making its calls on us."""

import importlib
from types import SimpleNamespace

import pytest
import torch

from attn_hal.flash_mla import pack_fp8_cache, unpack_fp8_cache

pytestmark = pytest.mark.usefixtures("sglang_0_5")
HEADS, KV_HEADS, DIM, CONTEXT, PAGE, SCALE = 4, 2, 32, 64, 4, 0.2


def sglang(module):
    return importlib.import_module(f"sglang.srt.{module}")


def attend(q, k, v):
    """(H, D) on (keys, Hk, D), in float64."""
    k, v = (tensor.double().repeat_interleave(len(q) // tensor.shape[1], dim=1) for tensor in (k, v))
    return torch.einsum("hk,khd->hd", (torch.einsum("hd,khd->hk", q.double(), k) * SCALE).softmax(-1), v)


def prefill_then_decode(name, queries_per_token=1, window=-1):
    """Two requests through a chunked prefill and a decode step, each checked against plain causal attention."""
    torch.manual_seed(0)
    pools, batches = sglang("mem_cache.memory_pool"), sglang("model_executor.forward_batch_info")
    requests = pools.ReqToTokenPool(2, CONTEXT, "cpu", False)
    requests.req_to_token[:] = torch.arange(PAGE, PAGE + 2 * CONTEXT).view(2, CONTEXT).flip(0)
    pool = pools.MHATokenToKVPool(2 * CONTEXT, PAGE, torch.float32, KV_HEADS, DIM, 1, "cpu", False)
    dual_chunk = {"chunk_size": 20, "local_size": 4, "sparse_attention_config": [{}], "sparse_attention_enabled": False}
    dual_chunk["original_max_position_embeddings"] = CONTEXT
    config = SimpleNamespace(
        context_len=CONTEXT,
        head_dim=DIM,
        attention_arch=None,
        is_encoder_decoder=False,
        get_num_attention_heads=lambda ranks: HEADS,
        get_num_kv_heads=lambda ranks: KV_HEADS,
        hf_config=SimpleNamespace(dual_chunk_attention_config=dual_chunk),
    )
    settings = {"speculative_eagle_topk": None, "speculative_num_draft_tokens": None}
    runner = SimpleNamespace(
        model_config=config,
        server_args=SimpleNamespace(tp_size=1, kv_cache_dtype="auto", **settings),
        device="cpu",
        req_to_token_pool=requests,
        kv_cache_dtype=torch.float32,
        page_size=PAGE,
        sliding_window_size=None,
        is_hybrid=False,
    )
    backend = sglang("layers.attention.attention_registry").ATTENTION_BACKENDS[name](runner)
    layer = sglang("layers.radix_attention").RadixAttention(HEADS, DIM, SCALE, KV_HEADS, 0, sliding_window_size=window)
    q, (k, v) = torch.randn(2, CONTEXT, HEADS, DIM), torch.randn(2, 2, CONTEXT, KV_HEADS, DIM)

    for mode, starts, ends in (
        ("EXTEND", [0, 0], [21, 3]),
        ("EXTEND", [21, 3], [50, 9]),
        ("DECODE", [50, 9], [51, 10]),
    ):
        tokens = [(row, position) for row in range(2) for position in range(starts[row], ends[row])]
        chosen, lengths = tuple(torch.tensor(tokens).T), torch.tensor(ends)
        new = lengths - torch.tensor(starts)
        batch = batches.ForwardBatch(
            batches.ForwardMode[mode],
            2,
            None,
            torch.arange(2),
            lengths,
            requests.req_to_token[chosen].long(),
            sum(ends),
        )
        vars(batch).update(seq_lens_cpu=lengths, orig_seq_lens=lengths.int(), extend_prefix_lens_cpu=starts)
        vars(batch).update(extend_seq_lens=new, extend_seq_lens_cpu=new.tolist())
        vars(batch).update(req_to_token_pool=requests, token_to_kv_pool=pool, attn_backend=backend)
        backend.init_forward_metadata(batch)
        out = layer(q[chosen].flatten(1).repeat(1, queries_per_token), k[chosen], v[chosen], batch)
        seen = [(row, slice(max(0, position - window) if window > 0 else 0, position + 1)) for row, position in tokens]
        expected = torch.stack([attend(query, k[keys], v[keys]) for query, keys in zip(q[chosen], seen, strict=True)])
        torch.testing.assert_close(out.double(), expected.flatten(1), atol=1e-5, rtol=0)


@pytest.mark.parametrize("window", [-1, 7])
def test_xpu(window):
    prefill_then_decode("intel_xpu", window=window)


def test_dual_chunk():
    # It takes five rotations of each query. With all five alike, its merged chunks add up to plain attention.
    prefill_then_decode("dual_chunk_flash_attn", queries_per_token=5)


@pytest.mark.parametrize("kernel", ["fa3", "flashmla_sparse", "flashmla_kv"])
def test_nsa(kernel):
    torch.manual_seed(0)
    backend = object.__new__(sglang("layers.attention.nsa_backend").NativeSparseAttnBackend)
    vars(backend).update(num_splits=0, real_page_size=64, kv_cache_dim=656, nsa_kv_cache_store_fp8=True)
    vars(backend).update(nsa_index_topk=128, num_q_heads=HEADS)
    packed = pack_fp8_cache(torch.randn(256, 1, 576))
    q, cache = torch.randn(3, HEADS, 576).bfloat16() / 4, unpack_fp8_cache(packed)
    counts, offsets = torch.tensor([128, 1, 77], dtype=torch.int32), torch.arange(4, dtype=torch.int32)
    slots = torch.rand(3, 256).argsort()[:, :128].int().masked_fill(torch.arange(128) >= counts[:, None], -1)

    if kernel == "fa3":
        out = backend._forward_fa3(
            q[..., 512:], cache, 512, q[..., :512], slots, counts, offsets, offsets, 1, SCALE, 0, 1
        )
    elif kernel == "flashmla_sparse":
        out = backend._forward_flashmla_sparse(q, cache, 512, slots, SCALE)
    else:
        plan = backend._compute_flashmla_metadata(counts, 1)
        plan.copy_(backend._compute_flashmla_metadata(counts, 1))
        metadata = SimpleNamespace(nsa_cache_seqlens_int32=counts, flashmla_metadata=plan)
        layer = SimpleNamespace(tp_q_head_num=HEADS, head_dim=576)
        out = backend._forward_flashmla_kv(q, packed.view(torch.float8_e4m3fn), 512, SCALE, layer, metadata, slots)

    keys = [cache[row[row >= 0]] for row in slots.long()]
    expected = torch.stack([attend(query, seen, seen[..., :512]) for query, seen in zip(q, keys, strict=True)])
    assert (out.view(3, HEADS, 512) - expected).norm() < 1e-2 * expected.norm()
