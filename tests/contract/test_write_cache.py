"""`write_cache` puts each token in its slot, and touches nothing else."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from attn_hal import UnsupportedError, write_cache
from attn_hal.conformance.oracle import as_bits

SLOTS = [[9, 0, 14, 3], [-1, 7, -5, 2], [-1] * 4]


def _arguments(slots, dtype=torch.bfloat16, device="cpu"):
    """Views of one buffer that has its heads ahead of its tokens, as vLLM's may."""
    torch.manual_seed(0)
    buffer = torch.randn(3, 2, 5, 14).to(device, dtype)
    caches = dict(zip(("k_cache", "v_cache"), buffer.transpose(1, 2).split([8, 6], -1), strict=True))
    k, v = (torch.randn(4, 2, 14, device=device) * 300).bfloat16().split([8, 6], -1)
    return buffer, {"k": k, "v": v, **caches, "slots": torch.tensor(slots, device=device)}


def _written(buffer, tokens, slots):
    expected = buffer.clone()
    for token, slot in zip(tokens, slots, strict=True):
        if slot >= 0:
            expected[slot // 5, :, slot % 5] = token
    return expected


@pytest.mark.parametrize("slots", SLOTS, ids=str)
@pytest.mark.parametrize("compiled", [False, True])
def test_slots(slots, compiled):
    buffer, given = _arguments(slots)
    expected = _written(buffer, torch.cat([given["k"], given["v"]], -1), slots)
    (torch.compile(write_cache, backend="eager", fullgraph=True) if compiled else write_cache)(**given)
    assert torch.equal(buffer, expected)


def test_fp8_is_scaled_and_saturates():
    buffer, given = _arguments(SLOTS[1], torch.float8_e4m3fn)
    k_descale, v_descale = torch.tensor(0.5), torch.tensor([2.0, 3.0])
    tokens = torch.cat([given["k"].float() / k_descale, given["v"].float() / v_descale[:, None]], -1)
    expected = _written(buffer, tokens.clamp(-448, 448), SLOTS[1])
    write_cache(**given, k_descale=k_descale, v_descale=v_descale)
    assert torch.equal(as_bits(buffer), as_bits(expected))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("slots", torch.tensor([1, 2, 15, 3]), ValueError),
        ("slots", torch.zeros(4), TypeError),
        ("v", None, TypeError),
        ("v", torch.zeros(4, 2, 6), TypeError),
        ("v", torch.zeros(3, 2, 6).bfloat16(), ValueError),
        ("v", torch.zeros(4, 2, 6).bfloat16().requires_grad_(), UnsupportedError),
        ("v_cache", torch.zeros(5, 3, 2, 6).bfloat16(), ValueError),
        ("v_cache", torch.zeros(1, 5, 2, 6).bfloat16().expand(3, -1, -1, -1), ValueError),
        ("v_descale", torch.ones(3), ValueError),
    ],
)
def test_a_fault_is_named_and_nothing_is_written(name, value, error):
    buffer, given = _arguments(SLOTS[0])
    before = buffer.clone()
    with pytest.raises(error, match=rf"^{name}\b"):
        write_cache(**given | {name: value})
    assert torch.equal(buffer, before)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "trace", [torch.jit.trace, lambda f, x: make_fx(f)(x), lambda f, x: torch.func.functionalize(f)(x)]
)
def test_a_tracer_is_refused_by_name(trace):
    _, given = _arguments(SLOTS[0])
    with pytest.raises(UnsupportedError, match=r"^slots is passed under"):
        trace(lambda slots: write_cache(**given | {"slots": slots}) or slots, given["slots"])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2], ids=str)
def test_in_a_graph(dtype):
    buffer, given = _arguments(SLOTS[2], dtype, "cuda")
    write_cache(**given)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        write_cache(**given)
    for slots in SLOTS:
        expected = _written(buffer, torch.cat([given["k"], given["v"]], -1), slots)
        given["slots"].copy_(torch.tensor(slots))
        graph.replay()
        assert torch.equal(as_bits(buffer), as_bits(expected))
