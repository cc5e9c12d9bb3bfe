"""Comparing and timing contenders."""

import dataclasses

import pytest
import torch

import attn_hal
from attn_hal.bench import (
    Contender,
    Workload,
    baselines,
    load_suite,
    make_inputs,
    measure_rates,
    our_call,
    provider,
    relative_error,
    run_workload,
    timing,
)
from attn_hal.bench.compiling import compile_ahead
from attn_hal.bench.suite import BUILT_IN
from attn_hal.bench.workload import STEP_CALLS
from attn_hal.fallbacks.native.attention import AttentionPlanner

SMALL = Workload("small", "kvcache", 40, batch=2, heads=4, kv_heads=2, dim=32)
SHIPPED = [w for suite in BUILT_IN for kind in ("gpu", "cpu") for w in load_suite(suite, kind).values()]


@pytest.fixture
def clock(monkeypatch):
    """Seconds, which pass only when a contender adds to them."""
    now = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    return now


def taking(clock, name, us, factor=1.0, **options):
    def bind(inputs):
        def call():
            clock[0] += us * 1e-6
            return our_call(inputs)() * factor

        return call

    return Contender(name, bind, **options)


@pytest.mark.parametrize("workload", SHIPPED, ids=lambda w: w.name)
def test_every_shipped_row_runs_and_agrees_with_the_baseline(workload):
    tiny = dataclasses.replace(workload.tiny(q=20, kv=70), topk=min(workload.topk, 32))
    row = run_workload(tiny, [provider("torch"), *baselines("cpu")], "cpu", repeats=1)
    no_baseline = workload.sinks or workload.topk or workload.softcap or workload.call in STEP_CALLS
    assert [cell.status for cell in row.cells.values()] == ["ok", "skipped" if no_baseline else "ok"], str(row)


@pytest.mark.parametrize("call", STEP_CALLS)
def test_a_sparse_step_is_judged_on_what_it_defines(call):
    workload = Workload("step", call, 300, batch=3, q=2, heads=4, topk=120 * (call in ("topk", "v4-decode")), skew=True)
    wrong = Contender("wrong", lambda x: lambda: _first(our_call(x)()).flip(0), peer=False)
    row = run_workload(workload, [provider("torch"), provider("native"), wrong], "cpu", repeats=1)
    assert [cell.status for cell in row.cells.values()] == ["ok", "ok", "differs"], str(row)


def _first(result):
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.parametrize("q", [1, 3, 40])
def test_the_baseline_follows_a_window(q):
    row = run_workload(dataclasses.replace(SMALL, q=q, window=5), [provider("torch"), *baselines("cpu")], "cpu")
    assert (row.compared_with, row.cells["torch"].status) == ("SDPA", "ok")


def test_the_ratio_is_to_the_fastest_peer_that_agrees(clock):
    peers = [taking(clock, "a", 50), taking(clock, "b", 90, variant="x"), taking(clock, "b", 30, variant="y")]
    row = run_workload(SMALL, [taking(clock, "ours", 20, peer=False), *peers, taking(clock, "c", 1, 1.05)], "cpu")
    assert (row.best_peer, row.cells["b"].variant, row.cells["c"].status) == ("b", "y", "differs")
    assert row.speedups == pytest.approx({"ours": 1.5})


@pytest.mark.parametrize("factor", [1.05, torch.nan])
@pytest.mark.parametrize("peers", [[], baselines("cpu")], ids=["alone", "with a peer"])
def test_a_wrong_output_gets_no_ratio(clock, factor, peers):
    row = run_workload(SMALL, [taking(clock, "ours", 1, factor, peer=False), *peers], "cpu", repeats=1)
    assert row.cells["ours"].status == "differs"
    assert not row.speedups


def test_one_wrong_long_sequence_is_seen_beside_a_prefill():
    def bind(inputs):
        out = our_call(inputs)()
        out[0] *= 1.1
        return lambda: out

    mixed = dataclasses.replace(SMALL, mix=((1, 1, 3000), (1, 40, 40)))
    row = run_workload(mixed, [Contender("ours", bind, peer=False)], "cpu", repeats=1)
    assert (row.cells["ours"].status, row.cells["ours"].error) == ("differs", pytest.approx(0.1, abs=0.01))


