"""Our indexer serves SGLang only where no real kernel would. with_sglang/test_indexer.py has the real modules."""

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
def test_logits_are_ours_only_without_deep_gemm(module, monkeypatch, installed, wants_torch):
    monkeypatch.setattr(sparse, "is_installed", lambda name: installed)
    vars(module).update(
        {name: lambda: "theirs" for name in sparse._RESOLVED}, _use_torch_mqa_logits=lambda: wants_torch
    )
    sparse.supply_logits(module, None)
    assert module.resolve_fp8_mqa_logits_fn() == ("theirs" if installed or wants_torch else indexer.fp8_mqa_logits)


def test_the_jit_topk_is_ours_only_on_a_cpu_and_in_a_known_spelling(module):
    def paged(scores, seq_lens, page_tables, out_page_indices, page_size, metadata, out_raw_indices=None):
        return "theirs"

    module.topk_transform_paged_v2, module.plan_topk_v2 = paged, lambda seq_lens, other: "theirs"
    sparse.supply_topk_on_cpu(module, None)
    call, (slots, raw) = Topk(page_size=4).build(), torch.empty(2, 5, 64, dtype=torch.int32)
    scores, *rest = (call.arguments[name] for name in ("scores", "lengths", "page_table"))
    module.topk_transform_paged_v2(scores, *rest, slots, 4, None, raw)
    compare(call, [slots])
    compare(call.replace(page_table=None), [raw])
    assert module.topk_transform_paged_v2(scores.to("meta"), *rest, slots, 4, None) == "theirs"
    assert module.plan_topk_v2(rest[0], 1) == "theirs"


def test_a_real_sgl_kernel_keeps_its_topk(module, monkeypatch):
    monkeypatch.setattr(aliases, "_real", lambda name: module)
    module.fast_topk_v2 = "theirs"
    assert aliases._Alias("sgl_kernel").fast_topk_v2 == "theirs"
    monkeypatch.setattr(aliases, "_real", lambda name: None)
    call = Topk().build()
    compare(call, [aliases._Alias("sgl_kernel").fast_topk_v2(call.arguments["scores"], call.arguments["lengths"], 64)])
