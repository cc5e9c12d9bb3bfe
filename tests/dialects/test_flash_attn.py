"""FlashAttention 2's and 3's functions: results, conventions and gradients."""

import inspect
import math

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import attn_hal
from attn_hal import UnsupportedError
from attn_hal import flash_attn_2 as fa2
from attn_hal import flash_attn_3 as fa3
from attn_hal.dialects.flash_attn_2 import _wrapped_flash_attn_backward, _wrapped_flash_attn_forward
from attn_hal.fallbacks.reference import backward
from tests.adapters.stand_ins import flash_attn as stand_ins
from tests.adapters.stand_ins import module, package
from tests.dialects.plain import assert_same, offsets, plain, plain_varlen, randn

SLOPES = torch.tensor([0.5, 0.25, 0.01, 0.0])
MASKS = [
    {},
    {"causal": True},
    {"window_size": (40, 7), "softmax_scale": 0.4},
    {"causal": True, "window_size": (5, -1), "softcap": 1.5},
]
_TAIL = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
_DESCALES = "q_descale=None, k_descale=None, v_descale=None"
_MASK = "window_size=(-1, -1), attention_chunk=0, softcap=0.0"
_MID = (
    f"softmax_scale=None, causal=False, qv=None, {_DESCALES}, {_MASK}, num_splits=1, pack_gqa=None, "
    "deterministic=False, sm_margin=0, return_attn_probs=False"
)
_LENGTHS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
# As in flash-attention 2.8.4.
SIGNATURES = {
    fa2.flash_attn_func: f"q, k, v, {_TAIL}",
    fa2.flash_attn_qkvpacked_func: f"qkv, {_TAIL}",
    fa2.flash_attn_kvpacked_func: f"q, kv, {_TAIL}",
    fa2.flash_attn_varlen_func: f"q, k, v, {_LENGTHS}, {_TAIL}, block_table=None",
    fa2.flash_attn_varlen_qkvpacked_func: f"qkv, cu_seqlens, max_seqlen, {_TAIL}",
    fa2.flash_attn_varlen_kvpacked_func: f"q, kv, {_LENGTHS}, {_TAIL}",
    fa3.flash_attn_func: f"q, k, v, {_MID}",
    fa3.flash_attn_varlen_func: f"q, k, v, {_LENGTHS}, seqused_q=None, seqused_k=None, {_MID}",
    fa3.flash_attn_qkvpacked_func: f"qkv, softmax_scale=None, causal=False, {_DESCALES}, {_MASK}, "
    "deterministic=False, num_heads_q=None, sm_margin=0, return_attn_probs=False",
}


def _spelling(function):
    parameters = inspect.signature(function).parameters.values()
    return ", ".join(str(each.replace(annotation=each.empty)) for each in parameters)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(backward, "block_elements", lambda device: 1)


def test_signatures():
    assert {function: _spelling(function) for function in SIGNATURES} == SIGNATURES
    assert _spelling(fa2.flash_attn_with_kvcache) == _spelling(stand_ins.version_2().flash_attn_with_kvcache)
    assert _spelling(fa3.flash_attn_with_kvcache) == _spelling(stand_ins.flash_attn_with_kvcache)


@pytest.mark.parametrize("options", [*MASKS, {"alibi_slopes": SLOPES}, {"alibi_slopes": SLOPES, "softcap": 2.0}])
@pytest.mark.parametrize(("queries", "keys"), [(70, 70), (3, 100), (75, 40)])
def test_batched(options, queries, keys):
    inputs = randn((2, queries, 4, 12), (2, keys, 2, 12), (2, keys, 2, 12))
    out, lse, mask = fa2.flash_attn_func(*inputs, return_attn_probs=True, **options)
    expected, expected_lse = plain(*inputs, **options)
    assert_same(out, expected, inputs)
    assert_same(lse.nan_to_num(posinf=0), expected_lse.nan_to_num(neginf=0), inputs[:2])
    assert torch.equal(lse == math.inf, expected_lse == -math.inf) and mask.numel() == 0


