"""The spellings of FlashMLA's calls, their metadata, and the 656-byte token."""

import math
from dataclasses import replace

import pytest
import torch

from attn_hal import UnsupportedError, flash_mla
from attn_hal.conformance import compare, verify
from attn_hal.conformance.attention import MLA_QUANTIZATION
from attn_hal.conformance.cases import LATENT, SPARSE_DECODE, SPARSE_PREFILL


def test_both_positional_orders():
    call = replace(SPARSE_DECODE, sinks=True).build()
    q, cache, indices, sink = (call.arguments[name] for name in ("q", "k_cache", "indices", "attn_sink"))
    nine = (q, cache, None, None, 512, flash_mla.get_mla_metadata()[0], None, SPARSE_DECODE.scale, False)
    compare(call, flash_mla.flash_mla_with_kvcache(*nine, None, None, True, indices, attn_sink=sink))
    compare(call, flash_mla.flash_mla_with_kvcache(*nine, True, indices, sink))
    compare(call, flash_mla.flash_mla_with_kvcache(*nine, True, indices=indices, attn_sink=sink))


def test_sparse_decode_ignores_table_lengths_and_causal(fast_target):
    call = replace(SPARSE_DECODE, queries=2).build(fast_target.device)
    nothing = torch.empty(3, 0, dtype=torch.int32, device=fast_target.device)
    verify(call.replace(block_table=nothing, cache_seqlens=nothing.flatten(), causal=True))


def test_topk_length_is_clamped(fast_target):
    call = SPARSE_PREFILL.build(fast_target.device)
    verify(call.replace(topk_length=call.arguments["indices"].new_tensor([-3, 128, 10**6])))


def test_an_empty_pool(fast_target):
    call = SPARSE_PREFILL.build(fast_target.device)
    out, max_logits, lse = call.replace(kv=call.arguments["kv"][:0]).run()
    assert not out.any() and (max_logits == -math.inf).all() and (lse == math.inf).all()


@pytest.mark.parametrize(
    "spec",
    [replace(LATENT, sinks=torch.float32, k_lens=(37, 0, 5)), replace(SPARSE_PREFILL, sinks=True)],
    ids=["dense", "sparse"],
)
def test_infinite_sinks(spec, fast_target):
    call = spec.build(fast_target.device)
    call.arguments["attn_sink"][:2] = torch.tensor([-math.inf, math.inf])
    verify(call)


def test_metadata_has_the_shapes_that_callers_copy():
    plans = [flash_mla.get_mla_metadata(torch.ones(batch, dtype=torch.int32), 16, 1) for batch in (1, 300)]
    assert [splits.shape for _, splits in plans] == [(2,), (301,)]
    assert plans[0][0].shape == plans[1][0].shape == (len(plans[0][0]), 8)
    assert {tensor.dtype for plan in plans for tensor in plan} == {torch.int32}
    plan, splits = flash_mla.get_mla_metadata()
    plan.anything = 1
    assert splits is None


def test_nobody_trusts_the_plan(fast_target):
    call = replace(LATENT, q_lens=(2, 2, 2)).build(fast_target.device)
    for name in ("tile_scheduler_metadata", "num_splits"):
        call.arguments[name].fill_(2147480000)
    verify(call)
    verify(call.replace(tile_scheduler_metadata=flash_mla.get_mla_metadata()[0], num_splits=None))


@pytest.mark.parametrize(("dtype", "name"), [(torch.float8_e4m3fn, "fp8_e4m3"), (torch.float8_e5m2, "fp8_e5m2")])
def test_a_cache_of_raw_bytes_takes_its_type_by_name(dtype, name):
    call = replace(LATENT, function=MLA_QUANTIZATION, cache_dtype=dtype).build()
    verify(call.replace(k_cache=call.arguments["k_cache"].view(torch.uint8), kv_cache_dtype=name))
    with pytest.raises(ValueError, match="kv_cache_dtype"):
        call.replace(kv_cache_dtype="fp8_e5m2" if name == "fp8_e4m3" else "fp8_e4m3").run()


def test_unknown_extra_arguments_are_taken_only_when_none():
    call = SPARSE_DECODE.build()
    verify(call.replace(extra_k_cache=None, extra_bias=None, kv_format=None, use_legacy=True))
    with pytest.raises(UnsupportedError, match="extra_bias"):
        call.replace(extra_bias=call.arguments["k_cache"]).run()
    with pytest.raises(TypeError, match="casual"):
        call.replace(casual=True).run()


def test_other_token_widths_are_refused():
    call = SPARSE_DECODE.build()
    with pytest.raises(UnsupportedError, match="k_cache holds 600-byte"):
        call.replace(k_cache=call.arguments["k_cache"][..., :600]).run()


def test_packing_round_trips_and_is_what_the_kernels_read():
    call = SPARSE_DECODE.build()
    kv = torch.randn(5, 64, 1, 576, generator=torch.Generator().manual_seed(0)).bfloat16()
    kv[0, 1], kv[0, 2, 0, :128] = 0, 3e4
    packed = flash_mla.pack_fp8_cache(kv)
    unpacked = flash_mla.unpack_fp8_cache(packed, torch.float32)
    assert (packed.shape, packed.dtype) == ((5, 64, 1, 656), torch.uint8)
    assert torch.equal(unpacked[..., 512:], kv[..., 512:].float())
    torch.testing.assert_close(unpacked, kv.float(), rtol=2**-4, atol=1e-4)
    packed[0, 2] = 0
    compare(call.replace(k_cache=flash_mla.unpack_fp8_cache(packed, torch.float64)), call.replace(k_cache=packed).run())
