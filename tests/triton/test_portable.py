"""The forms that the portable kernel takes on each chip, run on this machine's GPU or in the interpreter."""

from dataclasses import replace

import pytest
import torch

from attn_hal.conformance import Attention, Sparse, compare
from attn_hal.conformance.attention import MLA, VARLEN
from attn_hal.hal.dispatch import request_of

pytest.importorskip("triton", minversion="3.4")

from attn_hal.fallbacks.triton import variants
from attn_hal.fallbacks.triton.plan import AttentionPlanner
from attn_hal.fallbacks.triton.target import Target, portable_target
from tests.triton.chips import TARGETS

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
E4M3 = torch.float8_e4m3fn
LATENT = Attention(MLA, (1, 1), (70, 3), heads=16, kv_heads=1, dim=576, dim_v=512, page_size=64, packed_q=False)
SPARSE = Sparse(batch=1, heads=32, topk=70, cache_dtype=torch.uint8)


def _run(call):
    request, signature = request_of(call.callable, **call.arguments)
    return AttentionPlanner(signature, portable_target(signature.device)).plan(request)(request)


@pytest.fixture
def settings_of(monkeypatch):
    def adopt(arch):
        chip, preferred = replace(TARGETS[arch], gluon=False), variants._preferred
        monkeypatch.setattr(variants, "_preferred", lambda variant, signature, _: preferred(variant, signature, chip))
        if not chip.converts_e4m3fn:
            monkeypatch.setattr(Target, "converts_e4m3fn", False)

    return adopt


@pytest.mark.parametrize(
    ("arch", "spec"),
    [
        ("sm_90", replace(LATENT, heads=32)),
        ("sm_90", SPARSE),
        ("sm_80", replace(LATENT, heads=32, dtype=E4M3, descales="qk")),
        ("sm_80", replace(LATENT, cache_dtype=E4M3, descales="k")),
        ("gfx942", replace(LATENT, cache_dtype=torch.float8_e4m3fnuz, descales="k")),
        ("gfx1100", SPARSE),
    ],
    ids=["split-scores", "packed", "pairs", "pairs-and-a-wide-q", "slices", "packed-slices"],
)
def test_each_chips_tiles_give_the_right_answer(device, settings_of, arch, spec):
    settings_of(arch)
    call = spec.build(device)
    compare(call, _run(call))


@pytest.mark.parametrize("dtype", [E4M3, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz], ids=str)
def test_every_fp8_value_is_widened_exactly_from_its_bits(device, settings_of, dtype):
    settings_of("sm_80")
    spec = Attention(q_lens=(1,), k_lens=(1,), heads=1, kv_heads=1, dim=16, dim_v=256, page_size=None)
    call = replace(spec, dtype=torch.float16, cache_dtype=dtype).build(device)
    values = torch.arange(256, dtype=torch.uint8, device=device)
    call.arguments["v_cache"].view(torch.uint8)[:] = values
    torch.testing.assert_close(_run(call)[0].flatten(), values.view(dtype).half(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("score", "value"), [(50, 1), (200, 1), (50, 1e30)])
def test_a_score_far_above_those_at_the_edges(device, score, value):
    """The first is within the range of the maximum that is kept, and the others are not."""
    call = Attention(VARLEN, (70,), (250,), heads=1, kv_heads=1, page_size=None, lengths="implied").build(device)
    q, k, v = (call.arguments[name] for name in "qkv")
    q[..., 0], k[..., 0] = 0, 0
    q[40:, :, 0], k[70:72, :, 0] = 8, score
    v *= value
    compare(call, _run(call))
