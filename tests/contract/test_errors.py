"""Calls that are wrong as a whole, or past a limit. tests/safety/test_generated.py spoils single arguments."""

from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode

import attn_hal
from attn_hal.conformance import verify
from attn_hal.conformance.cases import APPEND, DECODE, DENSE, LATENT, PREFIXED, SPARSE_DECODE
from attn_hal.conformance.judge import require_unchanged

PAGED_APPEND = replace(APPEND, page_size=16)
ROTARY = replace(APPEND, rotary_dim=64)
SHARING = replace(DECODE, k_lens=(5, 9, 2))
# What the message must say, the good call, and what to change in its arguments.
MALFORMED = [
    ("k_cache has 2 heads, expected a divisor of the 3", DECODE, lambda a: {"q": a["q"][:, :3]}),
    (r"k_cache has shape .* to match q", DECODE, lambda a: {"q": a["q"][..., :32]}),
    ("k_cache has dtype torch.bfloat16, expected torch.float16", DECODE, lambda a: {"q": a["q"].half()}),
    ("cache_seqlens has dtype torch.int64", DECODE, lambda a: {"cache_seqlens": a["cache_seqlens"].long()}),
    ("q has shape .* when cu_seqlens_q is None", DECODE, lambda a: {"cu_seqlens_q": None}),
    ("q is None", DECODE, lambda a: {"q": None}),
    ("q is a FakeTensor", DECODE, lambda a: {"q": FakeTensorMode().from_tensor(a["q"])}),
    ("q is lazily negated", DECODE, lambda a: {"q": torch._neg_view(a["q"])}),
    # With one tensor given twice, repeated calls are recognised without torch's guards.
    ("q is a FakeTensor", SHARING, lambda a: {"q": FakeTensorMode().from_tensor(a["q"])}),
    ("q is lazily negated", SHARING, lambda a: {"q": torch._neg_view(a["q"])}),
    ("qv is None", DECODE, lambda a: {"only_qv": True}),
    ("out has dtype", DECODE, lambda a: {"out": a["q"].float()}),
    ("out has strides", DECODE, lambda a: {"out": a["q"][:1].expand(3, -1, -1)}),
    ("k_descale has shape", DECODE, lambda a: {"k_descale": torch.ones(2, 3)}),
    ("^v is None", APPEND, lambda a: {"v": None}),
    ("^k is None", APPEND, lambda a: {"k": None}),
    ("cache_seqlens is None", APPEND, lambda a: {"cache_seqlens": None}),
    ("cache_seqlens is 154", APPEND, lambda a: {"cache_seqlens": 154}),
    (r"cache_seqlens\[0\] is 154", APPEND, lambda a: {"cache_seqlens": torch.full((3,), 154, dtype=torch.int32)}),
    ("cache_seqlens", PAGED_APPEND, lambda a: {"page_table": a["page_table"][:, :1]}),
    ("cache_seqlens", PAGED_APPEND, lambda a: {"cache_seqlens": 10**4}),
    ("k_cache has strides", APPEND, lambda a: {"k_cache": a["k_cache"][:1].expand(3, -1, -1, -1)}),
    ("rotary_sin is None", ROTARY, lambda a: {"rotary_sin": None}),
    ("rotary_cos was given", ROTARY, lambda a: {"k": None, "v": None}),
    ("rotary_cos", ROTARY, lambda a: {name: a[name][:-1] for name in ("rotary_cos", "rotary_sin")}),
    ("rotary_cos has shape", ROTARY, lambda a: {name: a[name].repeat(1, 2) for name in ("rotary_cos", "rotary_sin")}),
    ("cu_seqlens_k", PREFIXED, lambda a: {"k": a["k"][:-1], "v": a["v"][:-1]}),
    ("block_table is None", LATENT, lambda a: {"block_table": None}),
    ("topk_length was given", LATENT, lambda a: {"topk_length": a["cache_seqlens"]}),
    ("head_dim_v is 256, expected 512", SPARSE_DECODE, lambda a: {"head_dim_v": 256}),
]


@pytest.mark.parametrize(("message", "spec", "changes"), MALFORMED, ids=[str(n) for n in range(len(MALFORMED))])
@pytest.mark.parametrize("provider", ["torch", "native"])
def test_malformed(message, spec, changes, provider):
    good = spec.build()
    if spec is SHARING:
        good = good.replace(v_cache=good.arguments["k_cache"])
    bad = good.replace(**changes(good.arguments))
    watched = bad.replace(q=good.arguments["q"])  # A spoiled q may have no memory to compare.
    before = watched.clone()
    with attn_hal.use(provider, "torch"):
        (
            good if spec is SHARING else good.clone()
        ).run()  # What is remembered of a good call must not let a bad one through.
        with pytest.raises((ValueError, TypeError), match=message):
            bad.run()
    require_unchanged(watched, before)


def stretched(tensor, axis, size):
    return tensor.narrow(axis, 0, 1).expand(*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])


PAST_LIMITS = {
    "sequences": (replace(DENSE, k_lens=(5,) * 3, lengths="int"), ("q", "k_cache", "v_cache"), 0, 2**24 + 1),
    "rows": (DECODE, ("q",), 0, 2**29),
    "tokens in a row": (DENSE, ("k_cache", "v_cache"), 1, 2**30),
    "pages": (DECODE, ("k_cache", "v_cache"), 0, 2**31),
    "tokens": (PREFIXED, ("k", "v"), 0, 2**31),
}


@pytest.mark.parametrize("what", PAST_LIMITS)
def test_past_a_limit_the_refusal_is_immediate(what, target):
    spec, names, axis, size = PAST_LIMITS[what]
    call = spec.build(target.device)
    with pytest.raises(attn_hal.UnsupportedError, match=f"^{names[0]} has [0-9,]+ {what}.* the limit is"):
        call.replace(**{name: stretched(call.arguments[name], axis, size) for name in names}).run()


def test_the_largest_head_sizes(own_target):
    largest = replace(DECODE, dim=1024, dim_v=512)
    verify(largest.build(own_target.device))
    larger = replace(largest, dim=2056, dim_v=1030).build(own_target.device)
    if own_target.provider != "triton":
        verify(larger)
        return
    with pytest.raises(attn_hal.UnsupportedError, match="head sizes up to 1024"):
        larger.run()
