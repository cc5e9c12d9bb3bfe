"""SGLang's indexer gets our logits and top-k. with_sglang/test_indexer.py has the real modules."""

import sys
from types import ModuleType

import pytest
import torch

from attn_hal import indexer
from attn_hal.conformance import Topk, compare
from attn_hal.engines.dropin import aliases
from attn_hal.engines.sglang import sparse


@pytest.fixture
def module(monkeypatch):
    monkeypatch.setitem(sys.modules, "sglang.stand_in", ModuleType("sglang.stand_in"))
    return sys.modules["sglang.stand_in"]


@pytest.mark.parametrize(("installed", "wants_torch"), [(False, False), (True, False), (False, True)])
def test_the_logits_are_ours_and_a_real_deep_gemm_keeps_its_plan(module, monkeypatch, installed, wants_torch):
    monkeypatch.setattr(sparse, "is_installed", lambda name: installed)
    for name in ("fp8_mqa_logits_fn", "fp8_paged_mqa_logits_fn", "paged_mqa_logits_metadata_fn", "num_sms"):
        setattr(module, f"resolve_{name}", lambda: "theirs")
    module._use_torch_mqa_logits = lambda: wants_torch
    sparse.supply_logits(module, None)
    assert module.resolve_fp8_mqa_logits_fn() == ("theirs" if wants_torch else indexer.fp8_mqa_logits)
    plans = module.resolve_paged_mqa_logits_metadata_fn(), module.resolve_num_sms()
    assert [each == "theirs" for each in plans] == [installed or wants_torch] * 2


def test_the_jit_topk_is_ours_in_a_known_spelling_where_our_fast_kernels_run(module):
    def paged(scores, seq_lens, page_tables, out_page_indices, page_size, metadata, out_raw_indices=None):
        return "theirs"

    module.topk_transform_paged_v2, module.plan_topk_v2 = paged, lambda seq_lens: "theirs"
    module.topk_transform_ragged_v2 = lambda scores, other: "theirs"
    sparse.supply_topk(module, None)
    call, (slots, raw) = Topk(page_size=4).build(), torch.empty(2, 5, 64, dtype=torch.int32)
    scores, lengths, table = (call.arguments[name] for name in ("scores", "lengths", "page_table"))
    module.topk_transform_paged_v2(scores, lengths, table, slots, 4, module.plan_topk_v2(lengths), raw)
    compare(call, [slots])
    compare(call.replace(page_table=None), [raw])
    assert module.topk_transform_paged_v2(scores.to("meta"), lengths, table, slots, 4, None) == "theirs"
    assert module.plan_topk_v2(lengths).shape == (6, 2)
    assert module.plan_topk_v2(lengths.to("meta")) == module.topk_transform_ragged_v2(scores, 1) == "theirs"


def test_the_topk_of_sgl_kernel_is_ours():
    call = Topk().build()
    compare(call, [aliases._Alias("sgl_kernel").fast_topk_v2(call.arguments["scores"], call.arguments["lengths"], 64)])
