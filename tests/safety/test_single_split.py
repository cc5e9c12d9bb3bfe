"""With num_splits=1, flash_attn_with_kvcache gives a row the same bits in any batch and at any stage."""

import pytest
import torch

import attn_hal
from attn_hal.flash_attn import flash_attn_with_kvcache
from tests.safety.kernels import assert_same_bits

KEYS, QUERIES = 2300, 40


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
