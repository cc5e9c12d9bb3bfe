"""Learns a recipe by watching a Python kernel, a vendor's own wrapper included, make its calls into torch.

So the wrapper still decides what its op gets, once for each geometry. A kernel that does anything not listed here stays
in Python. What torch can't see shows as a tensor from nowhere, or as a call of `data_ptr`, and so has the same effect.
"""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch.overrides import TorchFunctionMode

from attn_hal.hal.provider import Kernel
from attn_hal.hal.request import REQUEST_TENSORS, Request
from attn_hal.hal.shortcut.extension import Extension, extension
from attn_hal.hal.shortcut.recipe import CallOp, Inexpressible, Recipe, Slot, TensorArgument
from attn_hal.hal.shortcut.runner import can_run_on, is_capturing_on, runner

# Their answers are the same for every request of a geometry.
_QUESTIONS = {Tensor.dim, Tensor.element_size, Tensor.is_contiguous, Tensor.numel, Tensor.size, Tensor.stride}
_QUESTIONS |= {getattr(Tensor, name).__get__ for name in ("device", "dtype", "is_cuda", "ndim", "shape")}
_VIEWS = {Tensor.as_strided, Tensor.transpose, Tensor.unsqueeze, Tensor.view}
_VIEWS_OR_COPIES = {Tensor.clone, Tensor.contiguous, Tensor.flatten, Tensor.float, Tensor.reshape}

active: "ContextVar[Recorder | None]" = ContextVar("attn_hal_recorder", default=None)


