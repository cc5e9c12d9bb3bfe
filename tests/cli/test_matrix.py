"""The CI matrix and the command that runs a row."""

import pytest

from attn_hal.cli.check_worker import judge
from attn_hal.conformance import CASES
from attn_hal.hal import registry
from ci import run_row
from tests.adapters.test_stand_ins import release  # noqa: F401

_NAMES = [case.name for case in CASES]
_ROW = {"device": "cuda:0", "families": ["sm90"], "serves": {"vllm": ["decode-*", "!*-fp32"]}}
_STAND_INS = {
    ("sm90", "flash_mla"): "flash_mla-object-plans",
    ("sm90", "vllm"): "vllm-0.35",
    ("sm100", "flash_mla"): "sgl-flash-mla-sm100",
    ("sm100", "flash_attn"): "fa4",
    ("rocm", "flash_attn"): "fa2-rocm",
    ("dcu", "flash_mla"): "flash_mla-hygon",
    ("dcu", "flash_attn"): "fa2-dcu",
    ("xpu", "sgl_kernel"): "sgl-kernel-xpu",
    ("sm100", "flashinfer"): "trtllm-gen",
    ("rocm", "aiter"): "aiter",
}


def test_every_row_names_real_providers_and_cases():
    assert list(run_row.MATRIX) == ["cpu", "amx", "sm90", "sm100", "rocm", "dcu", "xpu"]
    for row in run_row.MATRIX.values():
        assert row["serves"].keys() <= set(registry.names())
        assert all(run_row.selected(patterns, _NAMES) for patterns in row["serves"].values())


@pytest.mark.parametrize(("row", "provider"), _STAND_INS)
def test_a_row_asks_of_a_vendor_only_what_its_adapter_serves(release, row, provider):  # noqa: F811
    assert release(_STAND_INS[row, provider]) == provider
    required = run_row.selected(run_row.MATRIX[row]["serves"][provider], _NAMES)
    outcomes = {case.name: judge(case, provider, "cpu") for case in CASES if case.name in required}
    assert {name: detail for name, (status, detail) in outcomes.items() if status != "pass"} == {}


@pytest.mark.parametrize(
    ("device", "family", "fits"), [("cuda:0", "sm90", True), ("cuda:0", "rocm", False), ("cpu", "cpu", False)]
)
def test_a_missing_device_fails_the_row(device, family, fits):
    assert (run_row.device_problem(_ROW, {"devices": [{"device": device, "family": family}]}) is None) == fits


@pytest.mark.parametrize(
    ("case", "status", "fails"),
    [("decode-long", "refused", True), ("decode-fp32", "refused", False), ("mla-decode", "WRONG", True)],
)
def test_a_listed_refusal_or_any_wrong_answer_fails_the_row(case, status, fails):
    statuses = dict.fromkeys(_NAMES, "pass") | {case: status}
    results = [{"provider": "vllm", "case": name, "status": each, "detail": "why"} for name, each in statuses.items()]
    assert run_row.check_problems(_ROW, {"skipped": {}, "results": results}) == [f"vllm, {case}: {status}: why"] * fails


def test_a_missing_provider_fails_the_row():
    assert run_row.check_problems(_ROW, {"skipped": {"vllm": "not installed"}, "results": []}) != []


def test_a_wrong_answer_on_another_triton_fails_the_row(monkeypatch):
    installed = []

    def ask(*arguments, PYTHONPATH):
        assert PYTHONPATH.startswith(installed[-2]) and installed[-1] == "triton==3.4.*"
        results = [{"provider": "triton", "case": name, "status": "pass", "detail": "why"} for name in _NAMES]
        return {"skipped": {}, "results": [results[0] | {"status": "WRONG"}, *results[1:]]}

    monkeypatch.setattr(run_row.subprocess, "run", lambda command, check: installed.extend(command))
    monkeypatch.setattr(run_row, "_ask", ask)
    problems = run_row.release_problems(run_row.MATRIX["sm90"], "3.4")
    assert problems == [f"on Triton 3.4: triton, {_NAMES[0]}: WRONG: why"]
