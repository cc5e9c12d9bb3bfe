"""A recorded kernel does what its Python did, and a kernel that can't be recorded stays in Python."""

import sys
import weakref
from dataclasses import replace

import pytest
import torch

import attn_hal
from attn_hal.conformance import compare, verify
from attn_hal.conformance.cases import ABSORBED, DECODE, DENSE, EXTEND, LATENT, PREFILL, SPARSE_DECODE, SPARSE_PREFILL
from attn_hal.hal.request import Request
from attn_hal.hal.shortcut import recording
from tests.adapters.stand_ins import op, vllm
from tests.shortcut.watching import python_frames

pytestmark = pytest.mark.usefixtures("shortcut")
CPU = torch.device("cpu")

RECORDED = {
    "decode": DECODE,
    "4-D q": replace(DECODE, packed_q=False, lse=False),
    "4-D q and its LSE": replace(DECODE, packed_q=False, q_lens=(2, 2, 2)),
    "into out": replace(DECODE, out=True),
    "fused": replace(DECODE, packed_q=False, layout="fused"),
    "head-major": replace(DECODE, packed_q=False, q_lens=(2, 2, 2), layout="head_major"),
    "dense cache": DENSE,
    "descales": replace(DECODE, dtype=torch.float8_e4m3fn, descales="qkv"),
    "extend": EXTEND,
    "varlen": PREFILL,
    "qv": ABSORBED,
    "MLA": LATENT,
    "MLA into out": replace(LATENT, q_lens=(2, 2, 2), out=True),
    "sparse prefill": SPARSE_PREFILL,
}


@op("(Tensor a, Tensor b, float factor=1.0) -> Tensor")
def difference(a, b, factor=1.0):
    if bool((a < 0).any()):
        raise ArithmeticError("a is negative")
    return (a - b) * factor


def _request(q=3.0, k=1.0):
    return Request(torch.full((2, 3), float(q)), torch.full((2, 3), float(k)), None)


def _taught(kernel, request=None):
    """The kernel after two calls, and the list that gains an item whenever its Python runs."""
    calls = []
    learner = recording.learning(lambda each: calls.append(1) or kernel(each), CPU)
    for _ in range(2):
        learner(request or _request())
    calls.clear()
    return learner, calls


@pytest.fixture
def stand_in(process):
    process.on("h100")
    process.imports(vllm.new())
    with attn_hal.use("vllm"):
        yield


@pytest.mark.parametrize("name", RECORDED)
def test_a_vendors_op_is_reached_without_python(stand_in, name):
    for seed in range(4):
        call = replace(RECORDED[name], seed=seed).build()
        verify(call)
    results, frames = python_frames(call.run)
    compare(call, results)
    # On the CPU the indices are checked first, in Python.
    assert "launch" not in frames and "learn" not in frames


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.device("cpu")])
def test_a_recording_serves_inside_and_outside_a_mode(stand_in, mode):
    spec = RECORDED["4-D q and its LSE"]
    with mode():
        for seed in range(3):
            verify(inside := replace(spec, seed=seed).build())
    verify(inside)
    verify(spec.build())[0].add_(1)


@pytest.mark.parametrize("spec", [replace(EXTEND, sinks=torch.bfloat16), SPARSE_DECODE])
def test_an_adapter_that_needs_other_arithmetic_stays_in_python(stand_in, spec):
    for seed in range(3):
        call = replace(spec, seed=seed).build()
        verify(call)
    assert "launch" in python_frames(call.run)[1]


def test_each_recorded_call_is_planned_for_its_own_lengths(stand_in):
    call = LATENT.build()
    for divisor in (1, 2, 3, 4):
        verify(call.replace(cache_seqlens=call.arguments["cache_seqlens"] // divisor))


def test_a_tensor_given_twice_may_be_two_later():
    both = torch.ones(2, 3)
    learner, calls = _taught(lambda each: (difference(each.q, each.k),), Request(both, both, None))
    assert learner(_request(5, 1))[0].tolist() == [[4] * 3] * 2 and not calls


def test_keywords_and_results_that_are_none():
    learner, calls = _taught(lambda each: (None, difference(each.q, each.k, factor=2).transpose(0, 1)))
    first, second = learner(_request(5, 1))
    assert first is None and second.tolist() == [[8] * 2] * 3 and second.stride() == (1, 3) and not calls


def test_a_lent_constant_and_an_opaque_function_are_recorded():
    constant = torch.full((2, 3), 2.0)
    halved = recording.opaque(torch.Tensor.half, lambda recipe, slot: recipe.contiguous_copy(slot, (2, 3), torch.half))

    def kernel(each):
        if recorder := recording.active.get():
            recorder.lend((constant, 7))
        return (halved(difference(each.q, constant)),)

    learner, calls = _taught(kernel)
    (result,) = learner(_request(9))
    assert result.dtype == torch.half and result.tolist() == [[7] * 3] * 2 and not calls


def _unseen_copy(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.clone()


UNRECORDABLE = {
    "arithmetic": lambda each: difference(each.q, each.k).add_(0),
    "a tensor from nowhere": lambda each: difference(_unseen_copy(each.q), each.k),
    "an address": lambda each: each.q.data_ptr() and difference(each.q, each.k),
    "a value": lambda each: difference(each.q, each.k, float(each.k[0, 0])),
    "a view of a tensor from nowhere": lambda each: _unseen_copy(each.q).view(2, 3) - each.k,
    "a view that starts elsewhere": lambda each: difference(each.q.as_strided((2, 3), (0, 0), 1), each.k),
    "a view of another type": lambda each: difference(each.q.view(torch.int32).view(torch.float32), each.k),
    "uninitialised memory": lambda each: difference(each.q, torch.empty_like(each.k).copy_(each.k)),
}


@pytest.mark.parametrize("name", UNRECORDABLE)
def test_what_has_no_step_stays_in_python(name):
    learner, calls = _taught(lambda each: (UNRECORDABLE[name](each),))
    assert learner(_request(5, 1))[0].tolist() == [[4] * 3] * 2 and calls


def test_a_kernel_that_calls_no_op_stays_in_python():
    def writes_unseen(each):
        with torch._C.DisableTorchFunction():
            each.q.sub_(each.k)
        return (each.q,)

    learner, calls = _taught(writes_unseen)
    assert learner(_request(5, 1))[0].tolist() == [[4] * 3] * 2 and calls


def test_an_ops_error_reaches_the_caller_as_it_was_raised():
    learner, _ = _taught(lambda each: (difference(each.q, each.k),))
    with pytest.raises(ArithmeticError, match="a is negative"):
        learner(_request(-1))
    assert learner(_request(5, 1))[0].tolist() == [[4] * 3] * 2


def test_a_recipe_keeps_no_tensor():
    taught_on, request = _request(), _request()
    learner, calls = _taught(lambda each: (difference(each.q.view(6), each.k.view(6)).view(3, 2),), taught_on)
    owners = sys.getrefcount(request.q), request.q._use_count()
    (result,) = learner(request)
    assert (sys.getrefcount(request.q), request.q._use_count()) == owners and not calls
    watched = [weakref.ref(each.untyped_storage()) for each in (taught_on.q, request.q, result)]
    del taught_on, request, result
    assert [each() for each in watched] == [None] * 3
