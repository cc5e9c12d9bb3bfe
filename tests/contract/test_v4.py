"""DeepSeek V4's sparse decode, beyond the conformance cases: the packing helpers, edges and bad input."""

from dataclasses import replace

import pytest
import torch

import attn_hal
from attn_hal import flash_mla
from attn_hal.conformance import compare, tokens, verify
from attn_hal.conformance.cases import V4_DECODE
from tests.safety.kernels import assert_same_bits

FORMATS = [(name, False) for name in tokens.LAYOUTS] + [("V41", True), ("V41_FP4", True)]


@pytest.mark.parametrize(("name", "legacy"), FORMATS)
def test_packing_agrees_with_the_oracle_and_loses_little(name, legacy):
    layout = tokens.LAYOUTS[name]
    dim = sum(count for role, _, count in layout if role in ("values", "rope"))
    values = torch.randn(3, 5, 1, dim, generator=torch.Generator().manual_seed(0))
    values[0, 1], values[1] = 0, values[1] * 40
    cache = flash_mla.pack_fp8_cache(values, name, legacy)
    unpacked = flash_mla.unpack_fp8_cache(cache, torch.float64, name, legacy)
    assert torch.equal(
        unpacked, tokens.decode(tokens.join_pages(cache, layout) if tokens.is_split(name, legacy) else cache, layout)
    )
    assert ((unpacked - values).norm(dim=-1) <= (0.12 if layout[0][1] == "e2m1" else 0.035) * values.norm(dim=-1)).all()


def test_v4_pages_are_written_as_deepseek_writes_them():
    values = torch.zeros(2, 3, 1, 512)
    values[1, 2, 0, :3], values[1, 2, 0, 64], values[1, 2, 0, 448] = torch.tensor([448, -1, 2]), 449, 1
    cache = flash_mla.pack_fp8_cache(values, "V4")
    assert (cache.shape, cache.stride(0)) == ((2, 3, 1, 584), 4 * 576)
    page = cache[1].flatten().tolist()
    assert page[2 * 576 :][:3] == [0x7E, 0xB8, 0x40] and page[2 * 576 + 448 :][:2] == [0x80, 0x3F]
    assert page[3 * 576 + 2 * 8 :] == [127, 128, *[127 - 13] * 5, 0]


def test_fp4_rounds_to_nearest_even():
    values = torch.zeros(512)
    values[:10] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -5.1, -0.3])
    unpacked = flash_mla.unpack_fp8_cache(flash_mla.pack_fp8_cache(values, "V41_FP4"))
    assert unpacked[:10].tolist() == [6, 0, 1, 1, 2, 2, 4, 4, -6, -0.5]


def test_528_bytes_mean_what_the_call_says():
    cache = flash_mla.pack_fp8_cache(torch.randn(5, 64, 1, 512), "V41")
    call = replace(V4_DECODE, kv_format="V41", extra_topk=None).build().replace(k_cache=cache)
    [token_major, _] = verify(call)
    assert_same_bits(call.replace(kv_format="V41").run()[:1], [token_major])
    for other in (call.replace(use_legacy=True), call.replace(kv_format="V32_NO_ROPE")):
        assert not torch.equal(other.run()[0], token_major)


@pytest.mark.parametrize(
    "change", [{"batch": 0}, {"topk": 0}, {"extra_topk": 0}, {"topk": 0, "extra_topk": 0}], ids=str
)
def test_empty_parts(change, own_target):
    verify(replace(V4_DECODE, topk_length=True, **change).build(own_target.device))


def test_an_empty_extra_cache_and_lengths_out_of_range(own_target):
    call = replace(V4_DECODE, topk_length=True).build(own_target.device)
    call.arguments["topk_length"][0], call.arguments["extra_topk_length"][2] = -5, 10**6
    verify(call.replace(extra_k_cache=call.arguments["extra_k_cache"][:0]))


def test_an_fp8_q_with_descales(own_target):
    call = replace(V4_DECODE, dtype=torch.float8_e4m3fn).build(own_target.device)
    scales = torch.tensor([0.5, 1.5], device=own_target.device)
    verify(call.replace(descale_q=scales[:1], descale_k=scales[1:]))


def test_a_batch_too_large_for_the_buffer_goes_in_parts():
    call = replace(V4_DECODE, batch=9, queries=2, heads=2, extra_topk=1000, topk_length=True, out=True).build()
    with attn_hal.use("native"):
        verify(call)


def test_batch_invariance():
    call = replace(V4_DECODE, batch=5, topk_length=True).build()
    by_sequence = ("q", "indices", "topk_length", "extra_indices_in_kvcache", "extra_topk_length")
    with attn_hal.use("native", batch_invariant=True):
        alone = call.replace(**{name: call.arguments[name][3:4] for name in by_sequence}).run()
        assert_same_bits(alone, [result[3:4] for result in verify(call)])


def test_deepseeks_positional_order():
    call = replace(V4_DECODE, sinks=True, topk_length=True).build()
    names = "indices attn_sink extra_k_cache extra_indices_in_kvcache topk_length extra_topk_length"
    first = call.arguments["q"], call.arguments["k_cache"], None, None, 512, None, None, 0.05, False, True
    compare(call, flash_mla.flash_mla_with_kvcache(*first, *map(call.arguments.get, names.split())))


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("extra_k_cache", lambda cache: None, "extra_indices_in_kvcache"),
        ("extra_indices_in_kvcache", lambda indices: None, None),
        ("extra_indices_in_kvcache", lambda indices: indices[1:], None),
        ("extra_topk_length", lambda lengths: lengths[1:], None),
        ("extra_k_cache", lambda cache: cache[..., :528], None),
        ("extra_k_cache", lambda cache: cache.as_strided((5, 2, 1, 584), (2400, 600, 1, 1)), None),
        ("k_cache", lambda cache: cache[:, ::2], None),
        ("q", lambda q: q.new_zeros(3, 1, 8, 576), None),
        ("head_dim_v", lambda _: 448, None),
    ],
)
def test_malformed_calls_name_the_argument(name, change, named):
    call = replace(V4_DECODE, topk_length=True).build()
    call.run()
    with pytest.raises((TypeError, ValueError), match=f"^{named or name} "):
        call.replace(**{name: change(call.arguments[name])}).run()


def test_a_q_of_the_wrong_width_is_blamed_on_the_cache():
    call = V4_DECODE.build()
    with pytest.raises(ValueError, match=r"^q has shape .*, 512\) with a 584-byte cache"):
        call.replace(q=call.arguments["q"].new_zeros(3, 1, 8, 576)).run()
