"""What protects the caller holds on a first call and on a repeated one, in C++ and in Python."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import attn_hal
from attn_hal.conformance import Merge, compare, verify
from attn_hal.conformance.cases import APPEND, DECODE, DENSE, LATENT, PREFILL
from attn_hal.flash_attn import flash_attn_with_kvcache
from attn_hal.hal import live_check as live_check_module
from attn_hal.hal.fastpath import table
from attn_hal.hal.policy import Policy, current, in_force
from tests.safety.kernels import assert_same_bits

TINY = replace(DECODE, k_lens=(5, 9, 2))
SQUARE = replace(PREFILL, heads=2, kv_heads=2, q_lens=(150, 40), k_lens=(150, 40))


@pytest.fixture(params=["first", "repeated", "repeated-in-python"])
def after(request, fast_target, monkeypatch):
    """Takes a good call and, unless the bad one is to be the first of its geometry, runs it."""
    if request.param == "repeated-in-python":
        monkeypatch.setattr(table, "extension", lambda: None)
    with in_force(Policy(current.get().names)):
        yield lambda call: None if request.param == "first" else call.run()


def _in_fake_mode(run, q):
    with FakeTensorMode(allow_non_fake_inputs=True):
        run(q)


TRACERS = {
    "torch.jit.trace": torch.jit.trace,
    "make_fx": lambda run, q: make_fx(run)(q),
    "make_fx before dispatch": lambda run, q: make_fx(run, pre_dispatch=True)(q),
    "functionalize": lambda run, q: torch.func.functionalize(run)(q),
    "functionalize with captured inputs": lambda run, q: torch.func.functionalize(lambda: run(q))(),
    "FakeTensorMode": _in_fake_mode,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_that_would_miss_the_kernel_is_refused(tracer, after, fast_target):
    call = TINY.build(fast_target.device)
    after(call)
    with pytest.raises(attn_hal.UnsupportedError, match=f"^q is passed under {tracer.split()[0]}"):
        TRACERS[tracer](lambda q: call.replace(q=q).run(), call.arguments["q"])


def test_a_batched_tensor_is_named():
    call = TINY.build()
    with pytest.raises(TypeError, match=r"^q is .* expected a tensor that holds its own values"):
        torch.vmap(lambda q: call.replace(q=q).run())(call.arguments["q"][None])


@pytest.mark.parametrize("share", [0, 0.75])
@pytest.mark.parametrize("name", ["k_cache", "q", "cache_seqlens"])
def test_storage_that_was_freed_or_cut_is_named(name, share, after, fast_target):
    call = TINY.build(fast_target.device)
    tensor = torch.stack([call.arguments[name]] * 2)[1]  # A view with an offset has an address even so.
    call = call.replace(**{name: tensor})
    after(call)
    tensor.untyped_storage().resize_(int(share * tensor.untyped_storage().nbytes()))
    with pytest.raises(ValueError, match=f"^{name} has lost its memory"):
        call.run()


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_out_may_be_an_input(name, after, fast_target):
    call = SQUARE.build(fast_target.device)
    apart = call.replace(out=torch.empty_like(call.arguments[name]))
    after(apart)
    before = call.clone()
    results = call.replace(out=call.arguments[name]).run()
    assert results[0] is call.arguments[name]
    compare(before, results)


def test_out_may_lie_inside_q(after, fast_target):
    call = LATENT.build(fast_target.device)
    before, q = call.clone(), call.arguments["q"].contiguous()
    shape = (*q.shape[:-1], 512)
    after(call.replace(q=q, out=q.new_empty(shape)))
    compare(before, call.replace(q=q, out=q.flatten()[-np.prod(shape) :].view(shape)).run())


def test_appended_tokens_may_come_from_the_slots_that_they_replace(after, fast_target):
    call = replace(APPEND, k_lens=(5, 5, 5)).build(fast_target.device)
    arguments, new = call.arguments, call.arguments["k"].shape[1]
    caches = [arguments[name].normal_() for name in ("k_cache", "v_cache")]
    after(call.replace(k=caches[0].clone()[:, 4 : 4 + new], v=caches[1].clone()[:, 4 : 4 + new]).clone())
    crossed = call.replace(k=caches[1][:, 4 : 4 + new], v=caches[0][:, 4 : 4 + new])
    apart = call.replace(k=crossed.arguments["k"].clone(), v=crossed.arguments["v"].clone()).clone()
    assert_same_bits([*crossed.run(), *caches], [*apart.run(), apart.arguments["k_cache"], apart.arguments["v_cache"]])


def test_a_merge_may_write_over_a_shifted_input(after, fast_target):
    call = Merge().build(fast_target.device)
    v_a = call.arguments["v_a"]
    buffer = torch.cat([v_a, v_a[:1]])
    after(call.replace(v_a=buffer[:-1], v_merged=torch.empty_like(v_a)))
    compare(call, call.replace(v_a=buffer[:-1], v_merged=buffer[1:]).run())


@pytest.mark.parametrize(
    ("name", "value"),
    [("softcap", 1e38), ("softcap", 1e300), ("softcap", 1e-45), ("softmax_scale", 1e39), ("softmax_scale", -1e38)],
)
def test_a_number_that_float32_would_lose_is_named(name, value, after, fast_target):
    call = TINY.build(fast_target.device)
    after(call.replace(**{name: 1.0}))
    with pytest.raises(ValueError, match=f"^{name} is .*expected"):
        call.replace(**{name: value}).run()


@pytest.mark.parametrize("spec", [TINY, SQUARE], ids=["decode", "prefill"])
@pytest.mark.parametrize(
    "options",
    [{"softcap": 1e30}, {"softcap": 1e7}, {"softcap": 1e-18}, {"softmax_scale": 1e18, "softcap": 1e-18}],
    ids=str,
)
def test_the_most_extreme_softcaps_are_right(spec, options, fast_target):
    verify(spec.build(fast_target.device).replace(**options))


@pytest.mark.parametrize("queries", [1, 200])
@pytest.mark.parametrize("scale", [1e18, -1e18])
def test_the_largest_scale_picks_one_key(scale, queries, fast_target):
    q = torch.ones(1, queries, 2, 64, dtype=torch.bfloat16, device=fast_target.device)
    ramp = torch.arange(1, 201).to(q)[None, :, None, None].expand(-1, -1, 2, 64).contiguous()
    out = flash_attn_with_kvcache(q, ramp, ramp, softmax_scale=scale)
    assert torch.equal(out, torch.full_like(out, 200 if scale > 0 else 1))


def test_numpy_scalars_compile():
    call = replace(DENSE, k_lens=(7, 7, 7), lengths="int").build()
    q, k, v = (call.arguments[name] for name in ("q", "k_cache", "v_cache"))

    def layer(q, length, chunk):
        options = {"softmax_scale": 1 / np.sqrt(q.shape[-1] + 1), "max_seqlen_q": np.int64(3), "attention_chunk": chunk}
        mask = {"causal": np.True_, "window_size": torch.tensor([5, 2])}
        return flash_attn_with_kvcache(q, k, v, cache_seqlens=length, **options, **mask)

    whole = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for arguments in ((q, np.int64(7), np.int32(4)), (q, np.int64(5), np.int32(3))):
        assert torch.equal(whole(*arguments), layer(*arguments))


@pytest.mark.parametrize("strict", [False, True])
def test_a_length_from_a_dynamic_shape_exports(strict):
    class Layer(torch.nn.Module):
        def forward(self, q, k):
            return flash_attn_with_kvcache(q, k, k, cache_seqlens=k.shape[1] - 1, max_seqlen_k=k.shape[1])

    q, k, longer = torch.randn(2, 1, 4, 32), torch.randn(2, 9, 2, 32), torch.randn(2, 30, 2, 32)
    shapes = {"q": None, "k": {1: torch.export.Dim("keys", min=4, max=100)}}
    exported = torch.export.export(Layer(), (q, k), dynamic_shapes=shapes, strict=strict).module()
    assert torch.equal(exported(q, longer), Layer()(q, longer))


def test_the_check_that_a_graph_keeps_finds_a_table_that_was_copied(live_check, monkeypatch):
    """A CPU runs the assertion at once, where a graph would run it in each replay."""
    monkeypatch.setattr(live_check_module, "is_capturing", lambda device: True)
    call = replace(DECODE, page_size=16, k_lens=(5, 40, 2)).build()
    call.run()
    with pytest.raises(RuntimeError, match=r"ATTN_HAL_CHECK: cache_seqlens .* page_table"):
        call.replace(page_table=call.arguments["page_table"][:, :1].clone()).run()


_REDUCE_OVERHEAD = """
import torch
from attn_hal.flash_attn import flash_attn_with_kvcache

q, k = torch.randn(2, 1, 4, 64).bfloat16().cuda(), torch.randn(8, 16, 2, 64).bfloat16().cuda()
table, lengths = torch.arange(8).int().view(2, 4).cuda(), torch.ones(2).int().cuda()
layer = torch.compile(flash_attn_with_kvcache, mode="reduce-overhead", fullgraph=True)
for length in (1, 1, 1, 60):
    layer(q, k, k, page_table=table[:, :1], cache_seqlens=lengths.fill_(length))
    torch.cuda.synchronize()
    print("passed", length, flush=True)
"""


@pytest.mark.gpu
def test_the_check_finds_a_narrow_table_under_reduce_overhead(monkeypatch):
    monkeypatch.setenv("ATTN_HAL_CHECK", "1")
    monkeypatch.setenv("ATTN_HAL_PROVIDERS", "triton")
    ended = subprocess.run([sys.executable, "-c", _REDUCE_OVERHEAD], capture_output=True, text=True, check=False)
    assert ended.stdout.count("passed 1") == 3 and "passed 60" not in ended.stdout, ended.stderr
    assert "assert" in ended.stderr.lower()
