"""Every kernel compiles for each GPU family, within its shared memory, with no GPU present."""

import re
import subprocess
from dataclasses import replace

import pytest
import torch

from attn_hal.conformance.attention import MLA, VARLEN, Attention
from attn_hal.conformance.cases import CASES, PAGED_LOGITS, V4_DECODE
from attn_hal.conformance.indexer import Logits
from attn_hal.conformance.merge import Merge
from attn_hal.conformance.sparse import Sparse
from attn_hal.hal.dispatch import request_of
from attn_hal.hal.ops import Feature

pytest.importorskip("triton", minversion="3.4")

from triton import knobs

from attn_hal.fallbacks.triton import features, indexer
from attn_hal.fallbacks.triton.append import append_program
from attn_hal.fallbacks.triton.cuda_launch import can_launch
from attn_hal.fallbacks.triton.gather import gather_program
from attn_hal.fallbacks.triton.merge import merge_program
from attn_hal.fallbacks.triton.portable.tiles import least_shared_memory
from attn_hal.fallbacks.triton.program import compile_program
from attn_hal.fallbacks.triton.variants import Variant, _preferred, program_for, variants_of
from tests.triton.chips import TARGETS

FAMILIES = "sm_80", "sm_90", "sm_100", "sm_120", "gfx942"
GQA = Attention(heads=32, kv_heads=8, dim=128)
LATENT = Attention(MLA, heads=16, kv_heads=1, dim=576, dim_v=512, page_size=64, packed_q=False)
EVERY_MASK = replace(GQA, dim=72, window=(9, 0), chunk=32, softcap=5.0, sinks=torch.bfloat16, leftpad=(1, 0, 3))
SPANS = replace(GQA, window=(9, 0), spans=(((0, 5),),) * 3)
E4M3 = torch.float8_e4m3fn
needs_gluon = pytest.mark.skipif(not TARGETS["sm_90"].gluon, reason="the Hopper kernels are not used with this Triton")
# Each with the targets, besides sm_90, for which it is compiled without --long.
KERNELS = {
    "decode": (GQA, Variant.FEW_ROWS, TARGETS),
    "mla-16": (LATENT, Variant.FEW_ROWS, TARGETS),
    "mla": (replace(LATENT, heads=128), Variant.MANY_ROWS, TARGETS),
    "mla-extend": (replace(GQA, kv_heads=1, dim=64, dim_v=512, qv=True), Variant.PREFILL, ("sm_80", "sm_100")),
    "mla-e4m3": (replace(LATENT, cache_dtype=E4M3), Variant.FEW_ROWS, ("sm_120", "gfx950")),
    "decode-e4m3": (replace(GQA, cache_dtype=E4M3, descales="kv"), Variant.FEW_ROWS, ("sm_80", "sm_120", "gfx1201")),
    "decode-fnuz": (replace(GQA, dtype=torch.float8_e4m3fnuz, descales="qkv"), Variant.FEW_ROWS, ("gfx942",)),
    "sparse-decode": (Sparse(heads=64, cache_dtype=torch.uint8), Variant.MANY_ROWS, ("sm_120", "gfx942")),
    "sparse-prefill": (Sparse(prefill=True, heads=64), Variant.MANY_ROWS, ("sm_100",)),
    "verify-every-mask": (EVERY_MASK, Variant.MANY_ROWS, ("sm_80", "gfx942")),
    "prefill-192": (replace(GQA, function=VARLEN, page_size=None, dim=192, dim_v=128), Variant.PREFILL, ("sm_120",)),
    "extend-64": (replace(GQA, dim=64), Variant.PREFILL, ("sm_100", "gfx942")),
    "extend-e4m3": (replace(GQA, cache_dtype=E4M3, descales="kv"), Variant.PREFILL, ("sm_80",)),
    "drafts-e4m3": (replace(GQA, cache_dtype=E4M3, descales="kv"), Variant.SOME_ROWS, ()),
    "prefill-spans": (SPANS, Variant.PREFILL, ("gfx1100",)),
    "combine-deep": (LATENT, Variant.COMBINE_DEEP, FAMILIES),
    "combine-wide": (EVERY_MASK, Variant.COMBINE_WIDE, FAMILIES),
    "plan": (GQA, Variant.PLAN, FAMILIES),
}


def _request(spec):
    call = spec.build()
    return request_of(call.callable, **call.arguments)


def _assert_fits(program, target):
    kernel = compile_program(program, target)
    assert kernel.kernel.startswith(b"\x7fELF")
    assert target.fits(kernel)
    assert can_launch(kernel, *program.split_types()) == (target.backend == "cuda")
    return kernel


def _spilled(kernel, tmp_path):
    if "amdgcn" in kernel.asm:
        return int(re.search(r"vgpr_spill_count:\s*(\d+)", kernel.asm["amdgcn"])[1])
    (cubin := tmp_path / "kernel.cubin").write_bytes(kernel.kernel)
    usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1]) // 4


@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_attention_compiles(kernel, arch, pytestconfig, tmp_path):
    (spec, variant, usual), target = KERNELS[kernel], TARGETS[arch]
    if arch not in ("sm_90", *usual) and not pytestconfig.getoption("--long"):
        pytest.skip("it compiles for this target with --long")
    _, signature = _request(spec)
    assert least_shared_memory(signature) <= target.shared_memory
    compiled = _assert_fits(program_for(variant, signature, target), target)
    if arch != "sm_90" and ("decode" in kernel or "mla" in kernel):
        assert _spilled(compiled, tmp_path) == 0


