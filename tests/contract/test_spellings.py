"""Other packages' ways of writing an argument mean what ours do."""

import warnings
from dataclasses import replace

import pytest
import torch

import attn_hal
from attn_hal.conformance import compare, verify
from attn_hal.conformance.cases import APPEND, DECODE, EXTEND, LATENT, PREFILL, SPARSE_DECODE
from attn_hal.flash_mla import flash_mla_with_kvcache
from attn_hal.hal.ops import attention
from attn_hal.hal.policy import Policy, in_force
from attn_hal.plugin import Feature
from tests.safety.kernels import assert_same_bits

_NINE = ("q", "k_cache", "block_table", "cache_seqlens", "head_dim_v", "tile_scheduler_metadata", "num_splits")
_NINE += ("softmax_scale", "causal")


def assert_means_the_same(call, **spelling):
    """On a first call and on a repeated one."""
    expected = verify(call.clone())
    for _ in range(2):
        assert_same_bits(call.clone().replace(**spelling).run(), expected)


@pytest.mark.parametrize("spec", [EXTEND, PREFILL], ids=["kvcache", "varlen"])
@pytest.mark.parametrize(
    ("spelling", "window"),
    [
        ((4, None), (4, -1)),
        ((None, 2), (-1, 2)),
        ((None, None), (-1, -1)),
        (None, (-1, -1)),
        (torch.tensor([4, 2]), (4, 2)),
    ],
    ids=str,
)
def test_windows(spec, spelling, window, fast_target):
    assert_means_the_same(replace(spec, causal=False, window=window).build(fast_target.device), window_size=spelling)


@pytest.mark.parametrize(
    "window", [torch.tensor([4.5, 2]), torch.tensor([4, 2], device="meta"), torch.ones(2, 2).int()]
)
def test_a_window_that_is_not_two_ints_on_the_host_is_named(window):
    with pytest.raises(TypeError, match=r"(?s)^window_size is .*expected an int"):
        EXTEND.build().replace(window_size=window).run()


def test_fp8_rotary_tables(fast_target):
    call = replace(APPEND, rotary_dim=32).build(fast_target.device)
    narrow = {name: call.arguments[name].to(torch.float8_e4m3fn) for name in ("rotary_cos", "rotary_sin")}
    assert_means_the_same(call.replace(**{name: table.float() for name, table in narrow.items()}), **narrow)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("spec", [DECODE, LATENT], ids=["kvcache", "mla"])
def test_16_bit_descales(spec, dtype, fast_target):
    call = replace(spec, cache_dtype=torch.float8_e4m3fn, descales="kv" if spec is DECODE else "k").build(
        fast_target.device
    )
    narrow = {
        name: value.to(dtype) for name, value in call.arguments.items() if "descale" in name and value is not None
    }
    assert narrow
    assert_means_the_same(call.replace(**{name: value.float() for name, value in narrow.items()}), **narrow)


def test_varlen_takes_scheduler_metadata():
    assert_means_the_same(PREFILL.build(), scheduler_metadata=torch.ones(5))


def test_descales_on_a_16_bit_cache_are_applied_with_one_warning():
    attention._warn_of_descales.cache_clear()
    with warnings.catch_warnings(record=True) as caught, in_force(Policy()):
        warnings.simplefilter("always")
        verify(replace(DECODE, cache_dtype=torch.float8_e4m3fn, descales="kv").build())
        assert not caught
        for spec in (DECODE, PREFILL):
            verify(replace(spec, descales="kv").build())
    (warning,) = caught
    assert "FlashAttention 3 ignores them" in str(warning.message) and warning.filename == __file__


def test_kv_format(fast_target):
    call = SPARSE_DECODE.build(fast_target.device)
    assert_means_the_same(call, kv_format="V32")
    with pytest.raises(attn_hal.UnsupportedError, match=r"^kv_format is 'V5'"):
        call.replace(kv_format="V5").run()
    for other in (call.replace(k_cache=call.arguments["q"].new_zeros(2, 64, 1, 576)), LATENT.build(fast_target.device)):
        other.run()
        with pytest.raises(ValueError, match=r"^kv_format is 'V32'"):
            other.replace(kv_format="V32").run()


def test_enable_batch_invariant_is_the_mode_for_one_call():
    call = LATENT.build()
    assert_means_the_same(call, enable_batch_invariant=False)
    invariant = call.replace(enable_batch_invariant=True)
    assert Feature.BATCH_INVARIANT in attn_hal.explain(call.callable, **invariant.arguments).signature.features
    with attn_hal.use("native"):
        compare(call, invariant.run())
    with attn_hal.use("torch"):
        call.run()
        with pytest.raises(attn_hal.UnsupportedError, match="batch_invariant"):
            invariant.run()


def test_every_positional_order_of_flash_mla():
    call = replace(SPARSE_DECODE, sinks=True, topk_length=True).build()
    expected, given = verify(call), call.arguments
    nine = [given.get(name) for name in _NINE]
    indices, sink, length, out = (
        given["indices"],
        given["attn_sink"],
        given["topk_length"],
        torch.empty_like(expected[0]),
    )
    deepseek = (*nine, True, indices, sink, None, None, length, None)
    assert len(deepseek) == 16
    for results in (
        flash_mla_with_kvcache(*deepseek),
        flash_mla_with_kvcache(*deepseek, out, False),
        flash_mla_with_kvcache(*deepseek, False, True, "V32", None, None),
        flash_mla_with_kvcache(*nine, None, indices, sink, topk_length=length),
        flash_mla_with_kvcache(*nine, True, indices=indices, attn_sink=sink, topk_length=length),
        flash_mla_with_kvcache(*nine, None, None, True, indices, attn_sink=sink, topk_length=length),
    ):
        assert_same_bits(results, expected)
    assert torch.equal(out, expected[0])
    for place, name in ((12, "extra_k_cache"), (13, "extra_indices_in_kvcache"), (15, "extra_topk_length")):
        with pytest.raises((TypeError, ValueError), match=f"^{name}"):
            flash_mla_with_kvcache(*deepseek[:place], length, *deepseek[place + 1 :])
    with pytest.raises(ValueError, match=r"^extra_k_cache was given"):
        flash_mla_with_kvcache(*nine, True, None, None, given["k_cache"], None)
    with pytest.raises(TypeError, match="19 positional"):
        flash_mla_with_kvcache(*deepseek, out, False, None)
    with pytest.raises(TypeError, match="multiple values for keyword argument 'attn_sink'"):
        flash_mla_with_kvcache(*deepseek, attn_sink=sink)
