"""One call for each kind of kernel, long enough to be split, and a check that repeating it changes no bit."""

from dataclasses import replace

import pytest
import torch

import attn_hal
from attn_hal.conformance import Logits, Merge, Topk, verify
from attn_hal.conformance.cases import (
    ABSORBED,
    APPEND,
    DECODE,
    EXTEND,
    LATENT,
    PREFILL,
    SPARSE_DECODE,
    SPARSE_PREFILL,
    V4_DECODE,
)
from attn_hal.conformance.oracle import as_bits

_LONG = (2500, 1, 700)
ONE_CALL_PER_KERNEL = {
    "decode": replace(DECODE, k_lens=_LONG),
    "decode-fp8": replace(DECODE, k_lens=_LONG, dim=128, cache_dtype=torch.float8_e4m3fn, descales="kv"),
    "unaligned": replace(EXTEND, k_lens=_LONG, layout="unaligned"),
    "extend": replace(EXTEND, k_lens=_LONG),
    "prefill": replace(PREFILL, q_lens=(400, 1, 130), k_lens=(400, 1, 130), dim=128),
    "append": replace(APPEND, k_lens=_LONG, rotary_dim=64),
    "qv": replace(ABSORBED, k_lens=_LONG),
    "mla": replace(LATENT, k_lens=_LONG),
    "mla-128-heads": replace(LATENT, k_lens=(700, 1, 64), heads=128),
    "mla-fp8": replace(LATENT, k_lens=_LONG, cache_dtype=torch.float8_e4m3fn),
    "sparse-decode": SPARSE_DECODE,
    "sparse-prefill": SPARSE_PREFILL,
    "v4-decode": V4_DECODE,
    "logits": Logits(page_size=64, lengths=_LONG, clean=True),
    "topk": Topk(_LONG, k=512, scores="ties", page_size=64),
    "merge": Merge(),
}


def served(call):
    """The call. The test is skipped if a vendor's provider refuses it, and fails if ours does."""
    explanation = attn_hal.explain(call.callable, **call.arguments)
    if explanation.provider is None:
        assert "triton" not in explanation.refusals, explanation
        pytest.skip(f"refused: {explanation.refusals}")
    return call


def assert_same_bits(results, expected, context=""):
    for index, (result, right) in enumerate(zip(results, expected, strict=True)):
        assert result.shape == right.shape
        differing = int((as_bits(result) != as_bits(right)).sum())
        assert not differing, f"{differing} of {result.numel()} values of result {index} differ: {context}"


def assert_repeats(call, times):
    """The count stays on the device, so that the calls run back to back as they do in an engine."""
    first, differing = verify(call), 0
    for _ in range(times):
        same = [(as_bits(result) == as_bits(right)).all() for result, right in zip(call.run(), first, strict=True)]
        differing = differing + ~torch.stack(same).all()
    assert not differing, f"{int(differing)} of {times} repeats differ from the first"