@pytest.mark.parametrize("fields", [{"causal": False}, {"softcap": 1.0}, {"dtype": "fp16"}, {"dtype": "float32"}])
@pytest.mark.parametrize("call", ["kvcache", "varlen"])
def test_a_field_reaches_the_call(call, fields):
    plain = dataclasses.replace(SMALL, call=call, q=20)
    outputs = [our_call(make_inputs(w, "cpu", 1)[0])() for w in (plain, dataclasses.replace(plain, **fields))]
    assert outputs[0].dtype != outputs[1].dtype or relative_error(*outputs) > 0.1


@pytest.mark.parametrize("fp8", [False, True, "cache"])
def test_mla_in_a_mix_goes_through_qv(fp8):
    mixed = Workload("w", "mla", heads=2, mix=((2, 1, 70), (1, 5, 9)), fp8=fp8)
    assert our_call(make_inputs(mixed, "cpu", 1)[0]).keywords["qv"].shape == (7, 2, 512)
    assert run_workload(mixed, [provider("torch"), *baselines("cpu")], "cpu", repeats=1).cells["torch"].status == "ok"


def test_a_failure_or_a_refusal_is_a_note():
    row = run_workload(
        SMALL, [Contender("broken", lambda x: lambda: 1 / 0), provider("flash_mla"), provider("torch")], "cpu"
    )
    assert [cell.status for cell in row.cells.values()] == ["failed", "skipped", "ok"]
    assert "ZeroDivisionError" in row.cells["broken"].note
    assert row.cells["flash_mla"].note


def test_contenders_take_turns_on_rotating_inputs(clock):
    order = []

    def call(name, copy):
        order.append((name, copy))
        clock[0] += 1 if len(order) < 10 else 2e-6  # A slow start, which a median ignores.

    calls = {name: [lambda name=name, copy=copy: call(name, copy) for copy in range(3)] for name in "ab"}
    assert timing.time_calls(calls, "cpu") == pytest.approx({"a": 2, "b": 2})
    assert "".join(name for name, _ in order) == "abba" * 6
    assert [copy for _, copy in order] == [0, 1, 2] * 8


def test_the_mode_asked_for_wins_over_the_one_in_force():
    with attn_hal.use(batch_invariant=True):
        row = run_workload(SMALL, [provider("torch", batch_invariant=False)], "cpu", repeats=1)
    assert row.cells["torch"].status == "ok"


def test_compiling_ahead_plans_every_row_past_one_that_fails(monkeypatch):
    planned = set()

    def plan(planner, request):
        planned.add((request.q.shape[1], planner._invariant))
        raise RuntimeError("a kernel that does not compile")

    monkeypatch.setattr(AttentionPlanner, "plan", plan)
    compile_ahead([SMALL, dataclasses.replace(SMALL, heads=6)], "native", torch.device("cpu"), batch_invariant=True)
    assert planned == {(4, True), (6, True)}


def test_rates_follow_from_the_time_taken(monkeypatch):
    monkeypatch.setattr(timing, "last_level_cache_bytes", lambda device: 1000)
    monkeypatch.setattr(timing, "time_calls", lambda *_: {"": 2.0})
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    assert dataclasses.astuple(measure_rates("cpu")) == pytest.approx((2.0, 2048**3 / 1e6))


@pytest.mark.gpu
def test_a_gpu_row_is_timed_in_a_graph_with_its_scratch():
    captured = []

    def bind(inputs):
        def call():
            captured.append(torch.cuda.is_current_stream_capturing())
            scratch = torch.empty(8 << 20, dtype=torch.uint8, device="cuda")
            return our_call(inputs)(), scratch

        return call

    cell = run_workload(SMALL, [Contender("ours", bind, peer=False)], "cuda").cells["ours"]
    assert (cell.status, sum(captured) >= 8, cell.scratch_bytes >= 8 << 20) == ("ok", True, True), cell
