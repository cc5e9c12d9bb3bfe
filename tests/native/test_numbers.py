"""Conversions bit by bit, and the corners of the online softmax."""

import math
from dataclasses import replace

import pytest
import torch

from attn_hal import merge_state_v2
from attn_hal.conformance import Call, verify
from attn_hal.conformance.cases import SPARSE_DECODE
from attn_hal.conformance.oracle import evaluate
from attn_hal.flash_attn import flash_attn_with_kvcache
from attn_hal.hal.tensors import FLOAT_DTYPES, FP8_DTYPES


def assert_equal(result, expected):
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("heads", "dim"), [(1, 8), (1, 32), (40, 8)])
@pytest.mark.parametrize("q_dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("dtype", FP8_DTYPES)
def test_every_fp8_code_is_decoded(dtype, q_dtype, heads, dim, isa):
    # Enough equal keys to need no padding, whose weight of 0 would turn e5m2's infinities into NaN.
    v = torch.arange(256, dtype=torch.uint8).view(dtype).expand(1, 32, 1, 256)
    q, k = torch.zeros(1, 1, heads, dim, dtype=q_dtype), torch.zeros(1, 32, 1, dim).to(dtype)
    out = flash_attn_with_kvcache(q, k, v)
    assert_equal(out, v[:, :1].to(q_dtype).expand_as(out))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_results_round_to_nearest_even(dtype, isa):
    """Merging each value with the next at equal weights lands on every tie."""
    codes = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16)
    a, b = (values.view(dtype).view(-1, 1, 64) for values in (codes, codes.roll(1)))
    exact = (a.double() + b.double()) / 2
    kept = ~(exact.abs() < 4 * torch.finfo(torch.float32).tiny)  # Subnormal float32 results are flushed.
    lse = torch.zeros(len(a), 1)
    assert_equal(merge_state_v2(a, lse, b, lse)[0][kept], exact.to(dtype)[kept])


def attention_over(scores, dtype, queries=1, **options):
    """A call whose scores are these."""
    q, k = torch.zeros(1, queries, 1, 32), torch.zeros(1, len(scores), 1, 32)
    q[..., 0], k[0, :, 0, 0] = 1, scores
    v = torch.randn(k.shape, generator=torch.Generator().manual_seed(0))
    arguments = {"q": q.to(dtype), "k_cache": k.to(dtype), "v_cache": v.to(dtype), "return_softmax_lse": True}
    return Call("flash_attn_with_kvcache", arguments | {"softmax_scale": 1.0} | options)


SCORES = {
    "creeping": torch.arange(2000.0) / 64,
    "leaping": torch.arange(2000.0) * 10,
    "falling": -torch.arange(2000.0),
    "enormous": torch.linspace(1e29, 1e30, 700),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("scores", SCORES.values(), ids=SCORES)
def test_the_peak_is_followed(scores, dtype, isa):
    for queries in (1, 40):
        verify(attention_over(scores, dtype, queries, causal=True), strict=True)


@pytest.mark.parametrize(
    "options", [{"softmax_scale": 0.0}, {"softmax_scale": -0.7}, {"softcap": 1e6}, {"softcap": 0.01}]
)
def test_unusual_scales(options, isa):
    verify(attention_over(torch.linspace(-4, 4, 100), torch.float32, 3, causal=True, **options), strict=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("position", [0, 500, 999])
def test_a_visible_nan_shows(position, dtype, isa, set_threads):
    scores = torch.zeros(1000)
    scores[position] = math.nan
    set_threads(4)
    assert all(result.isnan().all() for result in attention_over(scores, dtype).run())


def test_the_callers_rounding_mode_is_restored(isa):
    attention_over(torch.zeros(5), torch.float32).run()
    assert torch.tensor(2.0**-126) / 4 > 0


@pytest.mark.parametrize("heads", [4, 40])
def test_the_656_byte_cache_is_not_rounded_before_its_scores(isa, heads):
    call = replace(SPARSE_DECODE, heads=heads, scale=0.5).build()
    torch.testing.assert_close(call.run()[1].double(), evaluate(call.function, call.arguments)[1], atol=1e-3, rtol=0)
