"""With num_splits=1, flash_attn_with_kvcache gives a row the same bits in any batch and at any stage."""

from dataclasses import replace
from itertools import accumulate

import pytest
import torch

import attn_hal
from attn_hal.conformance import verify
from attn_hal.conformance.cases import ABSORBED, DECODE
from attn_hal.conformance.oracle import as_bits
from attn_hal.flash_attn import flash_attn_with_kvcache
from tests.safety.kernels import assert_same_bits

KEYS, QUERIES = 2300, 40
# The first sequence's queries lie on both sides of key 2,048, and the second is a whole prefill.
_LENGTHS = {"q_lens": (150, 70, 1), "k_lens": (2150, 70, 900), "num_splits": 1}
_PAGED = replace(DECODE, **_LENGTHS, heads=8, dim=128)
LAYERS = {
    "bf16": _PAGED,
    "fp16-odd-sizes": replace(_PAGED, dtype=torch.float16, heads=6, dim=72, page_size=3),
    "window-sinks": replace(_PAGED, window=(1101, 0), sinks=torch.float32, freed_pages=True, dim=64),
    "chunk-softcap": replace(_PAGED, chunk=700, softcap=5.0, page_size=1),
    "peaked": replace(_PAGED, scale=1.0),
    "fp8-cache": replace(_PAGED, cache_dtype=torch.float8_e4m3fn, descales="kv"),
    "fp8": replace(_PAGED, dtype=torch.float8_e4m3fn, descales="qkv"),
    "qv": replace(ABSORBED, **_LENGTHS, heads=4),
}
# Each is a batch of (sequence, first query, end): decodes, verifies and extends of what the whole call computes.
_BATCHES = (
    [(0, 0, 150)],
    [(0, 149, 150)],
    [(0, 47, 48), (0, 48, 49), (1, 0, 1), (1, 69, 70), (2, 0, 1)],
    [(0, 46, 50), (1, 30, 34)],
    [(2, 0, 1), (1, 17, 70), (0, 5, 18), (0, 99, 100), (0, 33, 150)],
    [(1, 64, 65)] * 140 + [(0, 3, 4)],
)


def assert_same_at_any_stage(spec, device, set_threads):
    call = spec.build(device)
    given, (out, lse) = call.arguments, verify(call)
    starts, ints = given["cu_seqlens_q"].tolist(), given["cu_seqlens_q"].new_tensor
    for threads, batch in zip((1, 9, 2, 16, 3, 4), _BATCHES, strict=True):
        set_threads(threads)
        order, counts = [b for b, _, _ in batch], [end - first for _, first, end in batch]
        rows = [starts[b] + query for b, first, end in batch for query in range(first, end)]
        by_sequence = ("page_table", "q_descale", "k_descale", "v_descale")
        part = call.replace(
            **{name: given[name][order] for name in by_sequence if name in given},
            **{name: as_bits(given[name])[rows].view(spec.dtype) for name in ("q", "qv") if name in given},
            cu_seqlens_q=ints([0, *accumulate(counts)]),
            cache_seqlens=ints([spec.k_lens[b] - spec.q_lens[b] + end for b, _, end in batch]),
            max_seqlen_q=max(counts),
        )
        assert_same_bits(part.run(), (out[rows], lse[:, rows]), f"{batch[:5]} on {threads} threads")


@pytest.mark.parametrize("spec", LAYERS.values(), ids=LAYERS)
def test_a_cached_prefix_and_the_batch_change_nothing(spec, fast_target, set_threads):
    if fast_target.provider == "torch":
        pytest.skip("torch takes a row at a time, and has the smaller test below")
    assert_same_at_any_stage(spec, fast_target.device, set_threads)


@pytest.mark.parametrize("window", [(-1, -1), (700, 0)], ids=["causal", "window"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_decoded_extended_or_prefilled_in_any_batch(dtype, window):
    generator = torch.Generator().manual_seed(0)
    q = torch.randn(3, QUERIES, 4, 64, generator=generator).to(dtype)
    k, v = torch.randn(2, 3, KEYS, 2, 64, generator=generator).to(dtype)

    def rows(batch, start, stop):
        results = flash_attn_with_kvcache(
            q[:batch, start:stop], k[:batch], v[:batch], cache_seqlens=KEYS - QUERIES + stop, causal=True,
            window_size=window, num_splits=1, return_softmax_lse=True,
        )  # fmt: skip
        return results[0][0], results[1][0].T

    with attn_hal.use("torch"):
        whole = rows(3, 0, QUERIES)
        for batch, start, stop in ((1, 0, QUERIES), (1, 7, 8), (3, 39, 40), (2, 5, 22)):
            assert_same_bits(rows(batch, start, stop), [result[start:stop] for result in whole], (batch, start, stop))
