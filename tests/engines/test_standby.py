"""Behind an alias, the displaced package gets the calls that we can't take, and no others."""

import logging
import sys
from types import ModuleType

import pytest
import torch

import attn_hal
from attn_hal import flash_attn, flash_mla
from attn_hal.conformance.cases import SPARSE_DECODE, V4_DECODE
from attn_hal.engines.dropin import standby
from attn_hal.engines.dropin.topk import fast_topk_v2
from attn_hal.hal import resolver
from attn_hal.hal.policy import Policy, in_force
from attn_hal.hal.settings import settings

REAL = torch.tensor(42.0)


@pytest.fixture
def vendor(monkeypatch, request):
    """An installed package that notes its calls. `vendor.alias(name)` is our function in its place."""
    module = ModuleType(f"vendor_{abs(hash(request.node.nodeid))}")
    module.calls = []

    def serve(*args, **kwargs):
        module.calls.append((args, kwargs))
        return REAL

    def alias(ours):
        return standby.in_place_of(module.__name__, ours.__name__, ours)

    module.flash_attn_with_kvcache = module.flash_mla_with_kvcache = serve
    module.alias = alias
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(standby, "_DECLINING", Policy(declines=True))
    settings.cache_clear()
    with in_force(Policy()):  # With no choices remembered.
        yield module
    settings.cache_clear()


def decode(dtype=torch.bfloat16):
    torch.manual_seed(0)
    return torch.randn(2, 1, 4, 32).to(dtype), torch.randn(2, 9, 2, 32).to(dtype), torch.randn(2, 9, 2, 32).to(dtype)


@pytest.mark.parametrize("keywords", [{"heads_per_group": 2}, {"score_mod": abs}], ids=["unknown", "refused"])
def test_what_we_cannot_take_is_passed_on_unchanged_with_one_line(vendor, caplog, keywords):
    call, tensors = vendor.alias(flash_attn.flash_attn_with_kvcache), decode()
    keywords = keywords | {"k_descale": torch.ones(2, 2)}
    with caplog.at_level(logging.WARNING, "attn_hal"):
        assert call(*tensors, **keywords) is call(*tensors, **keywords) is REAL
    assert vendor.calls == [(tensors, keywords)] * 2
    [line] = caplog.messages
    assert f"the real {vendor.__name__}.flash_attn_with_kvcache serves" in line
    assert torch.equal(call(*tensors), flash_attn.flash_attn_with_kvcache(*tensors))


@pytest.mark.parametrize("keywords", [{"cache_seqlens": torch.ones(2)}, {"cache_seqlens": 10}, {"softcap": "1"}])
def test_a_malformed_call_is_not_passed_on(vendor, keywords):
    with pytest.raises((TypeError, ValueError), match=next(iter(keywords))):
        vendor.alias(flash_attn.flash_attn_with_kvcache)(*decode(), **keywords)
    assert not vendor.calls


@pytest.mark.parametrize(
    "steering", [{"batch_invariant": True}, {"ordinary_inputs": False}, "torch", "PROVIDERS=torch", "BATCH_INVARIANT=1"]
)
def test_nothing_is_passed_on_once_the_user_has_chosen(vendor, monkeypatch, steering):
    call, context = vendor.alias(flash_attn.flash_attn_with_kvcache), torch.no_grad()
    if isinstance(steering, dict):
        context = attn_hal.use(**steering)
    elif "=" in steering:
        monkeypatch.setenv(*f"ATTN_HAL_{steering}".split("="))
        settings.cache_clear()
    else:
        context = attn_hal.use(steering)
    with context:
        with pytest.raises(TypeError, match="heads_per_group"):
            call(*decode(), heads_per_group=2)
        with pytest.raises(attn_hal.UnsupportedError, match="score_mod"):
            call(*decode(), score_mod=abs)
    assert not vendor.calls


@pytest.mark.filterwarnings("ignore:attn_hal fell back")
def test_plain_torch_serves_on_an_accelerator_only_if_the_package_cannot(vendor, monkeypatch):
    monkeypatch.setenv("ATTN_HAL_DISABLE", "native")
    settings.cache_clear()
    tensors = decode()
    expected = vendor.alias(flash_attn.flash_attn_with_kvcache)(*tensors)
    assert expected is not REAL  # On a CPU it is a fair answer.

    monkeypatch.setattr(standby, "_DECLINING", Policy(declines=True))
    monkeypatch.setattr(resolver, "device_info", lambda device: type("Info", (), {"kind": "cuda", "family": "sm80"}))
    assert vendor.alias(flash_attn.flash_attn_with_kvcache)(*tensors) is REAL

    def refuse(*args, **kwargs):
        raise RuntimeError("FlashAttention only supports Hopper")

    vendor.flash_attn_with_kvcache = refuse
    call = vendor.alias(flash_attn.flash_attn_with_kvcache)
    assert torch.equal(call(*tensors), expected)
    with pytest.raises(RuntimeError, match="only supports Hopper"):
        call(*tensors, heads_per_group=2)


def test_without_the_function_our_own_error_stands(vendor):
    with pytest.raises(TypeError, match="heads_per_group"):
        vendor.alias(flash_attn.flash_attn_varlen_func)(*[None] * 5, heads_per_group=2)


