"""A Triton that cannot work here is refused with the reason, before any call depends on it."""

import sys
from dataclasses import replace

import pytest
import torch

import attn_hal
from attn_hal.conformance import Attention
from attn_hal.fallbacks.triton import TritonProvider, health
from attn_hal.hal.dispatch import request_of

pytest.importorskip("triton", minversion="3.4")

import triton

from attn_hal.fallbacks.triton import target

GPU = torch.device("cuda", 0)
SM_80 = target.Target("cuda", 80, 32, 108, 163 << 10)


@pytest.fixture(autouse=True)
def sound_machine(monkeypatch):
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(target, "portable_target", lambda device: SM_80)
    monkeypatch.setattr(target, "target_of", lambda device: SM_80)
    health.obstacle.cache_clear()
    yield
    health.obstacle.cache_clear()


def test_a_sound_machine_has_no_obstacle():
    assert TritonProvider().unavailable(GPU) is None


def test_no_c_compiler(monkeypatch, tmp_path):
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "needs a C compiler" in TritonProvider().unavailable(GPU)


def test_no_driver(monkeypatch):
    def fail(device):
        raise RuntimeError("0 active drivers")

    monkeypatch.setattr(target, "portable_target", fail)
    assert "no working driver for cuda:0: RuntimeError: 0 active drivers" in TritonProvider().unavailable(GPU)


def test_no_writable_cache(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert "set TRITON_CACHE_DIR" in TritonProvider().unavailable(GPU)


@pytest.mark.parametrize("device", [GPU, torch.device("cpu")])
def test_an_old_triton_is_named(monkeypatch, device):
    monkeypatch.setattr(triton, "__version__", "3.0.0+das.opt1")
    assert "does not compile on Triton 3.0.0+das.opt1" in TritonProvider().unavailable(device)


def test_an_old_gpu(monkeypatch):
    monkeypatch.setattr(target, "portable_target", lambda device: replace(SM_80, arch=75))
    assert "this is sm_75" in TritonProvider().unavailable(GPU)


def test_the_interpreter_switch_is_not_taken_for_a_gpu(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert "TRITON_INTERPRET" in TritonProvider().unavailable(GPU)


def test_too_little_shared_memory(monkeypatch):
    call = Attention(dim=256).build()
    _, signature = request_of(call.callable, **call.arguments)
    assert TritonProvider().refusals(signature) == []
    monkeypatch.setattr(target, "target_of", lambda device: replace(SM_80, shared_memory=16 << 10))
    assert "and the device has 16384" in TritonProvider().refusals(signature)[0]


def test_float32_passes_to_the_next_provider():
    call = Attention(dtype=torch.float32).build()
    with attn_hal.use("triton", "torch"):
        explanation = attn_hal.explain(call.callable, **call.arguments)
    assert explanation.provider == "torch"
    assert "torch.float32" in explanation.refusals["triton"][0]