@pytest.mark.parametrize("spec", [replace(GQA, dim=512), KERNELS["mla-extend"][0]], ids=["512", "mla"])
def test_the_portable_kernel_compiles_for_hopper(spec):
    """An older Triton gets it there, with settings that no other chip has."""
    target = replace(TARGETS["sm_90"], gluon=False)
    _assert_fits(program_for(Variant.PREFILL, _request(spec)[1], target), target)


@pytest.mark.parametrize("arch", FAMILIES)
def test_append_and_merge_compile(arch):
    appending = replace(GQA, new_lens=(1, 1, 1), rotary_dim=64, cache_dtype=torch.float8_e5m2fnuz, descales="kv")
    _assert_fits(append_program(*_request(appending), TARGETS[arch]), TARGETS[arch])
    _assert_fits(merge_program(_request(Merge())[0]), TARGETS[arch])


@pytest.mark.parametrize("arch", FAMILIES)
def test_the_indexer_and_gathering_compile(arch, pytestconfig):
    target, logits, caches = TARGETS[arch], [PAGED_LOGITS], [V4_DECODE]
    if pytestconfig.getoption("--long"):
        logits += [Logits(heads=128, relative=True), Logits(heads=64, dim=256), Logits(heads=5, dim=40)]
        logits += [replace(PAGED_LOGITS, heads=32, page_size=1)]
        caches = [case.spec for case in CASES if case.feature == "v4"]
        _assert_fits(
            program_for(Variant.MANY_ROWS, _request(Sparse(dim=512, page_size=1, topk_length=True))[1], target), target
        )
    elif arch not in ("sm_90", "gfx942"):
        pytest.skip("these compile for the other targets with --long")
    for short in (False, True):
        _assert_fits(indexer.topk_program(target, short), target)
    for request, signature in map(_request, logits):
        tokens = indexer.token_counts(signature, target)[-1]
        _assert_fits(indexer.logits_program(signature, torch.float32, request.relative, tokens, target), target)
    for request, _ in map(_request, caches):
        _assert_fits(gather_program(request, target), target)


@needs_gluon
def test_hopper_kernels_overlap_their_products():
    """The assembler waits after every product if it doubts the registers, which halves the speed and says nothing."""
    target = TARGETS["sm_90"]
    hopper_only = [(GQA, Variant.CLUSTER), (replace(GQA, page_size=1), Variant.PREFILL)]
    for spec, variant, *_ in [
        *map(KERNELS.get, ("decode", "prefill-192", "extend-64", "mla", "mla-e4m3")),
        *hopper_only,
    ]:
        program = program_for(variant, _request(spec)[1], target)
        assert program.function.is_gluon()
        code = compile_program(program, target).asm["sass"]
        assert 0 < 2 * code.count("WARPGROUP.DEPBAR") <= code.count("GMMA"), (spec, variant)


@pytest.mark.parametrize("kernel", ["extend-64", "mla"])
@needs_gluon
def test_no_barrier_where_warps_part_ways(kernel):
    """Triton takes a branch to be the same for all warps, and would hang them with a barrier in the softmax's."""
    (spec, variant, _), target = KERNELS[kernel], TARGETS["sm_90"]
    code = compile_program(program_for(variant, _request(spec)[1], target), target).asm["sass"]
    branches = re.findall(r"VOTE\.ANY (P\d).*\n(?:(?!.*VOTE).*\n)*?.*@!\1 BRA (\w+).*\n((?:.*\n)*?)\2:", code)
    softmaxes = [skipped for _, _, skipped in branches if "MUFU.EX2" in skipped]
    assert softmaxes
    assert not any("BAR" in skipped or "GMMA" in skipped for skipped in softmaxes)


@pytest.mark.parametrize("spec", [GQA, replace(GQA, dtype=E4M3)], ids=["bf16", "fp8"])
@pytest.mark.parametrize("shares_prefixes", [False, True])
@pytest.mark.parametrize("appends", [False, True])
def test_hopper_needs_at_most_8_kernels(spec, shares_prefixes, appends):
    signature = replace(_request(spec)[1], shares_prefixes=shares_prefixes)
    assert len(variants_of(signature, TARGETS["sm_90"], appends)) + appends <= 8


@pytest.mark.parametrize(
    "spec", [GQA, replace(GQA, heads=128, kv_heads=1, dim=64, dim_v=512, qv=True)], ids=["gqa", "mla"]
)
@needs_gluon
def test_hopper_kernels_hand_a_feature_that_they_lack_to_the_portable_one(spec, monkeypatch):
    target = TARGETS["sm_90"]

    def hopper_kernels(spec):
        signature = _request(spec)[1]
        return [each for each in variants_of(signature, target) if _preferred(each, signature, target)[0].is_gluon()]

    sloped = replace(spec, alibi="by head")
    assert hopper_kernels(sloped)
    for name in ("SM90_DECODE", "SM90_MLA", "SM90_PREFILL"):
        monkeypatch.setattr(features, name, getattr(features, name) - {Feature.ALIBI})
    assert hopper_kernels(spec)
    assert not hopper_kernels(sloped)
