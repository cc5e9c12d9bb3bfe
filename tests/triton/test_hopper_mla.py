"""Which launches serve V4's decode and short drafts on Hopper, and that the MLA kernels over FP8 compile well."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import attn_hal
from attn_hal.conformance import Attention, compare
from attn_hal.conformance.cases import LATENT, SPARSE_DECODE, V4_DECODE
from attn_hal.hal.dispatch import request_of

pytest.importorskip("triton", minversion="3.6")

from attn_hal.fallbacks.reference.gathering import GatheringPlanner
from attn_hal.fallbacks.triton import plan, variants
from attn_hal.fallbacks.triton.gather import attention_planner
from attn_hal.fallbacks.triton.program import Loaded, compile_program
from attn_hal.fallbacks.triton.target import target_of
from attn_hal.fallbacks.triton.variants import Variant
from tests.triton.chips import TARGETS

HOPPER = TARGETS["sm_90"]
USUAL = replace(V4_DECODE, heads=64, topk=128, extra_topk=512)


def _request(spec):
    call = spec.build()
    return request_of(call.callable, **call.arguments)


@pytest.fixture
def launches(monkeypatch):
    """Of a spec: the first kernel, its programs, its cluster's size, and how many launches there are."""
    fitting = SimpleNamespace(metadata=SimpleNamespace(shared=0))
    monkeypatch.setattr(variants, "compile_program", lambda *_: fitting)
    monkeypatch.setattr(variants, "load_program", lambda program, _, size: Loaded((program.function, size), 1))
    monkeypatch.setattr(plan, "launching", lambda steps, *_: steps)

    def of(spec):
        request, signature = _request(spec)
        steps = attention_planner(signature, HOPPER).plan(request)
        function, cluster = steps[0].launch
        return function.__name__, steps[0].programs, cluster, len(steps)

    return of


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"batch": 8}, ("mla_cluster_attention", 80, 5, 1)),
        ({"batch": 8, "heads": 8, "queries": 2}, ("mla_cluster_attention", 80, 5, 1)),
        ({"batch": 60, "extra_topk": None}, ("mla_cluster_attention", 120, 1, 1)),
        ({"batch": 1, "extra_topk": 513}, ("mla_attention", 11, 1, 2)),
        ({"batch": 16}, ("mla_attention", 80, 1, 2)),
        ({"batch": 96}, ("mla_attention", 96, 1, 1)),
        ({"batch": 140}, ("mla_attention", 132, 1, 3)),
        ({"batch": 200}, ("mla_attention", 100, 1, 1)),
    ],
)
def test_few_queries_take_one_launch_and_many_split_only_a_short_tail(launches, changes, expected):
    assert launches(replace(USUAL, **changes)) == expected


@pytest.mark.parametrize(("batch", "keys", "count"), [(20, 900, 1), (2, 900, 2), (20, 9000, 2)])
def test_many_drafts_over_short_contexts_take_one_launch(launches, batch, keys, count):
    function, *_, steps = launches(
        Attention(heads=8, kv_heads=2, dim=128, q_lens=(12,) * batch, k_lens=(keys,) * batch)
    )
    assert (function, steps) == ("prefill_attention", count)


def test_a_split_tail_has_the_right_answers(monkeypatch):
    """The portable kernel shares the plan and the schedule, so the interpreter can run it."""
    call = replace(
        SPARSE_DECODE, batch=8, heads=2, dim=32, dim_v=16, cache_dtype=None, topk=2000, topk_length=True
    ).build()
    request, signature = request_of(call.callable, **call.arguments)
    planned, launching = [], plan.launching
    monkeypatch.setattr(plan, "launching", lambda steps, *rest: launching(planned.extend(steps) or steps, *rest))
    compare(call, attention_planner(signature, target_of(signature.device)).plan(request)(request))
    assert [step.sizes.schedule.first_sequence for step in planned] == [0, 6, 6]


def test_batch_invariant_mode_has_one_kernel_for_every_batch(launches):
    with attn_hal.use(batch_invariant=True):
        assert {launches(replace(USUAL, batch=batch))[0] for batch in (1, 96)} == {"mla_attention"}


@pytest.mark.parametrize(
    "changes",
    [
        {"layout": "unaligned"},
        {"dtype": torch.float16},
        {"extra_topk": 0},
        {"cache_dtype": None},
        {"kv_format": "V32", "dim": 576},
        {"kv_format": "V41"},
    ],
)
def test_other_calls_are_gathered_first(changes):
    assert isinstance(attention_planner(_request(replace(V4_DECODE, **changes))[1], HOPPER), GatheringPlanner)


def test_other_gpus_gather_first():
    assert isinstance(attention_planner(_request(V4_DECODE)[1], replace(HOPPER, gluon=False)), GatheringPlanner)


@pytest.mark.parametrize(
    ("spec", "variant"),
    [
        (USUAL, Variant.CLUSTER),
        (USUAL, Variant.MANY_ROWS),
        (SPARSE_DECODE, Variant.MANY_ROWS),
        (replace(LATENT, heads=128, dtype=torch.float8_e4m3fn), Variant.MANY_ROWS),
    ],
    ids=["v4-cluster", "v4", "v32", "fp8"],
)
def test_no_spills_and_whole_copies(spec, variant):
    """A lost alignment turns a copy into byte loads, and changes nothing but the speed."""
    program = variants.program_for(variant, _request(spec)[1], HOPPER)
    code = compile_program(program, HOPPER).asm["sass"]
    assert "LDGSTS.E.BYPASS.128" in code and "LDG.E.U8" not in code
    assert "STL" not in code
    assert 0 < 2 * code.count("WARPGROUP.DEPBAR") <= code.count("GMMA")
