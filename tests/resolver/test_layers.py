"""A layer is validated and resolved once, and yet each new geometry gets the verdict that it would get alone."""

import contextlib
import gc
import itertools
from dataclasses import replace

import pytest
import torch

from attn_hal import UnsupportedError
from attn_hal.conformance import Merge
from attn_hal.conformance.cases import APPEND, DECODE, DENSE, LATENT, PREFILL, SPARSE_DECODE, SPARSE_PREFILL
from attn_hal.hal import registry
from attn_hal.hal.fastpath import table
from attn_hal.hal.ops.declaration import Operation
from attn_hal.hal.policy import Policy, in_force
from attn_hal.plugin import Feature, Op, Provider


class Telling(Provider):
    """Its kernel answers with the signature that it was bound for."""

    name, ops, features, checks_indices = "torch", frozenset(Op), frozenset(Feature), True

    def refusals(self, signature):
        return []

    def bind(self, signature):
        def kernel(request):
            raise LookupError(signature)

        return kernel


@pytest.fixture(params=["extension", "python"])
def telling(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(table, "extension", lambda: None)
    monkeypatch.setattr(registry, "load", lambda name: Telling())


def verdict(call, policy):
    with in_force(policy), pytest.raises((LookupError, ValueError, TypeError, UnsupportedError)) as raised:
        call.run()
    return raised.type, raised.value.args


def resized(tensor, axis, size):
    if size > 100:  # With no memory of that size.
        return tensor.narrow(axis, 0, 1).expand(*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])
    return tensor.new_empty((*tensor.shape[:axis], size, *tensor.shape[axis + 1 :]))


def neighbours(call):
    """Another size in one axis of one tensor, or in every tensor that shares it; other strides; other lengths."""
    tensors = {name: value for name, value in call.arguments.items() if isinstance(value, torch.Tensor)}
    for name, tensor in tensors.items():
        for axis, size in enumerate(tensor.shape):
            yield from ({name: resized(tensor, axis, new)} for new in (0, 1, size + 1, 2 * size))
            yield {name: resized(tensor, axis, size + 1).narrow(axis, 1, size)}
            yield {name: tensor.narrow(axis, 0, 1).expand(tensor.shape)}
        yield {name: tensor.new_empty(*tensor.shape, 2)[..., 0]}
        yield {name: tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape)}
    sizes = {size for tensor in tensors.values() for size in tensor.shape[:2]}
    for old, new in itertools.product(sizes, (0, 1, 6, 5000, 70000, 2**25)):
        for axis in (0, 1):
            alike = {name: each for name, each in tensors.items() if each.shape[axis : axis + 1] == (old,)}
            yield {name: resized(each, axis, new) for name, each in alike.items()}
    for name in ("max_seqlen_q", "max_seqlen_k", "cache_seqlens"):
        if isinstance(call.arguments.get(name), int):
            yield from ({name: value} for value in (-1, 0, 1, 2, 1.0, 10**4, 2**30, 2**31))


SPECS = {
    "decode": replace(DECODE, cache_dtype=torch.float8_e4m3fn, descales="kv", sinks=torch.float32, out=True),
    "dense": replace(DENSE, k_lens=(5, 5, 5), lengths="int"),
    "append": replace(APPEND, rotary_dim=32, k_lens=(5, 5, 5), lengths="int"),
    "varlen": PREFILL,
    "mla": LATENT,
    "sparse-decode": SPARSE_DECODE,
    "sparse-prefill": SPARSE_PREFILL,
    "merge": Merge(outputs="given"),
}


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_a_known_layer_changes_no_verdict(spec, telling):
    call, knowing, kinds = spec.build(), Policy(("torch",)), set()
    assert verdict(call, knowing)[0] is LookupError
    for changes in neighbours(call):
        other = call.replace(**changes)
        alone = verdict(other, Policy(("torch",)))
        assert verdict(other, knowing) == alone, {name: getattr(each, "shape", each) for name, each in changes.items()}
        kinds.add(alone[0])
    assert kinds >= {LookupError, ValueError}


def _steps(count):
    """A decode layer whose batch, tokens and table width change at every step."""
    call = DECODE.build()
    for step in range(count):
        batch, ints = 2 + step % 7, call.arguments["page_table"].new_zeros
        sizes = {"page_table": ints(batch, 1 + step), "cache_seqlens": ints(batch), "cu_seqlens_q": ints(batch + 1)}
        yield call.replace(q=resized(call.arguments["q"], 0, batch + step % 5), max_seqlen_q=2 + step, **sizes)


def test_new_lengths_are_not_validated_again(telling, monkeypatch):
    validated, validate, policy = [], Operation.validate, Policy(("torch",))
    monkeypatch.setattr(Operation, "validate", lambda *given: validated.append(1) or validate(*given))
    assert len({verdict(call, policy) for call in _steps(40)}) == 1
    assert len(validated) <= 2  # The first call finds no C++ table yet, and so has Python's key.


@pytest.mark.parametrize("provider", ["native", "torch"])
def test_new_lengths_leave_the_collector_nothing_more_to_walk(provider):
    counts = []
    with in_force(Policy((provider,))), contextlib.ExitStack() as stack:
        stack.callback(gc.enable)
        gc.disable()
        for step, call in enumerate(_steps(3 * table.CAPACITY)):
            call.run()
            if step in (table.CAPACITY + 10, 3 * table.CAPACITY - 1):
                counts.append(len(gc.get_objects()))
    assert counts[1] - counts[0] < table.CAPACITY
