"""A trained model's q, k and v have outliers and sharp softmaxes that random values lack."""

import os

import pytest
import torch
from safetensors.torch import load_file

from attn_hal.conformance import Call, verify
from tests.models.record_layers import LAYERS, TOKENS, record_layers

PAGE = 4


@pytest.fixture(scope="module")
def recorded(request):
    path = os.environ.get("ATTN_HAL_TEST_LAYERS")
    return load_file(path) if path else record_layers(*request.getfixturevalue("smollm"))


def ints(values, like):
    return torch.tensor(values, dtype=torch.int32, device=like.device)


def prefill(q, k, v):
    offsets = ints([0, TOKENS], q)
    return Call("flash_attn_varlen_func", {"q": q, "k": k, "v": v, "cu_seqlens_q": offsets, "cu_seqlens_k": offsets})


def on_pages(q, k, v, queries, lengths):
    """Prefixes of the text, which share shuffled pages."""
    order = torch.randperm(TOKENS // PAGE, generator=torch.Generator().manual_seed(0)).to(q.device)
    arguments = {
        "q": torch.stack([q[length - queries : length] for length in lengths]),
        "k_cache": k.unflatten(0, (-1, PAGE))[order],
        "v_cache": v.unflatten(0, (-1, PAGE))[order],
        "page_table": order.argsort().int().repeat(len(lengths), 1),
        "cache_seqlens": ints(lengths, q),
    }
    return Call("flash_attn_with_kvcache", arguments)


PHASES = {
    "prefill": prefill,
    "extend": lambda *states: on_pages(*states, 70, [70, TOKENS]),
    "decode": lambda *states: on_pages(*states, 1, [1, 17, 129, TOKENS]),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("phase", PHASES)
def test_recorded_layers_match_the_oracle(fast_target, recorded, phase, dtype):
    for layer in LAYERS:
        states = [recorded[f"{layer}.{name}"].to(fast_target.device, dtype) for name in "qkv"]
        verify(PHASES[phase](*states).replace(causal=True, return_softmax_lse=True))