def test_the_real_flash_mla_gets_a_plan_of_its_own_and_never_our_placeholder(vendor):
    vendor.get_mla_metadata = lambda *sizes: (("plan", *sizes[1:]), "splits")
    call, lengths = vendor.alias(flash_mla.flash_mla_with_kvcache), torch.ones(1, dtype=torch.int32)
    start = torch.zeros(1, 2, 16, 576), torch.zeros(1, 64, 1, 576), lengths[:, None] * 0, lengths, 512
    plan, splits = flash_mla.get_mla_metadata(lengths, 32, 1)
    call(*start, plan, splits, 0.1, heads_per_group=2)
    call(*start, tile_scheduler_metadata=plan, indices=lengths.expand(1, 2, 7), extra_bias=start[1])
    call(*start, flash_mla.get_mla_metadata()[0], heads_per_group=2)
    call(*start, "theirs", None, heads_per_group=2)
    dense, sparse, lazy, untouched = vendor.calls
    assert dense[0][5:] == (("plan", 32, 1), "splits", 0.1)
    assert sparse[1]["tile_scheduler_metadata"] == ("plan", 32, 1, 16, False, 7)
    assert (lazy[0][5], untouched[0][5]) == (("plan",), "theirs")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("by_position", [False, True])
def test_descales_count_only_with_fp8(by_position):
    ours, scale = flash_attn.flash_attn_with_kvcache, torch.full((2, 2), 0.05)
    alias = standby.in_place_of("no_such_package", ours.__name__, ours)

    def scaled(function, *tensors):
        if by_position:
            return function(*tensors, *[None] * 14, scale, scale, 0.3)
        return function(*tensors, k_descale=scale, v_descale=scale, softmax_scale=0.3)

    q, k, v = decode()
    assert torch.equal(scaled(alias, q, k, v), ours(q, k, v, softmax_scale=0.3))
    fp8 = q, k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
    assert torch.equal(scaled(alias, *fp8), scaled(ours, *fp8))
    assert not torch.equal(scaled(alias, *fp8), ours(*fp8, softmax_scale=0.3))


@pytest.mark.parametrize("keywords", [{}, {"heads_per_group": 2}, {"aux_tensors": [REAL]}], ids=str)
def test_an_alias_compiles_into_one_graph(vendor, keywords):
    vendor.flash_attn_with_kvcache = lambda q, *args, **kwargs: q * 2
    call, (q, k, v) = vendor.alias(flash_attn.flash_attn_with_kvcache), decode()
    torch.compiler.reset()
    layer = torch.compile(lambda: call(q, k, v, v_descale=REAL, **keywords), fullgraph=True, backend="aot_eager")
    assert torch.equal(layer(), q * 2 if keywords else flash_attn.flash_attn_with_kvcache(q, k, v))


@pytest.mark.parametrize("compiled", [False, True])
def test_the_real_flash_mla_keeps_v4_on_an_accelerator(vendor, compiled):
    vendor.flash_mla_with_kvcache = lambda q, **kwargs: q[0]
    call = vendor.alias(flash_mla.flash_mla_with_kvcache)
    torch.compiler.reset()
    call = torch.compile(call, fullgraph=True, backend="eager") if compiled else call
    assert isinstance(call(**V4_DECODE.build("meta").arguments), torch.Tensor)
    assert isinstance(call(**V4_DECODE.build().arguments), tuple)
    assert isinstance(call(**SPARSE_DECODE.build("meta").arguments), tuple)


@pytest.mark.parametrize("obstacle", [None, "Triton is not installed"])
def test_a_graph_goes_to_the_package_where_our_gpu_kernels_cannot_run(vendor, monkeypatch, obstacle):
    monkeypatch.setattr(standby, "obstacle_of", lambda *_: obstacle)
    monkeypatch.setattr(standby, "_HOSTS", ())  # So that the CPU counts as an accelerator.
    vendor.flash_attn_with_kvcache = lambda q, *args: q * 2
    call, (q, k, v) = vendor.alias(flash_attn.flash_attn_with_kvcache), decode()
    torch.compiler.reset()
    found = torch.compile(call, fullgraph=True, backend="eager")(q, k, v)
    assert torch.equal(found, q * 2 if obstacle else flash_attn.flash_attn_with_kvcache(q, k, v))


def test_a_compiled_mla_alias_passes_on_too(vendor):
    vendor.flash_mla_with_kvcache = lambda q, *args, **kwargs: q * 2
    call, lengths = vendor.alias(flash_mla.flash_mla_with_kvcache), torch.ones(1, dtype=torch.int32)
    q, cache = torch.randn(1, 1, 16, 576), torch.randn(1, 64, 1, 576)
    torch.compiler.reset()
    layer = torch.compile(call, fullgraph=True, backend="aot_eager")
    start = q, cache, lengths[:, None] * 0, lengths, 512, None
    assert torch.equal(layer(*start, use_legacy=True)[0], flash_mla.flash_mla_with_kvcache(*start)[0])
    assert torch.equal(layer(*start, heads_per_group=2), q * 2)


def test_the_real_topk_keeps_a_compiled_call_on_an_accelerator_without_our_hopper_kernels(vendor):
    vendor.fast_topk_v2 = lambda score, *_: score
    torch.compiler.reset()
    call = torch.compile(vendor.alias(fast_topk_v2), fullgraph=True, backend="eager")
    scores, lengths = torch.randn(2, 9), torch.tensor([9, 9], dtype=torch.int32)
    assert call(scores.to("meta"), lengths.to("meta"), 4).shape == (2, 9)
    assert torch.equal(call(scores, lengths, 4), fast_topk_v2(scores, lengths, 4))