@pytest.mark.parametrize("options", [*MASKS, {"causal": True, "alibi_slopes": torch.rand(4, 4)}])
def test_varlen(options):
    q_lens, k_lens = [50, 0, 9, 4], [50, 3, 70, 0]
    inputs = randn((63, 4, 16), (123, 1, 16), (123, 1, 16))
    out = fa2.flash_attn_varlen_func(*inputs, offsets(q_lens), offsets(k_lens), 50, 70, **options)
    assert_same(out, plain_varlen(*inputs, q_lens, k_lens, **options)[0], inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits_are_as_near_as_sdpa(fast_target, dtype):
    inputs = randn(*[(1, 90, 2, 64)] * 3, dtype=dtype)
    placed = [each.to(fast_target.device) for each in inputs]
    sdpa = torch.nn.functional.scaled_dot_product_attention(*(each.transpose(1, 2) for each in inputs), is_causal=True)
    outs = plain(*inputs, causal=True)[0], fa2.flash_attn_func(*placed, causal=True).cpu(), sdpa.transpose(1, 2)
    exact, ours, theirs = (torch.stack(torch.autograd.grad(out.square().sum(), inputs)).double() for out in outs)
    assert (ours - exact).norm() < 2 * (theirs - exact).norm()


def test_packed_forms():
    (qkv, q), cuts = randn((2, 9, 3, 4, 8), (2, 9, 4, 8)), offsets([9, 9])
    whole, mixed = plain(*qkv.unbind(2), causal=True)[0], plain(q, qkv[:, :, 1], qkv[:, :, 2], causal=True)[0]
    assert_same(fa2.flash_attn_qkvpacked_func(qkv, 0.0, None, True), whole, [qkv])
    assert_same(fa3.flash_attn_qkvpacked_func(qkv, None, True), whole, [qkv])
    assert_same(fa2.flash_attn_kvpacked_func(q, qkv[:, :, 1:], causal=True), mixed, [q, qkv])
    flat = qkv.flatten(0, 1)
    assert_same(fa2.flash_attn_varlen_qkvpacked_func(flat, cuts, 9, causal=True), whole.flatten(0, 1), [qkv])
    out = fa2.flash_attn_varlen_kvpacked_func(q.flatten(0, 1), flat[:, 1:], cuts, cuts, 9, 9, causal=True)
    assert_same(out, mixed.flatten(0, 1), [q, qkv])
    heads = qkv.flatten(2, 3)
    assert_same(fa3.flash_attn_qkvpacked_func(heads, num_heads_q=8), plain(*heads.split([8, 2, 2], 2))[0], [qkv])
    with pytest.raises(ValueError, match=r"kv has shape \(2, 9, 3, 4, 8\)"):
        fa2.flash_attn_kvpacked_func(q, qkv)
    with pytest.raises(ValueError, match="num_heads_q is 7"):
        fa3.flash_attn_qkvpacked_func(heads, num_heads_q=7)


def test_causal_alibi_has_fa2s_lse():
    """Its kernel adds slope × j to each score."""
    q, k, v = (each.detach() for each in randn((2, 3, 4, 8), (2, 10, 4, 8), (2, 10, 4, 8)))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * 8**-0.5 + SLOPES[:, None, None] * torch.arange(10)
    expected = scores.masked_fill(torch.ones(3, 10).triu(8) > 0, -math.inf).logsumexp(-1)
    options = {"causal": True, "alibi_slopes": SLOPES}
    assert_same(fa2.flash_attn_func(q, k, v, return_attn_probs=True, **options)[1], expected)
    flat = *(each.flatten(0, 1) for each in (q, k, v)), offsets([3, 3]), offsets([10, 10]), 3, 10
    assert_same(fa2.flash_attn_varlen_func(*flat, return_attn_probs=True, **options)[1], torch.cat([*expected], 1))
    caches = [torch.cat([each[:, :7], torch.zeros(2, 9, 4, 8)], 1) for each in (k, v)]
    new = k[:, 7:], v[:, 7:]
    _, lse = fa2.flash_attn_with_kvcache(q, *caches, *new, cache_seqlens=7, return_softmax_lse=True, **options)
    assert_same(lse, expected)


def test_fa3_qv_and_chunks():
    inputs = randn((2, 50, 4, 8), (2, 60, 2, 8), (2, 60, 2, 24), (2, 50, 4, 24))
    out, lse = fa3.flash_attn_func(*inputs[:3], None, True, inputs[3], attention_chunk=16, return_attn_probs=True)
    expected, expected_lse = plain(*inputs[:3], causal=True, qv=inputs[3], attention_chunk=16)
    assert_same(out, expected, inputs)
    assert_same(lse, expected_lse)


def test_fa3_unused_rows_get_no_gradient():
    q, k, v = inputs = randn((20, 2, 8), (20, 2, 8), (20, 2, 8))
    used, rows = torch.tensor([4, 7], dtype=torch.int32), [*range(4), *range(10, 17)]
    out = fa3.flash_attn_varlen_func(q, k, v, offsets([10, 10]), offsets([10, 10]), 10, 10, used, used)
    assert_same(out[rows], plain_varlen(q[rows], k[rows], v[rows], [4, 7], [4, 7])[0], inputs)


def test_fa3_reads_descales_only_for_fp8():
    q, k, v = (each.detach().to(torch.float8_e4m3fn) for each in randn(*[(1, 9, 2, 16)] * 3))
    two = torch.full((1, 2), 2.0)
    assert_same(fa3.flash_attn_func(q, k, v, v_descale=two), 2 * plain(q, k, v)[0], tolerance=2e-2)
    assert_same(fa3.flash_attn_func(q.float(), k.float(), v.float(), v_descale=two), plain(q, k, v)[0])


def test_fa3_cache_and_combine():
    q, k, v = (each.detach() for each in randn((2, 3, 4, 8), (2, 10, 2, 8), (2, 10, 2, 8)))
    spans = slice(6), slice(6, 10), slice(0)
    parts = [fa3.flash_attn_with_kvcache(q, k[:, span], v[:, span], return_softmax_lse=True) for span in spans]
    outs, lses, _, _ = (torch.stack(each) for each in zip(*parts, strict=True))
    outs[2] = math.nan
    out, lse = fa3.flash_attn_combine(outs, lses.mT)
    assert_same(out, plain(q, k, v)[0])
    assert_same(lse.mT, plain(q, k, v)[1])


def test_ring_attention_from_the_private_ops():
    q, k, v = inputs = randn((1, 8, 2, 8), (1, 12, 2, 8), (1, 12, 2, 8))
    options, halves = (0.0, 0.3, False, -1, -1, 0.0, None), (slice(5), slice(5, 12))
    results = [_wrapped_flash_attn_forward(q, k[:, half], v[:, half], *options, False) for half in halves]
    outs, lses, _, _ = (torch.stack(each) for each in zip(*results, strict=True))
    out, lse = fa3.flash_attn_combine(outs, lses.mT)
    dq, dk, dv = torch.empty(2, *q.shape), torch.empty(k.shape), torch.empty(v.shape)
    for part, half in zip(dq, halves, strict=True):
        tensors = out, q, k[:, half], v[:, half], out, lse.mT, part, dk[:, half], dv[:, half]
        _wrapped_flash_attn_backward(*tensors, *options, False)
    expected = torch.autograd.grad(plain(q, k, v, softmax_scale=0.3)[0], inputs, out.double())
    torch.testing.assert_close((dq.sum(0), dk, dv), expected)


def test_what_has_no_gradient_runs_forward_and_says_so_going_backward():
    q, k, v = randn((1, 1, 2, 8), (1, 16, 2, 8), (1, 16, 2, 8))
    paged = q[0], k, v, offsets([1]), offsets([16]), 1, 16
    outs = {
        "flash_attn_with_kvcache": fa2.flash_attn_with_kvcache(q, k, v),
        "block_table": fa2.flash_attn_varlen_func(*paged, block_table=torch.zeros(1, 1, dtype=torch.int32))[None],
        "alibi_slopes": fa2.flash_attn_func(q, k, v, alibi_slopes=torch.zeros(2, requires_grad=True)),
    }
    for name, out in outs.items():
        assert_same(out, plain(q, k, v)[0])
        with pytest.raises(UnsupportedError, match=name):
            out.sum().backward()
    with pytest.raises(UnsupportedError, match="create_graph"):
        torch.autograd.grad(fa2.flash_attn_func(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(UnsupportedError, match=r"dropout_p is 0\.1"):
        fa2.flash_attn_func(q, k, v, 0.1)


def test_the_backward_pass_holds_no_whole_score_matrix(monkeypatch):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.elements = max(self.elements, getattr(result, "numel", int)())
            return result

    monkeypatch.undo()
    q, lse = torch.zeros(1, 3000, 1, 8), torch.zeros(1, 1, 3000)
    with Largest() as largest:
        backward.gradients(attn_hal.hal.ops.Request(q, q, q, causal=True), q, lse, q, None)
    assert 0 < largest.elements <= 2**20


def test_compiled_in_one_graph():
    def attend(q, k, v, cuts):
        return fa2.flash_attn_varlen_func(q, k, v, cuts, cuts, 9, 9, causal=True) * 2

    inputs = randn((14, 4, 8), (14, 2, 8), (14, 2, 8))
    out = torch.compile(attend, fullgraph=True, backend="aot_eager")(*inputs, offsets([5, 9]))
    assert_same(out, 2 * plain_varlen(*inputs, [5, 9], [5, 9], causal=True)[0], inputs)


@pytest.mark.parametrize(("number", "whole"), [(float, int), (np.float64, np.int64)])
def test_compiled_gradients_follow_options_that_change(number, whole):
    def attend(q, k, v, scale, left, softcap):
        return fa2.flash_attn_func(q, k, v, softmax_scale=scale, window_size=(left, 0), softcap=softcap)

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    inputs = randn((1, 9, 4, 8), (1, 9, 2, 8), (1, 9, 2, 8))
    for scale, left, softcap in [(0.5, 2, 0.0), (0.3, 4, 1.5), (0.7, 3, 2.5)]:
        out = compiled(*inputs, number(scale), whole(left), number(softcap))
        expected = attend(*inputs, scale, left, softcap)
        torch.testing.assert_close(out, expected)
        torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), inputs) for each in (out, expected)))


def test_a_real_build_gets_gradients_and_dropout(process):
    def flash_attn_func(*arguments):
        return "real", arguments[3]

    second = stand_ins.version_2()
    modules = [*package(second, module("flash_attn.flash_attn_interface", flash_attn_func)), stand_ins.version_3()]
    modules[-1].flash_attn_func = flash_attn_func
    process.on("h100")
    process.imports(modules)
    q, wide = randn((1, 4, 2, 8), dtype=torch.bfloat16)[0], randn((1, 4, 2, 8))[0]
    assert fa2.flash_attn_func(q, q, q) == ("real", 0.0)
    assert fa2.flash_attn_func(*[q.detach()] * 3, 0.1) == ("real", 0.1)
    assert fa3.flash_attn_func(q, q, q, 0.5) == ("real", 0.5)
    with attn_hal.use("native", "flash_attn"):
        assert fa2.flash_attn_func(wide, wide, wide).grad_fn and fa3.flash_attn_func(q, q, q, qv=q).grad_fn
    with attn_hal.use("native"):
        assert fa2.flash_attn_func(q, q, q).grad_fn
