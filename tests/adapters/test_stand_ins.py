"""Each adapter on a stand-in for each release of its package: right or refused always, and never idle."""

import sys
from dataclasses import replace

import pytest
import torch

import attn_hal
from attn_hal.cli.check_worker import judge
from attn_hal.conformance import CASES, Case, compare, verify
from attn_hal.conformance.cases import DECODE, EXTEND, LATENT, PAGED_LOGITS, PREFILL
from tests.adapters.edges import EDGES
from tests.adapters.stand_ins import aiter, deep_gemm, flash_attn, flash_mla, flashinfer, intel, module, package, vllm

_ALL = {case.name: case for case in (*CASES, *(Case(name, "edges", spec) for name, spec in EDGES.items()))}
_MLA = {name for name in _ALL if name.startswith(("mla", "sparse", "v4"))}
_LOGITS = {name for name in _ALL if name.startswith(("logits", "paged-logits"))}

_FP8_LOGITS = " ".join(name for name in _LOGITS if not name.endswith(("odd-sizes", "mxfp4")))
_DENSE_MLA = "mla-decode mla-verify mla-long mla-empty-rows"
_FP8_MLA = "mla-fp8-q-and-cache"
_SGLANG_FA4 = "sglang.kernels.ops.attention.flash_attn.cute"
_SPARSE = "sparse-decode-656-bytes sparse-prefill-plain sparse-prefill-base-2"
_SPARSE_SINKS = f"{_SPARSE} sparse-decode-sink sparse-prefill-sink-and-lengths"
_V4 = "v4-64-heads v4-window-only"
_VARLEN = "varlen-prefill varlen-cached-prefix varlen-empty-rows"
_PAGED = "decode-paged extend-ragged extend-no-max-seqlen varlen-paged"
_FA3 = f"{_VARLEN} {_PAGED} dense-cache-batch-idx fp8-descales qv-decode whole-tiles-128-page-128 sinks-empty-rows"
_PAGES_OF_64 = "pages-of-64-decode pages-of-64-verify pages-of-64-extend"
_ENGINE = f"{_PAGES_OF_64} pages-of-64-window"
_PAGES_OF_256 = "batched-page-256 pages-of-256-decode pages-of-256-extend"


def _sgl_gpu(**options):
    return package(flash_attn.sgl(**options), flash_mla.tensor_plans("sgl_kernel.flash_mla"))