class Recorder(TorchFunctionMode):
    def __init__(self, loaded: Extension, request: Request) -> None:
        super().__init__()
        self.recipe: Recipe | None = Recipe(loaded)
        # Tensors are known by identity, so each is held until the end. A slot is taken only when one is first used.
        self._slots: dict[int, tuple[Tensor, Slot]] = {}
        self._unused: dict[int, tuple[Tensor, int | None]] = {
            id(tensor): (tensor, position)
            for position, tensor in enumerate(request[:REQUEST_TENSORS])
            if isinstance(tensor, Tensor)
        }

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._attempt(self._note, func, args, kwargs or {}, result)
        return result

    def lend(self, constant: object) -> None:
        """Say that the tensors in this are the same for every request of the geometry, on this stream."""
        for tensor in _tensors_in(constant):
            self._unused.setdefault(id(tensor), (tensor, None))

    def substitute(
        self, function: Callable[[Tensor], Tensor], tensor: Tensor, add_steps: Callable[[Recipe, Slot], Slot]
    ) -> Tensor:
        with torch._C.DisableTorchFunction():
            result = function(tensor)
        self._attempt(lambda recipe: self._name(result, add_steps(recipe, self._slot(recipe, tensor))))
        return result

    def finish(self, results: Sequence[Tensor | None]) -> Recipe | None:
        def conclude(recipe: Recipe) -> None:
            if not any(isinstance(step, CallOp) for step in recipe.steps):
                raise Inexpressible("no op was seen")
            recipe.results = [None if each is None else self._slot(recipe, each) for each in results]

        self._attempt(conclude)
        return self.recipe

    def _attempt(self, note: Callable[..., None], *args: Any) -> None:
        try:
            if self.recipe is not None:
                note(self.recipe, *args)
        except Inexpressible:
            self.recipe = None

    def _note(self, recipe: Recipe, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        if isinstance(func, OpOverload | OpOverloadPacket):
            self._note_op(recipe, func, args, kwargs, result)
        elif func in _VIEWS or func in _VIEWS_OR_COPIES:
            if func is Tensor.as_strided and len(args) + len(kwargs) > 3:
                raise Inexpressible("an offset into the storage is no part of a geometry")
            self._note_reshaping(recipe, args[0], result, func in _VIEWS_OR_COPIES)
        elif func is not torch.empty_like and func not in _QUESTIONS:  # The former's result is unknown if it is used.
            raise Inexpressible(f"{func} is called")

    def _note_op(self, recipe: Recipe, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        if isinstance(op, OpOverloadPacket) and op.overloads() != ["default"]:
            raise Inexpressible(f"{op} has overloads")
        schema = (op.default if isinstance(op, OpOverloadPacket) else op)._schema
        given = [*args, *(kwargs.get(each.name, each.default_value) for each in schema.arguments[len(args) :])]
        arguments = [TensorArgument(self._slot(recipe, each)) if isinstance(each, Tensor) else each for each in given]
        results = result if isinstance(result, tuple | list) else [result] * len(schema.returns)
        slots = recipe.call(schema, arguments, [each is not None for each in results])
        for tensor, slot in zip(results, slots, strict=True):
            if tensor is not None:
                self._name(tensor, slot)

    def _note_reshaping(self, recipe: Recipe, source: Tensor, result: Tensor, may_copy: bool) -> None:
        if result is source:
            return
        slot = self._slot(recipe, source)
        if result.data_ptr() != source.data_ptr() or result.dtype != source.dtype:
            if not (may_copy and result.is_contiguous()):
                raise Inexpressible("a view has another type or start, or a copy is not contiguous")
            slot = recipe.contiguous_copy(slot, source.shape, result.dtype)
            if result.shape == source.shape:
                return self._name(result, slot)
        self._name(result, recipe.view(slot, result.shape, result.stride()))

    def _name(self, tensor: Tensor, slot: Slot) -> None:
        self._slots[id(tensor)] = tensor, slot

    def _slot(self, recipe: Recipe, tensor: Tensor) -> Slot:
        if id(tensor) not in self._slots:
            if id(tensor) not in self._unused:
                raise Inexpressible("a tensor comes from nowhere")
            position = self._unused[id(tensor)][1]
            self._name(tensor, recipe.constant(tensor) if position is None else recipe.field(position))
        return self._slots[id(tensor)][1]


def opaque(
    function: Callable[[Tensor], Tensor], add_steps: Callable[[Recipe, Slot], Slot]
) -> Callable[[Tensor], Tensor]:
    """A function that torch can't see into, and for which a recording takes these steps."""

    def call(tensor: Tensor) -> Tensor:
        recorder = active.get()
        return function(tensor) if recorder is None else recorder.substitute(function, tensor, add_steps)

    return call


def _tensors_in(constant: object) -> Iterator[Tensor]:
    """Looks into tuples, and at the attributes of objects such as FlashMLA's plan."""
    if isinstance(constant, Tensor):
        yield constant
    elif isinstance(constant, tuple):
        for item in constant:
            yield from _tensors_in(item)
    else:
        yield from (each for each in getattr(constant, "__dict__", {}).values() if isinstance(each, Tensor))


def record(loaded: Extension, kernel: Kernel, request: Request) -> tuple[tuple[Any, ...], Recipe | None]:
    """The kernel's results, and its recipe if it has one."""
    # A tensor given twice may be two tensors next time, so each field gets an object of its own.
    seen, fields = set[int](), list(request)
    for position, tensor in enumerate(request[:REQUEST_TENSORS]):
        if isinstance(tensor, Tensor):
            fields[position] = tensor.detach() if id(tensor) in seen else tensor
            seen.add(id(tensor))
    request = Request._make(fields)
    recorder = Recorder(loaded, request)
    token = active.set(recorder)
    try:
        with recorder:
            results = kernel(request)
    finally:
        active.reset(token)
    return results, recorder.finish(results)


def learning(kernel: Kernel, device: torch.device) -> Kernel:
    """The kernel, which is recorded on its second call on a stream: the first makes constants, and may be the last."""
    loaded = extension()
    if loaded is None or not can_run_on(device):
        return kernel
    is_capturing, calls = is_capturing_on(device), dict[int, int]()

    def learn(its_runner: Any, request: Request, stream: int) -> tuple[Any, ...]:
        if calls.get(stream, 0) > 1 or is_capturing():
            return kernel(request)
        calls[stream] = calls.get(stream, 0) + 1
        if calls[stream] == 1:
            return kernel(request)
        results, recipe = record(loaded, kernel, request)
        if recipe is not None:
            its_runner.add(recipe, stream)
        return results

    learner: Kernel = runner(loaded, kernel, device, learn)
    return learner
