"""Shared prefixes: the groups that are found, and the answers with them, in the interpreter and on a GPU."""

from dataclasses import replace

import pytest
import torch

from attn_hal.conformance import Attention, compare
from attn_hal.conformance.cases import CASES, SHARING
from attn_hal.hal.dispatch import request_of

pytest.importorskip("triton", minversion="3.4")

from attn_hal.fallbacks.triton import plan_queued
from attn_hal.fallbacks.triton.common import prefixes
from attn_hal.fallbacks.triton.common.arguments import Pointers
from attn_hal.fallbacks.triton.plan import AttentionPlanner
from attn_hal.fallbacks.triton.sizes import input_positions, sizes_of
from attn_hal.fallbacks.triton.target import target_of

SHARED_CASES = {case.name: case.spec for case in CASES if case.feature == "shared-prefix"}
SMALL = replace(SHARING, heads=4, kv_heads=1, dim=16)
E4M3 = torch.float8_e4m3fn


@pytest.fixture
def short_prefixes(monkeypatch):
    monkeypatch.setattr(plan_queued, "_LEAST_PREFIX", 128)
    monkeypatch.setattr(plan_queued, "_LEAST_SAVING", 0)


def _planner(call, **changes):
    request, signature = request_of(call.callable, **call.arguments)
    target = replace(target_of(signature.device), **changes)
    return AttentionPlanner(replace(signature, shares_prefixes=True), target), request


def _shared_keys(call):
    """For each sequence, as `find_prefixes` leaves them. None if it is not launched."""
    planner, request = _planner(call)
    steps = planner._steps(request, sizes_of(request))
    if not (schedule := steps[0].sizes.schedule).least_prefix:
        return None
    scratch = torch.empty(max(step.scratch_floats for step in steps), dtype=torch.int32, device=request.q.device)
    tensors = [request[position] for position in input_positions(request.op)]
    tensors += [None] * (len(Pointers._fields) - len(tensors) - 1) + [scratch]
    for launch, programs, sizes, _ in steps[:2]:
        launch.start(launch.prepare(programs, sizes), [0 if each is None else each.data_ptr() for each in tensors])
    return scratch[schedule.prefixes_at + prefixes.SHARED_KEYS.value * request.batch :][: request.batch].tolist()


@pytest.mark.usefixtures("short_prefixes")
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [512, 256, 0, 512, 256, 512, 0, 256, 0]),
        ({"prefixes": None}, [0] * 9),
        ({"q_lens": (1, 60, 1, 1, 1, 1, 1, 0, 1)}, [512, 0, 0, 512, 0, 512, 0, 0, 0]),
        ({"window": (400, 0)}, None),
        ({"leftpad": (0,) * 9}, None),
    ],
    ids=["groups", "none", "long-and-empty-turns", "window", "leftpad"],
)
def test_the_groups_that_are_found(changes, expected):
    assert _shared_keys(replace(SMALL, **changes).build()) == expected


@pytest.mark.usefixtures("short_prefixes")
def test_a_page_that_differs_ends_the_prefix():
    call = replace(SMALL, q_lens=(1,) * 3, k_lens=(600,) * 3, prefixes=((0, 600),) * 3, page_size=16).build()
    table = call.arguments["page_table"]
    table[2, 5] = table[0, 6]
    assert _shared_keys(call) == [576, 576, 0]


@pytest.mark.usefixtures("short_prefixes")
@pytest.mark.parametrize("name", ["k_descale", "v_descale"])
def test_a_sequence_with_other_descales_does_not_share(name):
    lengths = {"q_lens": (1,) * 3, "k_lens": (200,) * 3, "prefixes": ((0, 128),) * 3}
    call = replace(SMALL, kv_heads=2, cache_dtype=E4M3, descales="kv", **lengths).build()
    call = call.replace(k_descale=torch.ones(3, 2), v_descale=torch.ones(3, 2))
    call.arguments[name][1, 1] = 2
    assert _shared_keys(call) == [128, 0, 128]


def test_a_batch_with_little_to_save_is_not_searched():
    assert _shared_keys(SMALL.build()) is None


@pytest.mark.usefixtures("short_prefixes")
@pytest.mark.parametrize(
    "changes",
    [
        {"sinks": torch.float32, "softcap": 1.5, "batch_idx": True, "q_lens": (4, 3, 1, 5, 0, 2, 4, 40, 3)},
        {"kv_heads": 2, "packed_q": False, "q_lens": (2,) * 3, "k_lens": (150, 20, 129), "prefixes": ((0, 128),) * 3},
    ],
    ids=["verify", "batched"],
)
def test_answers_in_the_interpreter(changes):
    call = replace(SMALL, **changes).build()
    assert any(_shared_keys(call))
    planner, request = _planner(call)
    compare(call, planner.plan(request)(request))


def _samples(spec, groups, size, shared, queries=1):
    """Interleaved groups, each with a sequence that shares nothing."""
    count = groups * (size + 1)
    members = tuple((index % groups, shared * (index >= groups)) for index in range(count))
    k_lens = tuple(shared + 37 * index % 700 for index in range(count))
    return replace(spec, q_lens=tuple(1 + index % queries for index in range(count)), k_lens=k_lens, prefixes=members)


GQA = Attention(heads=14, kv_heads=2, dim=128)
FULL = {
    "groups": _samples(GQA, 5, 40, 3000),
    "verify-pages-of-1": _samples(replace(GQA, page_size=1, sinks=torch.float32), 2, 20, 9000, queries=5),
    "fp8": _samples(replace(GQA, cache_dtype=E4M3, descales="kv", descale_form="broadcast"), 2, 20, 3000),
    "mla": _samples(replace(GQA, kv_heads=1, dim=64, dim_v=512, qv=True), 2, 20, 3000, queries=2),
}


@pytest.mark.gpu
@pytest.mark.usefixtures("short_prefixes")
@pytest.mark.parametrize("hopper", [True, False], ids=["own", "portable"])
@pytest.mark.parametrize("name", [*FULL, *(name for name, spec in SHARED_CASES.items() if not spec.new_lens)])
def test_answers_on_a_gpu(name, hopper):
    call = (FULL | SHARED_CASES)[name].build("cuda")
    assert name not in FULL or any(_shared_keys(call))
    planner, request = _planner(call, **{} if hopper else {"gluon": False})
    kernel = planner.plan(request)
    first, *others = (kernel(request) for _ in range(10))
    compare(call, first)
    assert all(torch.equal(first[0], other[0]) for other in others)


@pytest.mark.gpu
@pytest.mark.usefixtures("short_prefixes")
def test_a_graph_is_right_as_sharing_comes_and_goes():
    call = FULL["groups"].build("cuda")
    planner, request = _planner(call)
    kernel, graph, table = planner.plan(request), torch.cuda.CUDAGraph(), call.arguments["page_table"]
    with torch.cuda.graph(graph):
        results = kernel(request)
    shared, apart = table.clone(), table.clone()
    apart[:, :180] = torch.stack([row[torch.randperm(180)] for row in shared])
    for each in (shared, apart, shared):
        table.copy_(each)
        graph.replay()
        compare(call, results)
        assert any(_shared_keys(call)) == (each is shared)
