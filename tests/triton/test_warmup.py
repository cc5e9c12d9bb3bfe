"""A signature has few compiled variants, and after `warmup` no batch size or length asks for another."""

import functools
import itertools
from dataclasses import replace

import pytest
import torch

import attn_hal
from attn_hal.conformance import Attention, Logits, Sparse, Topk
from attn_hal.conformance.attention import MLA, VARLEN
from attn_hal.conformance.cases import V4_DECODE
from attn_hal.warming import warm

pytest.importorskip("triton", minversion="3.4")

from attn_hal.fallbacks.triton import append, gather, indexer, merge, program, variants

FP8 = torch.float8_e4m3fn
# Head counts that no other test uses, so that nothing is compiled yet.
GQA = Attention(heads=14, kv_heads=2, dim=64)
LATENT = Attention(MLA, heads=14, kv_heads=1, dim=576, dim_v=512, page_size=64, packed_q=False)
PREFILL = replace(GQA, function=VARLEN, page_size=None, lengths="implied")
LAYERS = {
    "plain": (dict(kv_heads=2, head_size=64, page_size=16), [GQA, PREFILL]),
    "window-fp8": (
        dict(kv_heads=2, head_size=64, page_size=16, kv_dtype=FP8, window_size=(99, 0)),
        [replace(GQA, window=(99, 0), cache_dtype=FP8, descales=descales) for descales in ("", "kv")],
    ),
    "mla": (dict(head_size=576, page_size=64, sparse=True), [LATENT]),
}


@pytest.fixture
def asked_for(monkeypatch):
    """The programs that the planners load. Only the planning matters here, so none is launched."""
    programs = set()

    def load(wanted, target, cluster=1):
        programs.add(wanted)
        return replace(program.load_program(wanted, target), launch=program.CallLaunch(wanted, lambda *arguments: None))

    for module in (append, gather, indexer, merge, variants):
        monkeypatch.setattr(module, "load_program", load)
    return programs


def _batches(spec):
    for batch, q_len, k_len in itertools.product((1, 2, 16), (1, 2, 16, 130), (130, 1100)):
        if batch * max(q_len, k_len // 8) <= 300:
            yield replace(spec, q_lens=(q_len,) * batch, k_lens=(k_len,) * batch)


@pytest.mark.parametrize(
    ("layer", "device"), [*((layer, "cpu") for layer in LAYERS), pytest.param("plain", "cuda", marks=pytest.mark.gpu)]
)
def test_nothing_compiles_after_warmup(layer, device, asked_for):
    shapes, specs = LAYERS[layer]
    calls = [batch for spec in specs for batch in _batches(spec)]
    if shapes.get("sparse"):
        calls += [Sparse(prefill, batch, heads=14) for prefill in (False, True) for batch in (1, 9)]
    with attn_hal.use("triton"):
        attn_hal.warmup(heads=14, device=device, **shapes)
        warmed = set(asked_for)
        for spec in calls:
            spec.build(device).run()
    assert warmed
    assert asked_for == warmed


def test_nothing_of_a_sparse_model_compiles_after_warmup(asked_for):
    specs = [Logits(heads=14), Logits(heads=14, later_spelling=True), Topk(page_size=3), Topk(offsets=True, k=7)]
    specs += [Logits(heads=14, page_size=64, queries=queries) for queries in (1, 2, 3, 9)]
    for batch, extra, lengths in itertools.product((1, 9), (None, 300), (False, True)):
        specs.append(replace(V4_DECODE, heads=14, batch=batch, extra_topk=extra, topk_length=lengths))
    with attn_hal.use("triton"):
        attn_hal.warmup(heads=14, head_size=512, page_size=64, kv_format="V4", index_heads=14, device="cpu")
        warmed = set(asked_for)
        for spec in specs:
            spec.build().run()
    assert asked_for == warmed


def test_a_signature_has_at_most_8_variants(asked_for):
    with attn_hal.use("triton"):
        for spec in _batches(replace(GQA, heads=10)):
            replace(spec, new_lens=spec.q_lens, packed_new=True).build().run()
    assert 4 <= len(asked_for) <= 8


@pytest.mark.parametrize(
    ("shapes", "error", "named"),
    [
        (dict(heads=0, head_size=64), ValueError, "heads"),
        (dict(heads=8, head_size=64.0), TypeError, "head_size"),
        (dict(heads=8, head_size=128, mla=True), ValueError, "head_size_v"),
        (dict(heads=8, kv_heads=3, head_size=64), ValueError, "heads"),
        (dict(heads=8, head_size=64, window=(3, 0)), TypeError, "window"),
    ],
)
def test_bad_shapes_are_named(shapes, error, named):
    with pytest.raises(error, match=named):
        attn_hal.warmup(**shapes)


def test_warm_takes_calls_and_passes_over_one_that_nobody_serves(asked_for):
    specs = [replace(GQA, heads=18), replace(GQA, dtype=torch.float32)]
    calls = [functools.partial(call.callable, **call.arguments) for call in (spec.build() for spec in specs)]
    with attn_hal.use("torch", "triton"):
        warm(calls)
    assert not asked_for
    with attn_hal.use("triton"):
        warm(calls)
        warmed = set(asked_for)
        for spec in _batches(specs[0]):
            spec.build().run()
    assert warmed and asked_for == warmed
