"""Both ways of cleaning sparse decode's indices."""

import pytest
import torch

from attn_hal.adapters import slots
from attn_hal.hal.request import Request

SLOTS = 3 * 64
EDGES = {0: 0, SLOTS - 1: SLOTS - 1, SLOTS: -1, 2**31 - 1: -1, -1: -1, -2: -1, -(2**31): -1}


def _kernel():
    pytest.importorskip("triton", minversion="3.4")
    from attn_hal.adapters import slots_kernel

    return slots_kernel


@pytest.mark.parametrize("way", ["torch", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_whatever_is_no_slot_becomes_minus_one(way):
    device = "cuda" if way == "gpu" else "cpu"
    picks = torch.randint(len(EDGES), (2, 3, 200), generator=torch.Generator().manual_seed(0))
    given, expected = (
        torch.tensor(list(values), dtype=torch.int32)[picks].to(device).transpose(0, 1)[..., 1:193]
        for values in (EDGES, EDGES.values())
    )
    request = Request(None, torch.empty(3, 64, 1, 656), None, indices=given)
    before = given.clone()
    cleaned = (_kernel().in_one_launch(given, SLOTS) if way == "interpreter" else slots.cleaner(request))(given)
    assert cleaned.is_contiguous() and cleaned.equal(expected) and given.equal(before)


@pytest.mark.parametrize("arch", [90, 100])
def test_the_kernel_compiles_where_flash_mla_runs(arch):
    program = _kernel().PROGRAM
    from attn_hal.fallbacks.triton.program import compile_program
    from attn_hal.fallbacks.triton.target import Target

    assert compile_program(program, Target("cuda", arch, 32, 132, 227 << 10)).kernel.startswith(b"\x7fELF")
