"""Rules of the FlashAttention calls that the named cases leave out, since vendor kernels may not keep them all."""

import math
from dataclasses import replace

import pytest
import torch

import attn_hal
from attn_hal.conformance import Merge, compare, verify
from attn_hal.conformance.cases import ABSORBED, APPEND, DECODE, EXTEND, LATENT, PREFIXED, SPARSE_PREFILL
from attn_hal.flash_attn import flash_attn_varlen_func
from tests.conftest import Target
from tests.strides import with_odd_strides

FP8 = torch.float8_e4m3fn
OUR_RULES = {
    "rows-of-no-sequence": replace(EXTEND, stray_queries=5, sinks=torch.bfloat16),
    "hints-too-small": replace(PREFIXED, max_seqlen="wrong"),
    "pages-freed-behind-the-window": replace(EXTEND, window=(20, 0), page_size=3, freed_pages=True),
    "pages-freed-behind-the-chunk": replace(DECODE, chunk=32, freed_pages=True),
    "the-whole-table-row": replace(DECODE, k_lens=(48,) * 3, lengths="implied"),
    "batch-idx-picks-the-table-row": replace(DECODE, batch_idx=True, leftpad=(17, 0, 3), descales="kv"),
    "fp8-appended-verbatim": replace(APPEND, dtype=FP8, descales="qkv"),
    "rotary-on-an-fp8-q": replace(APPEND, dtype=FP8, descales="qkv", rotary_dim=32),
    "rotary-leaves-qv-alone": replace(ABSORBED, new_lens=(1, 1, 1), rotary_dim=64, descales="qkv"),
    "append-under-only-qv": replace(ABSORBED, new_lens=(1, 1, 1), only_qv=True),
}


@pytest.mark.parametrize("spec", OUR_RULES.values(), ids=OUR_RULES)
def test_rule(spec, own_target):
    verify(spec.build(own_target.device))


def test_as_sglang_calls_it(fast_target):
    """cu_seqlens_k_new comes without k, dimensions of size 1 carry any stride, and the result is viewed."""
    call = replace(ABSORBED, q_lens=(1,), k_lens=(37,)).build(fast_target.device)
    odd = with_odd_strides(call, 7)
    offsets = call.arguments["cu_seqlens_q"] * 37
    out, _ = verify(odd.replace(cu_seqlens_k_new=offsets, scheduler_metadata=None, pack_gqa=True, sm_margin=4))
    assert out.view(-1, 16 * 512).shape == (1, 8192)


def test_inputs_other_than_caches_may_have_any_last_stride(fast_target):
    call = replace(APPEND, rotary_dim=64, sinks=torch.bfloat16).build(fast_target.device)
    names = ("q", "k", "v", "rotary_cos", "rotary_sin", "sinks", "cache_seqlens")
    verify(call.replace(**{name: torch.stack([call.arguments[name]] * 2, dim=-1)[..., 1] for name in names}))


@pytest.mark.parametrize("spec", [EXTEND, LATENT, SPARSE_PREFILL, Merge()], ids=["extend", "mla", "sparse", "merge"])
def test_torch_modes_change_nothing(spec, fast_target):
    call = spec.build(fast_target.device)
    plain = verify(call)
    torch.set_default_dtype(torch.float16)
    try:
        with torch.inference_mode(), torch.autocast(fast_target.device, torch.bfloat16), torch.device("meta"):
            results = call.run()
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(results, plain, atol=0, rtol=0)


def test_a_cache_made_in_inference_mode_is_appended_to_outside_it(fast_target):
    with torch.inference_mode():
        call = APPEND.build(fast_target.device)
    verify(call)


def test_a_bf16_q_past_the_range_of_fp16_on_an_fp8_cache(fast_target):
    call = replace(DECODE, cache_dtype=FP8).build(fast_target.device)
    verify(call.replace(q=call.arguments["q"] * 2.0**20, softmax_scale=2.0**-23))


@pytest.mark.parametrize("scale", [0.0, -0.125])
def test_any_finite_scale(scale, fast_target):
    verify(replace(EXTEND, scale=scale).build(fast_target.device))


def test_infinite_sinks(fast_target):
    call = replace(EXTEND, q_lens=(4, 3, 1), sinks=torch.float32).build(fast_target.device)
    call.arguments["sinks"][::2] = -math.inf
    verify(call)


@pytest.mark.parametrize("name", ["score_mod", "mask_mod", "aux_tensors"])
def test_what_only_fa4_can_do_is_refused_by_name(name, own_target):
    value = [torch.zeros(1)] if name == "aux_tensors" else lambda *args: args[0]
    with pytest.raises(attn_hal.UnsupportedError, match=name):
        DECODE.build(own_target.device).replace(**{name: value}).run()


def test_meta_tensors_give_shapes():
    with attn_hal.use("torch"):
        out, lse = EXTEND.build("meta").run()
    assert (out.shape, lse.shape, out.is_meta) == ((76, 4, 64), (4, 76), True)


@pytest.mark.parametrize(("merge", "lse"), [(attn_hal.merge_state, 2.3219), (attn_hal.merge_state_v2, 2.1269)])
def test_merge_bases(merge, lse, own_target):
    device = own_target.device
    v, s = torch.ones(1, 1, 8, dtype=torch.bfloat16, device=device), torch.zeros(1, 1, device=device)
    assert float(merge(v, s, v, s + 2)[1]) == pytest.approx(lse, abs=1e-4)


def test_halves_from_two_providers_merge_to_the_whole(own_target):
    other = "native" if own_target == Target("torch", "cpu") else "torch"
    call = replace(PREFIXED, q_lens=(5,), k_lens=(90,), causal=False).build(own_target.device)
    q, k, v, offsets = (call.arguments[name] for name in ("q", "k", "v", "cu_seqlens_q"))
    parts = []
    for names, keys in (((own_target.provider,), slice(0, 60)), ((other, "torch"), slice(60, 90))):
        with attn_hal.use(*names):
            bounds = offsets.new_tensor([0, len(k[keys])])
            out, lse = flash_attn_varlen_func(q, k[keys], v[keys], offsets, bounds, return_softmax_lse=True)
        parts += [out, lse.T]
    out, lse = attn_hal.merge_state_v2(*parts)
    compare(call, (out, lse.T))
