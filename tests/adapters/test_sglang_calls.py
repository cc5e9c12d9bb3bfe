"""SGLang's calls under the default order on each chip that we don't own. It makes the table in docs/providers.md."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import attn_hal
from attn_hal.conformance import verify
from attn_hal.conformance.cases import ABSORBED, DECODE, LATENT, PREFILL
from tests.adapters.stand_ins import aiter, flash_attn, flash_mla, flashinfer, intel, module, package

_DECODE = replace(DECODE, heads=8, page_size=64, lse=False, ordinary=True)
_EXTEND = replace(_DECODE, q_lens=(5, 1, 70))
_GPT_OSS = {"window": (31, 0), "sinks": torch.bfloat16}
_CALLS = {
    "Decode, pages of 1": replace(_DECODE, page_size=1),
    "Decode, pages of 16": replace(_DECODE, page_size=16),
    "Decode, pages of 64": _DECODE,
    "Verify, pages of 64": replace(_DECODE, q_lens=(4, 4, 4), k_lens=(37, 4, 150)),
    "Extend, pages of 1": replace(_EXTEND, page_size=1),
    "Extend, pages of 64": _EXTEND,
    "Decode, window": replace(_DECODE, window=(31, 0)),
    "Decode, window and sinks": replace(_DECODE, **_GPT_OSS),
    "Extend, window and sinks": replace(_EXTEND, **_GPT_OSS),
    "MLA prefill, 192/128, with the LSE": replace(PREFILL, dim=192, dim_v=128),
    "MLA through `qv`": replace(ABSORBED, lse=False, ordinary=True),
    "MLA decode (`attn_hal_mla`)": replace(LATENT, ordinary=True),
}
_POOLS = package(module("sglang.srt.mem_cache.memory_pool"))
_FA4 = package(flash_attn.version_4())
_DEVICES = {
    "SM100": ("b200", [*flashinfer.release(), *_FA4, flash_mla.with_legacy()]),
    "SM110": ("thor", _FA4),
    "SM120": ("rtx5090", [*flashinfer.release(), *_FA4]),
    "ROCm": ("mi300", [*aiter.release(), flash_attn.version_2(128, False)]),
    "DCU": ("dcu", [flash_attn.hygon(), flash_mla.hygon()]),
    "XPU": ("xpu", intel.sgl_xpu()),
}


def provider_of(spec):
    call = spec.build()
    verify(call)
    name = attn_hal.explain(call.callable, **call.arguments).provider
    return "ours" if name in ("native", "torch") else f"`{name}`"  # The tensors are really on the CPU.


def test_the_docs_say_who_serves_each_call(process, monkeypatch):
    columns = []
    for machine, modules in _DEVICES.values():
        with monkeypatch.context() as patch:
            here = type(process)(patch, process.folder)
            here.on(machine)
            here.imports([*modules, *_POOLS])
            columns.append([provider_of(spec) for spec in _CALLS.values()])
    rows = [["Call", *_DEVICES], ["---"] * (1 + len(_DEVICES)), *zip(_CALLS, *columns, strict=True)]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    page = (Path(__file__).parents[2] / "docs" / "providers.md").read_text(encoding="utf-8")
    assert re.search(r"<!-- generated -->\n(.*)<!-- end -->", page, re.DOTALL)[1] == table, f"It is now:\n{table}"


@pytest.mark.parametrize(
    ("setting", "in_sglang", "served"), [("", False, False), ("", True, True), ("1", False, True), ("0", True, False)]
)
def test_a_kernel_that_loads_whole_pages_needs_the_promise(process, setting, in_sglang, served):
    process.on("b200")
    process.imports([*flashinfer.release(), *_POOLS * in_sglang])
    process.set(ORDINARY_INPUTS=setting)
    assert provider_of(replace(_DECODE, ordinary=served)) == ("`flashinfer`" if served else "ours")


def test_on_sm90_flashinfer_comes_after_our_kernels(process):
    process.on("h100")
    process.imports([*flashinfer.release(), *_POOLS])
    call = _DECODE.build()
    explanation = attn_hal.explain(call.callable, **call.arguments)
    assert explanation.provider == "flashinfer" and list(explanation.refusals)[-2:] == ["triton", "deep_gemm"]
    verify(call)


def test_flashinfer_with_no_way_to_get_its_kernels_is_passed_over(process, tmp_path):
    process.on("b200")
    modules = flashinfer.release()
    process.imports([*package(*modules, module("flashinfer.jit.cpp_ext", get_cuda_path=lambda: tmp_path)), *_POOLS])
    assert provider_of(_DECODE) == "ours"
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvcc").touch()
    process.on("b200")
    assert provider_of(_DECODE) == "`flashinfer`"