# For each: the provider, the machine, its modules, and the cases that it must serve.
RELEASES = {
    "flash_mla-dense-only": ("flash_mla", "h100", [flash_mla.dense_only()], _DENSE_MLA),
    "flash_mla-tensor-plans": ("flash_mla", "h100", [flash_mla.tensor_plans()], f"{_DENSE_MLA} {_SPARSE}"),
    "flash_mla-object-plans": ("flash_mla", "h100", [flash_mla.object_plans()], f"{_DENSE_MLA} {_SPARSE_SINKS} {_V4}"),
    "sgl-flash-mla-sm100": ("flash_mla", "b200", [flash_mla.with_legacy()], _SPARSE),
    "flash_mla-hygon": ("flash_mla", "dcu", [flash_mla.hygon()], f"{_DENSE_MLA} {_SPARSE} mla-fp8-e5m2"),
    "vllm-0.11": ("vllm", "h100", vllm.old(generations=()), f"{_DENSE_MLA} {_SPARSE}"),
    "vllm-0.35": ("vllm", "h100", vllm.new(), f"{_FA3} window-extend freed-pages {_DENSE_MLA} {_SPARSE_SINKS}"),
    "vllm-sm80": ("vllm", "a100", vllm.old(generations=(2,)), f"{_VARLEN} {_PAGES_OF_64} window-extend"),
    "sgl-kernel-sm90": ("sgl_kernel", "h100", _sgl_gpu(), f"{_FA3} dense-cache-leftpad {_DENSE_MLA} {_SPARSE}"),
    "sgl-kernel-sm100": ("sgl_kernel", "b200", _sgl_gpu(supported=False), f"{_VARLEN} {_PAGED}"),
    "sgl_fa3-sm80": ("sgl_kernel", "a100", [flash_attn.sgl("sgl_fa3", has_fa4=False)], f"{_VARLEN} {_PAGED}"),
    "sgl-amx-0.5.4": ("sgl_kernel", "amx", [module("sgl_kernel")], f"{_VARLEN} {_PAGED} mla-decode"),
    "sgl-amx-0.5.14": ("sgl_kernel", "amx", [module("sgl_kernel")], "mla-decode decode-paged extend-ragged"),
    "sgl-amx-0.5.19": ("sgl_kernel", "amx", [module("sgl_kernel")], "extend-ragged"),
    "sgl-amx-1.0.1": ("sgl_kernel", "amx", [module("sgl_kernel")], f"{_VARLEN} {_PAGED} mla-decode"),
    "fa2-cuda": ("flash_attn", "rtx5090", [flash_attn.version_2()], f"{_VARLEN} {_PAGES_OF_256} softcap-varlen"),
    "fa2-rocm": ("flash_attn", "mi300", [flash_attn.version_2(128, False)], f"{_VARLEN} {_PAGES_OF_256}"),
    "fa2-dcu": ("flash_attn", "dcu", [flash_attn.hygon()], f"{_VARLEN} batched-page-64 {_ENGINE}"),
    "fa3": ("flash_attn", "h100", [flash_attn.version_3()], _FA3),
    "fa4": ("flash_attn", "b200", package(flash_attn.version_4()), f"{_VARLEN} {_PAGED} {_ENGINE} qv-decode"),
    "fa4-sm110": ("flash_attn", "thor", package(flash_attn.version_4()), "varlen-prefill decode-paged"),
    "fa4-sm120": ("flash_attn", "rtx5090", package(flash_attn.version_4()), "varlen-prefill decode-paged"),
    "sglang-fa4": ("sgl_kernel", "b200", package(flash_attn.version_4(_SGLANG_FA4)), _ENGINE),
    "vllm-sm100": ("vllm", "b200", vllm.blackwell(), f"{_VARLEN} {_ENGINE} mla-decode mla-long mla-128-heads"),
    "trtllm-gen": ("flashinfer", "b200", flashinfer.release(), f"{_ENGINE} one-descale {_DENSE_MLA} {_FP8_MLA}"),
    "xqa": ("flashinfer", "rtx5090", flashinfer.release(), "decode-paged pages-of-64-window pages-of-64-fp8-cache"),
    "aiter": ("aiter", "mi300", aiter.release(), f"{_VARLEN} {_ENGINE} softcap-decode fnuz-one-descale"),
    "deep_gemm-earlier": ("deep_gemm", "h100", deep_gemm.earlier(), _FP8_LOGITS),
    "deep_gemm-later": ("deep_gemm", "b200", deep_gemm.later(), f"{_FP8_LOGITS} logits-mxfp4 paged-logits-mxfp4"),
    "deep_gemm-in-vllm": ("deep_gemm", "h100", deep_gemm.later("vllm.third_party.deep_gemm"), "logits-packed"),
    "sgl-kernel-xpu": ("sgl_kernel", "xpu", intel.sgl_xpu(), f"{_ENGINE} pages-of-64-fp8-cache"),
    "vllm-xpu": ("vllm", "xpu", intel.vllm_xpu(), f"{_ENGINE} {_PAGED} pages-of-64-fp8-cache"),
    "ipex-cpu": ("ipex", "cpu", [intel.ipex("cpu")], f"{_VARLEN} decode-paged shared-first-page one-kv-head-extend"),
    "ipex-xpu": ("ipex", "xpu", [intel.ipex("xpu")], "batched-page-64 whole-tiles-128-page-128"),
}
# Kernels that another release puts to every case.
_REPACKAGED = ("sgl-amx-0.5.14", "sgl-amx-0.5.19", "fa4-sm110", "fa4-sm120", "sglang-fa4")


@pytest.fixture
def release(process, monkeypatch):
    def start(name):
        provider, machine, modules, _ = RELEASES[name]
        if name.startswith("sgl-amx"):
            monkeypatch.setitem(vars(torch.ops), "sgl_kernel", intel.amx_ops(name.rpartition("-")[2]))
        process.on(machine)
        process.imports(modules)
        return provider

    return start


@pytest.mark.parametrize("name", RELEASES)
def test_right_or_refused(release, name):
    provider, required = release(name), RELEASES[name][3].split()
    # Building a call only to see it refused for its op is most of this test's time.
    groups = [group for group in (_MLA, _LOGITS, _ALL.keys() - _MLA - _LOGITS) if group & set(required)]
    groups = [required] if name in _REPACKAGED else groups
    outcomes = {case: judge(_ALL[case], provider, "cpu") for group in groups for case in sorted(group)}
    assert {case: detail for case, (status, detail) in outcomes.items() if status == "WRONG"} == {}
    assert {case: outcomes[case].detail for case in required if outcomes[case].status != "pass"} == {}


def test_v4_is_planned_for_its_own_lengths(release):
    call = _ALL["v4-64-heads"].spec.build()
    with attn_hal.use(release("flash_mla-object-plans")):
        verify(call)
        call.arguments["extra_topk_length"][0] = -3
        verify(call)


