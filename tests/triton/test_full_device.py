"""Batches that fill a GPU, so that pipelines wrap around and programs take several pieces of work.

Each runs on the Hopper kernels and on the portable ones, which a Hopper GPU would otherwise never use.
"""

import functools
import random
from dataclasses import replace

import pytest
import torch

import attn_hal
from attn_hal.conformance import Attention, Logits, Sparse, Topk, compare, verify
from attn_hal.conformance.attention import MLA, VARLEN
from attn_hal.conformance.cases import ABSORBED, V4_DECODE
from attn_hal.hal.dispatch import request_of

pytest.importorskip("triton", minversion="3.4")

from attn_hal.fallbacks.triton import indexer
from attn_hal.fallbacks.triton.gather import attention_planner
from attn_hal.fallbacks.triton.target import target_of

pytestmark = pytest.mark.gpu
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def _skewed(spec, batch, most_queries, most_keys):
    draw = random.Random(batch).randint
    k_lens = [draw(0, most_keys // (1 + index % 9)) for index in range(batch)]
    q_lens = [draw(0, most_queries) if spec.packed_q else most_queries for _ in k_lens]
    return replace(spec, q_lens=tuple(q_lens), k_lens=tuple(k_lens))


def _mixed(spec, *kinds):
    """Each kind is (count, query tokens, keys). Their lengths are made uneven, and their order is shuffled."""
    draw = random.Random(len(kinds))
    pairs = [(q, max(q, k - draw.randint(0, k // 9))) for count, q, k in kinds for _ in range(count)]
    draw.shuffle(pairs)
    return replace(spec, q_lens=tuple(q for q, _ in pairs), k_lens=tuple(k for _, k in pairs))


TURNS = (9, 1, 700), (1, 1, 30_000), (2, 12, 9000), (1, 40, 20_000), (1, 300, 300), (1, 0, 50)
GQA = Attention(heads=14, kv_heads=2, dim=128)
LATENT = Attention(MLA, heads=16, kv_heads=1, dim=576, dim_v=512, page_size=64, packed_q=False)
CASES = {
    "decode": _skewed(GQA, 300, 2, 1500),
    "decode-one-long": replace(GQA, q_lens=(1,), k_lens=(40_001,)),
    "verify": _skewed(GQA, 60, 8, 3000),
    "extend": _skewed(GQA, 40, 300, 1500),
    "decode-window": _skewed(replace(GQA, dim=64, page_size=128, window=(200, 0), sinks=torch.bfloat16), 300, 1, 900),
    "decode-fp8": _skewed(replace(GQA, dtype=E4M3, descales="qkv"), 100, 1, 3000),
    "decode-fp8-cache": _skewed(replace(GQA, cache_dtype=E5M2, descales="kv", page_size=1), 100, 1, 3000),
    "prefill-192": _skewed(replace(GQA, function=VARLEN, page_size=None, dim=192, dim_v=128), 20, 700, 1500),
    "prefill-256": _skewed(replace(GQA, dim=256, dtype=torch.float16, softcap=9.0, window=(333, 0)), 20, 400, 1500),
    "prefill-64": _skewed(replace(GQA, function=VARLEN, page_size=None, dim=64, causal=False), 20, 700, 1500),
    "prefill-sharp": _skewed(replace(GQA, dtype=torch.float16, scale=0.7, page_size=64), 6, 500, 4000),
    "extend-80-window": _skewed(replace(GQA, dim=80, page_size=48, window=(500, 0), freed_pages=True), 20, 300, 3000),
    "extend-96-chunks": _skewed(replace(GQA, dim=96, page_size=32, chunk=700), 20, 300, 3000),
    "extend-leftpad": _skewed(replace(GQA, page_size=None, batch_idx=True, leftpad=(77, 0, 5, 300)), 4, 900, 3000),
    "extend-pages-of-1": _skewed(replace(GQA, page_size=1), 20, 400, 2000),
    "short-prefills": _mixed(replace(GQA, page_size=64), (17, 149, 190), (36, 1, 180)),
    "short-prefills-pages-of-1": _skewed(replace(GQA, page_size=1), 150, 120, 350),
    "short-window": _skewed(replace(GQA, dim=64, window=(127, 0), sinks=torch.float32, freed_pages=True), 9, 900, 4000),
    "drafts": _mixed(GQA, (9, 1, 700), (1, 18, 30_000), (2, 12, 9000), (1, 0, 50)),
    "drafts-wrong-hint": _mixed(replace(GQA, max_seqlen="wrong"), (3, 60, 3000), (2, 12, 9000)),
    "drafts-fp8-cache": _mixed(replace(GQA, cache_dtype=E4M3, descales="kv"), (9, 1, 700), (2, 12, 9000)),
    "drafts-fp8-28-rows": _skewed(replace(GQA, dtype=E4M3, descales="qkv", sinks=torch.float32), 60, 4, 3000),
    "drafts-fp8-cache-21-rows": _skewed(replace(GQA, cache_dtype=E5M2, page_size=1, window=(999, 0)), 60, 3, 3000),
    "drafts-fp8-wrong-hint": _mixed(replace(GQA, dtype=E4M3, max_seqlen="wrong"), (3, 9, 3000), (2, 4, 9000)),
    "even-turns": _mixed(GQA, (5, 50, 7000)),
    "turns": _mixed(GQA, *TURNS),
    "turns-among-many-decodes": _mixed(GQA, (290, 1, 400), (2, 25, 12_000), (3, 4, 2000)),
    "turns-pages-of-1": _mixed(replace(GQA, page_size=1, sinks=torch.float32), *TURNS),
    "turns-64-window": _mixed(replace(GQA, dim=64, page_size=64, window=(5000, 0), freed_pages=True), *TURNS),
    "turns-varlen-192": _mixed(replace(GQA, function=VARLEN, page_size=None, dim=192, dim_v=128), *TURNS),
    "turns-negative-scale": _mixed(replace(GQA, scale=-0.1), *TURNS[2:]),
    "turns-large-softcap": _mixed(replace(GQA, softcap=1e4), *TURNS[2:]),
    "turns-fp8": _mixed(replace(GQA, dtype=E4M3, descales="qkv"), *TURNS),
    "turns-fp8-cache": _mixed(replace(GQA, cache_dtype=E4M3, descales="kv", page_size=1), *TURNS),
    "turns-fp8-64": _mixed(replace(GQA, dim=64, dtype=torch.float16, cache_dtype=E5M2, window=(900, 0)), *TURNS),
    "turns-fp8-256": _mixed(replace(GQA, dim=256, cache_dtype=E4M3, descales="kv", softcap=30.0), *TURNS[2:]),
    "turns-alibi": _mixed(replace(GQA, alibi="by sequence"), *TURNS[2:]),
    "turns-512": _mixed(replace(GQA, dim=512), *TURNS[2:]),
    "turns-mla": _mixed(replace(GQA, kv_heads=1, dim=64, dim_v=512, qv=True), *TURNS),
    "decode-alibi": _skewed(replace(GQA, alibi="by head", softcap=9.0), 40, 2, 3000),
    "short-decode": replace(GQA, q_lens=(1, 2, 0, 1), k_lens=(1900, 700, 9, 0), sinks=torch.float32),
    "short-decode-wrong-hint": replace(GQA, q_lens=(1, 9, 1), k_lens=(900, 700, 5), max_seqlen="wrong"),
    "short-decode-fp8": replace(GQA, k_lens=(37, 1, 500), cache_dtype=E4M3, descales="kv", page_size=3),
    "short-mla": replace(LATENT, k_lens=(37, 0, 900)),
    "mla": _skewed(LATENT, 70, 1, 3000),
    "mla-fp8": _skewed(replace(LATENT, dtype=E4M3, descales="qk"), 70, 1, 3000),
    "mla-many-heads": _skewed(replace(LATENT, heads=72), 40, 2, 2000),
    "mla-many-heads-fp8": _skewed(replace(LATENT, heads=72, cache_dtype=E4M3, descales="k"), 40, 1, 2000),
    "mla-many-heads-fp8-q": _skewed(replace(LATENT, heads=72, dtype=E4M3, descales="qk"), 40, 2, 2000),
    "mla-many-heads-two-scales": _skewed(replace(ABSORBED, heads=40, cache_dtype=E4M3, descales="kv"), 40, 1, 2000),
    "mla-fp8-sharp": _skewed(replace(LATENT, dtype=E4M3, scale=0.09), 300, 1, 2000),
    "mla-many-heads-fp8-sharp": _skewed(replace(LATENT, heads=128, dtype=E4M3, scale=0.09), 60, 2, 2000),
    "decode-fp8-512": _skewed(replace(GQA, dim=512, dtype=E4M3, descales="qkv"), 40, 1, 2000),
    "mla-sharp": _skewed(replace(LATENT, heads=64, dtype=torch.float16, scale=0.3), 20, 1, 4000),
    "mla-extend": _skewed(replace(GQA, kv_heads=1, dim=64, dim_v=512, qv=True, page_size=1), 12, 200, 1000),
    "sparse-decode": Sparse(batch=45, heads=128, topk=700, pages=40, cache_dtype=torch.uint8, topk_length=True),
    "sparse-prefill": Sparse(prefill=True, batch=200, heads=128, topk=300, pages=20, sinks=True),
    "sparse-prefill-512": Sparse(prefill=True, batch=200, dim=512, topk=300, pages=20, topk_length=True),
    "v4-whole-queries": replace(V4_DECODE, batch=150, queries=2, heads=72, topk=100, topk_length=True, sinks=True),
    "v4-clusters": replace(V4_DECODE, heads=72, queries=2, topk=128, extra_topk=300, topk_length=True, sinks=True),
    "v4-window-only": replace(V4_DECODE, batch=60, heads=40, topk=128, extra_topk=None, sinks=True),
    "v4-split-tail": replace(V4_DECODE, batch=140, topk=128, extra_topk=700, extra_page_size=64),
    "v4-split-evenly": replace(V4_DECODE, batch=7, topk=128, extra_topk=700, extra_page_size=64),
    "v4-split-by-length": replace(V4_DECODE, batch=70, topk=128, extra_topk=2500, extra_page_size=1, topk_length=True),
}


def _planned(call, planner, kernels):
    request, signature = request_of(call.callable, **call.arguments)
    target = target_of(signature.device)
    if kernels == "hopper" and not target.gluon:
        pytest.skip("needs a Hopper GPU and a Triton whose Gluon we know")
    return functools.partial(planner(signature, replace(target, gluon=kernels == "hopper")).plan(request), request)


@pytest.mark.parametrize("kernels", ["hopper", "portable"])
@pytest.mark.parametrize("name", CASES)
def test_matches_the_oracle_and_repeats(name, kernels):
    call = CASES[name].build("cuda")
    run = _planned(call, attention_planner, kernels)
    first, *others = (run() for _ in range(20))
    compare(call, first)
    assert all(torch.equal(first[0], other[0]) for other in others)


@pytest.mark.parametrize("kernels", ["hopper", "portable"])
@pytest.mark.parametrize("growth", [30.0, 3000.0])
@pytest.mark.parametrize(
    "spec",
    [GQA, replace(GQA, dtype=torch.float16, window=(1500, 0)), replace(GQA, dim=512)],
    ids=["bf16", "fp16", "512"],
)
def test_scores_that_keep_passing_the_maximum(spec, growth, kernels):
    """Later keys are longer. A third of the queries are 0, so only some warps need a new maximum for a block."""
    call = replace(spec, page_size=None, q_lens=(900, 40), k_lens=(3000, 3000)).build("cuda")
    q, keys = call.arguments["q"], call.arguments["k_cache"]
    keys *= torch.linspace(1, growth, keys.shape[1], device="cuda")[:, None, None]
    q[torch.arange(len(q), device="cuda") // 5 % 3 == 0] = 0
    compare(call, _planned(call, attention_planner, kernels)())


def test_prefill_on_a_cache_shared_by_stride_zero():
    call = replace(GQA, page_size=None, q_lens=(300,) * 5, k_lens=(700,) * 5).build("cuda")
    shared = {name: call.arguments[name][:1].expand_as(call.arguments[name]) for name in ("k_cache", "v_cache")}
    with attn_hal.use("triton"):
        verify(call.replace(**shared))


@pytest.mark.parametrize("batch_idx", [False, True])
def test_a_page_table_with_no_columns(batch_idx):
    call = replace(GQA, k_lens=(0, 0, 0), lengths="implied", batch_idx=batch_idx, layout="fused").build("cuda")
    assert call.arguments["page_table"].shape[1] == 0
    with attn_hal.use("triton"):
        verify(call)


# Several sections of groups, every size of cluster, and long rows.
INDEXER_CASES = {
    "sections": Logits(tuple((row % 7 * 13, row * 7 % 900) for row in range(1100)), 800, later_spelling=True),
    "8-tokens": Logits(tuple((0, 3000 + row) for row in range(70)), 3100, heads=32),
    "wide-heads": Logits(heads=24, dim=208, clean=True),
    "128-heads": Logits(heads=128, dim=64),
    "ragged": Logits(page_size=64, lengths=(40000, 0, 1, 64, *range(300))),
    "verify": Logits(page_size=256, lengths=(9000, 2, 700), queries=2, heads=32),
    "small-pages": Logits(page_size=12, lengths=(9000, 2, 700), queries=11, heads=5, dim=32),
    "8-pieces": Topk((140000, 9000, 0, 2048, 2049, 33000), 2048, "ties", row_starts=True),
    "4-pieces": Topk((70000, 16385) * 10, 512, "close", offsets=True),
    "2-pieces": Topk((40000, 8193) * 25, 1, "normal", positions=True),
    "many-rows": Topk((40000, *range(0, 6000, 13)), 100, "close", page_size=64, positions=True),
    "most-of-a-row": Topk((70000, 40000), 39000, "extreme", page_size=3, row_to_batch=True, out=True, layout="fused"),
    "a-million": Topk((2**20 + 3, 300000), 2048, "normal", layout="unaligned"),
}


@pytest.mark.parametrize("kernels", ["hopper", "portable"])
@pytest.mark.parametrize("name", INDEXER_CASES)
def test_the_indexer_matches_the_oracle_back_to_back(name, kernels):
    call = INDEXER_CASES[name].build("cuda")
    run = _planned(call, indexer.planner, kernels)
    *_, results = (run() for _ in range(20))
    compare(call, results)
    if len(results) > 1:
        compare(call.replace(page_table=None, offsets=None), results[1:])
