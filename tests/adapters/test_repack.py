"""Both ways of cleaning sparse decode's indices, and of batching an LSE."""

import pytest
import torch

from attn_hal.adapters import repack
from attn_hal.hal.ops import Request

SLOTS = 3 * 64
EDGES = {0: 0, SLOTS - 1: SLOTS - 1, SLOTS: -1, 2**31 - 1: -1, -1: -1, -2: -1, -(2**31): -1}


def _kernel():
    pytest.importorskip("triton", minversion="3.4")
    from attn_hal.adapters import repack_kernel

    return repack_kernel


@pytest.fixture(params=["torch", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "interpreter":
        _kernel()
        monkeypatch.setattr(repack, "has_triton", lambda device: True)
    return "cuda" if request.param == "gpu" else "cpu"


def test_an_lse_keeps_its_bits_in_another_order(device):
    varlen = torch.randn(7, 5 * 31, device=device)
    varlen[0, :3] = torch.tensor([-torch.inf, torch.inf, -0.0])
    batched = repack.lse_batcher(Request(torch.empty(5, 31, 7, 8, device=device), None, None))(varlen)
    assert batched.is_contiguous() and batched.dtype == torch.float32
    assert batched.view(torch.int32).equal(varlen.view(torch.int32).view(7, 5, 31).transpose(0, 1))


def test_whatever_is_no_slot_becomes_minus_one(device):
    picks = torch.randint(len(EDGES), (2, 3, 200), generator=torch.Generator().manual_seed(0))
    given, expected = (
        torch.tensor(list(values), dtype=torch.int32)[picks].to(device).transpose(0, 1)[..., 1:193]
        for values in (EDGES, EDGES.values())
    )
    request = Request(None, torch.empty(3, 64, 1, 656), None, indices=given)
    before = given.clone()
    cleaned = repack.index_cleaner(request)(given)
    assert cleaned.is_contiguous() and cleaned.equal(expected) and given.equal(before)


@pytest.mark.parametrize("arch", [90, 100])
def test_the_kernel_compiles_where_flash_mla_runs(arch):
    program = _kernel().PROGRAM
    from attn_hal.fallbacks.triton.program import compile_program
    from attn_hal.fallbacks.triton.target import Target

    assert compile_program(program, Target("cuda", arch, 32, 132, 227 << 10)).kernel.startswith(b"\x7fELF")
