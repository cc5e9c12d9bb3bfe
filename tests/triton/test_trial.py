"""Which kernels each Triton release gets, and the trial of the Hopper kernels on one later than any known."""

import json
import warnings
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

import attn_hal
from attn_hal.cli import app
from attn_hal.conformance import Attention, verify
from attn_hal.hal.dispatch import request_of
from ci.run_row import MATRIX
from tests.machines import process  # noqa: F401

pytest.importorskip("triton", minversion="3.6")

import triton

from attn_hal.cli import trial_worker
from attn_hal.fallbacks.triton import compat, indexer, plan, program, sm90, target, trial, variants

CPU = torch.device("cpu")
SM_90 = target.Target("cuda", 90, 32, 132, 227 << 10, CPU)
INTERPRETED = replace(SM_90, backend="interpreter")
LATER = f"{compat.NEWEST_KNOWN[0]}.{compat.NEWEST_KNOWN[1] + 1}.0+git12ab"


@pytest.fixture
def hopper(monkeypatch, tmp_path, process):  # noqa: F811
    def forget():
        trial.failure.cache_clear()
        target.target_of.cache_clear()

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(target, "portable_target", lambda device: SM_90)
    monkeypatch.setattr(trial, "_warned", False)
    forget()
    yield forget
    forget()


@pytest.mark.parametrize(("version", "gluon"), [("3.4.0", False), ("3.5.1", False), ("3.6.0", True), ("3.9.0", True)])
def test_a_known_release_needs_no_trial(hopper, monkeypatch, version, gluon):
    monkeypatch.setattr(triton, "__version__", version)
    monkeypatch.setattr(trial, "run_module", None)
    assert target.target_of(CPU).gluon == gluon
    assert ("need Triton 3.6 or later" in target.kernels_in_use(CPU)) != gluon


def test_the_sm90_row_checks_the_oldest_and_newest_releases():
    assert MATRIX["sm90"]["triton_releases"] == [compat.spelled(compat.OLDEST), compat.spelled(compat.NEWEST_KNOWN)]


def test_a_later_release_that_passes_is_tried_only_once(hopper, monkeypatch):
    trials = []
    monkeypatch.setattr(triton, "__version__", LATER)
    monkeypatch.setattr(trial, "run_module", lambda *arguments: trials.append(arguments))
    for _ in range(2):
        assert target.target_of(CPU).gluon and "passed their trial" in target.kernels_in_use(CPU)
        hopper()
    assert len(trials) == 1


def test_a_later_release_that_fails_falls_back_with_one_warning(hopper, monkeypatch):
    """The trial's own process runs, and finds no such device."""
    missing = torch.device("cuda", 99)
    monkeypatch.setattr(triton, "__version__", LATER)
    with pytest.warns(UserWarning, match=r"failed their trial \(\w+Error: .*portable kernel serves") as caught:
        assert not target.target_of(missing).gluon
        monkeypatch.setattr(trial, "run_module", lambda *arguments: "decode differs")
        assert not target.target_of(CPU).gluon
    assert len(caught) == 1
    report = json.loads(
        CliRunner().invoke(app, ["doctor", "--json", "--device", "cpu"], env={"ATTN_HAL_PROVIDERS": "triton"}).stdout
    )
    assert report["devices"][-1]["triton_kernels"].endswith("later than any known: decode differs")


@pytest.mark.parametrize("first", ["call", "warmup"])
def test_a_shape_that_does_not_compile_falls_back(hopper, monkeypatch, first):
    def load(wanted, chip, cluster=1):
        if compat.is_gluon(wanted.function):
            raise RuntimeError("PassManager::run failed")
        return program.load_program(wanted, chip)

    monkeypatch.setattr(triton, "__version__", LATER)
    monkeypatch.setattr(target, "portable_target", lambda device: replace(INTERPRETED, num_sms=4))
    monkeypatch.setattr(target, "hopper_obstacle", lambda device: None)
    monkeypatch.setattr(variants, "load_program", load)
    with attn_hal.use("triton"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if first == "warmup":
            attn_hal.warmup(heads=4, head_size=64)
        for heads in (2, 4):
            verify(Attention(heads=heads, kv_heads=1, dim=64).build())
    assert ["does not compile" in str(each.message) for each in caught] == [True]


def test_the_trial_launches_every_hopper_kernel(monkeypatch):
    launched = set()

    def load(wanted, chip, cluster=1):
        return program.Loaded(program.CallLaunch(wanted, lambda *arguments: launched.add(wanted.function.fn)), 2)

    monkeypatch.setattr(variants, "load_program", load)
    for spec in trial_worker.SPECS.values():
        call = spec.build()
        request, signature = request_of(call.callable, **call.arguments)
        plan.AttentionPlanner(signature, replace(INTERPRETED, gluon=True)).plan(request)(request)
    monkeypatch.setattr(indexer, "load_program", load)
    monkeypatch.setattr(trial_worker, "compare", lambda call, results: None)
    trial_worker.verify_indexer(replace(INTERPRETED, gluon=True))
    kernels = {each.fn for each in vars(sm90).values() if isinstance(each, triton.JITFunction)}
    assert kernels and kernels <= launched


@pytest.mark.parametrize(
    ("factor", "shift", "agrees"), [(1.004, 0.001, True), (1.05, 0, False), (torch.nan, 0, False), (1, 0.05, False)]
)
def test_the_trial_judges_the_output_and_the_lse(monkeypatch, factor, shift, agrees):
    def planned(planner, request):
        out, lse = torch.ones(3, 2, 8), torch.ones(2, 3)
        if planner.target.gluon:
            out[1, 1] *= factor
            lse[0, 2] += shift
        return lambda request: (out, lse)

    monkeypatch.setattr(trial_worker, "SPECS", {"decode": Attention()})
    monkeypatch.setattr(plan.AttentionPlanner, "plan", planned)
    assert (trial_worker.disagreement(INTERPRETED) is None) == agrees


@pytest.mark.gpu
def test_the_hopper_kernels_pass_the_trial():
    device = torch.device("cuda", 0)
    if not target.target_of(device).gluon:
        pytest.skip(target.hopper_obstacle(device))
    assert trial.run_module(trial_worker.__name__, str(device)) is None
