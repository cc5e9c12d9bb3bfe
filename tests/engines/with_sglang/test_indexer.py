"""SGLang's `dsa` indexer on the CPU: each call through its resolvers and top-k backend, and then a whole layer."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import attn_hal
from attn_hal.conformance import Call, Logits, compare
from attn_hal.conformance.cases import PAGED_LOGITS

K = 32


@pytest.fixture(scope="module")
def dsa(release):
    if release.startswith("0."):
        pytest.skip("checked on SGLang 1.0 only")
    from tests.engines.with_sglang import absent_packages, launch

    with pytest.MonkeyPatch.context() as patch:
        for name, value in launch.ENVIRONMENT.items():
            patch.setenv(name, value)
        absent_packages.stand_in()
        attn_hal.install(children=False)
        from sglang.srt.layers.attention.dsa import dsa_topk_backend, utils

        yield SimpleNamespace(**vars(utils) | vars(dsa_topk_backend))


@pytest.fixture(params=["jit", "sgl_kernel"])
def backend(request, dsa, monkeypatch):
    monkeypatch.setenv("SGLANG_OPT_USE_TOPK_V2", str(int(request.param == "jit")))
    assert dsa.DSATopKBackend.SGL_KERNEL.should_use_topk_v2() == (request.param == "jit")
    return dsa.DSATopKBackend.SGL_KERNEL


def paging(table, **more):
    slots = (table[:, :, None] * 64 + torch.arange(64)).flatten(1).int()
    return SimpleNamespace(real_page_table=table, page_table_1=slots, page_size=64, prefill_cp_sharded=False, **more)


def test_decode(dsa, backend):
    from sglang.kernels.ops.attention.dsv4 import plan_topk_v2

    call = replace(PAGED_LOGITS, lengths=(200, 1, 64)).build()
    lengths, table = call.arguments["context_lens"], call.arguments["block_table"]
    plan = dsa.resolve_paged_mqa_logits_metadata_fn()(lengths, 64, dsa.resolve_num_sms())
    logits = dsa.resolve_fp8_paged_mqa_logits_fn()(**call.arguments | {"schedule_meta": plan})
    compare(call, [logits])
    metadata = paging(table, topk_v2_plan=plan_topk_v2(lengths[:, 0]), token_to_batch_idx=None)
    offsets = torch.arange(4, dtype=torch.int32)
    slots = backend.topk_transform(logits, lengths[:, 0], K, dsa.TopkTransformMethod.PAGED, metadata, offsets)
    compare(Call("topk", dict(scores=logits, lengths=lengths[:, 0], k=K, page_table=table, page_size=64)), [slots])


def test_prefill(dsa, backend):
    call = Logits(((0, 99), (0, 100), (100, 101), (100, 102), (100, 250))).build()
    logits = dsa.resolve_fp8_mqa_logits_fn()(**call.arguments)
    compare(call, [logits])
    starts, table = call.arguments["cu_seq_len_k_start"], torch.tensor([[4, 1, 0], [2, 5, 3]], dtype=torch.int32)
    lengths, owners = call.arguments["cu_seq_len_k_end"] - starts, torch.tensor([0, 0, 1, 1, 1], dtype=torch.int32)
    metadata, offsets = paging(table, token_to_batch_idx=owners), torch.tensor([0, 2, 5], dtype=torch.int32)
    plain = Call("topk", dict(scores=logits, lengths=lengths, k=K, row_starts=starts))
    compare(plain, [backend.topk_func(logits, lengths, K, starts)])
    for method, expected in (
        (dsa.TopkTransformMethod.RAGGED, plain.replace(offsets=starts)),
        (dsa.TopkTransformMethod.PAGED, plain.replace(page_table=table, page_size=64, row_to_batch=owners)),
    ):
        compare(expected, [backend.topk_transform(logits, lengths, K, method, metadata, offsets, starts, starts)])


@pytest.mark.parametrize("cache", ["bf16", "fp8"])
def test_the_real_indexer_and_backend_agree_with_float64(dsa, tmp_path, cache):
    from tests.engines.with_sglang import launch

    log, variables = tmp_path / "log", {"TRITON_INTERPRET": "1", "ATTN_HAL_LOG": "1"}
    with launch.started("tests.engines.with_sglang.sparse_rig", ["cpu", cache], log, variables) as process:
        assert process.wait(300) == 0, log.read_text()[-6000:]
    attention = {"flash_mla_with_kvcache"} if cache == "fp8" else {"flash_mla_sparse_fwd", "flash_attn_with_kvcache"}
    served = set(re.findall(r"attn_hal: native serves (\w+)", log.read_text()))
    assert served == {"fp8_mqa_logits", "fp8_paged_mqa_logits", "topk", *attention}