@pytest.mark.parametrize("name", ["flash_mla-tensor-plans", "flash_mla-object-plans"])
def test_flash_mla_plans_for_a_limited_batch(release, name):
    provider, call = release(name), LATENT.build()

    def explain(batch):
        rows = torch.zeros(batch, dtype=torch.int64)
        many = call.replace(**{key: call.arguments[key][rows] for key in ("q", "block_table", "cache_seqlens")})
        return attn_hal.explain(many.callable, **many.arguments)

    assert explain(4096).provider == provider and "at most 4,096 sequences" in str(explain(4097))


@pytest.mark.parametrize("queries", [2, 3])
def test_deep_gemm_follows_each_tokens_length(release, queries):
    call = replace(PAGED_LOGITS, queries=queries, lengths=(200, 66)).build()
    call = call.replace(context_lens=call.arguments["context_lens"].flip(1))
    with attn_hal.use(release("deep_gemm-later")):
        verify(call)


def test_deep_gemms_own_result_reaches_a_compiled_caller(release):
    call = PAGED_LOGITS.build()
    with attn_hal.use(release("deep_gemm-earlier")):
        compare(call, [torch.compile(call.callable, backend="eager", fullgraph=True)(**call.arguments)])


@pytest.mark.parametrize("name", ["flash_mla-tensor-plans", "flash_mla-object-plans", "flash_mla-hygon"])
def test_each_call_is_planned_for_its_own_lengths(release, name):
    call = LATENT.build()
    with attn_hal.use(release(name)):
        verify(call)
        verify(call.replace(cache_seqlens=call.arguments["cache_seqlens"] // 2))


@pytest.mark.parametrize("name", ["vllm-0.35", "sgl-kernel-sm90", "fa4"])
def test_a_dimension_of_size_one_may_carry_any_stride(release, name):
    call = replace(DECODE, kv_heads=1, page_size=1).build()
    caches = {key: call.arguments[key] for key in ("k_cache", "v_cache")}
    with attn_hal.use(release(name)):
        verify(call.replace(**{key: cache.as_strided(cache.shape, (64, 3, 5, 1)) for key, cache in caches.items()}))


@pytest.mark.parametrize("name", ["fa4", "sgl-kernel-sm100"])
def test_fa4_gets_the_score_mod_and_its_tensors(release, name):
    call = replace(PREFILL, scale=0.1).build()
    with attn_hal.use(release(name)):
        doubled = call.replace(score_mod=lambda scores, aux: scores * aux[0], aux_tensors=[torch.tensor(2.0)]).run()
        torch.testing.assert_close(doubled, verify(call.replace(softmax_scale=0.2)))


@pytest.mark.parametrize("name", ["vllm-0.35", "sgl-kernel-sm90", "fa2-cuda", "fa4"])
def test_num_splits_of_1_reaches_the_vendors_kernel(release, name):
    call, seen = _ALL["batched-page-256" if name == "fa2-cuda" else "decode-paged"].spec.build(), []

    def watch(frame, event, _):
        if event == "call" and "stand_ins" in frame.f_code.co_filename and "num_splits" in frame.f_locals:
            seen.append(frame.f_locals["num_splits"])

    with attn_hal.use(release(name)):
        verify(call)
        sys.setprofile(watch)
        try:
            call.replace(num_splits=1).run()
        finally:
            sys.setprofile(None)
    assert set(seen) == {1}


@pytest.mark.parametrize("name", ["vllm-sm80", "sgl-amx-1.0.1", "ipex-cpu"])
def test_a_kernel_that_takes_no_num_splits_refuses_1(release, name):
    with attn_hal.use(release(name)), pytest.raises(attn_hal.UnsupportedError, match="num_splits=1"):
        DECODE.build().replace(num_splits=1).run()


def test_amds_triton_build_of_fa2_is_passed_over(process):
    process.on("mi300")
    process.imports(flash_attn.amd_triton())
    call = _ALL["batched-page-256"].spec.build()
    assert "AMD's Triton build" in attn_hal.explain(call.callable, **call.arguments).refusals["flash_attn"][0]
    verify(call)


def test_fa3_refuses_the_score_mod_that_it_would_drop(release):
    call = PREFILL.build().replace(score_mod=lambda scores, aux: scores)
    with attn_hal.use(release("sgl-kernel-sm90")), pytest.raises(attn_hal.UnsupportedError, match="score_mod"):
        call.run()


def test_a_long_amx_extend_goes_in_runs(release, monkeypatch):
    monkeypatch.setattr("attn_hal.adapters.routes.sgl_amx._LONGEST_EXTEND", 16)
    with attn_hal.use(release("sgl-amx-0.5.4")):
        verify(replace(EXTEND, q_lens=(40, 1, 70), lse=False).build())
