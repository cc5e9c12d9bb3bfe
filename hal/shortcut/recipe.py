"""A kernel's host work for one geometry, as steps that C++ can take with no Python in between.

A step names its tensors by slot. The first slots are the request's fields.
"""

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_hal.hal.request import REQUEST_TENSORS
from attn_hal.hal.shortcut.extension import Extension

Slot = int
# As in steps.h.
_SLOTS = _MAX_VALUES = 64


class Inexpressible(Exception):
    """The kernel does something for which there is no step."""


class Allocate(NamedTuple):
    slot: Slot
    sizes: Sequence[int]
    strides: Sequence[int]
    dtype_sample: Tensor
    beside: Slot  # on that tensor's device


class View(NamedTuple):
    """It starts where its source does."""

    slot: Slot
    sizes: Sequence[int]
    strides: Sequence[int]
    source: Slot


class Copy(NamedTuple):
    target: Slot
    source: Slot


class Value(NamedTuple):
    """An op's argument, which is a slot's tensor or else the word. For a result, the word is 1 if it may be None."""

    slot: Slot | None
    word: int
    boxed: bool


class CallOp(NamedTuple):
    name: bytes
    overload: bytes
    arguments: Sequence[Value]
    results: Sequence[Value]
    returns_list: bool


class Pointer(NamedTuple):
    """At this byte of a launch's block goes the address of a slot's tensor, plus the offset."""

    at: int
    slot: Slot
    offset: int = 0


class Launch(NamedTuple):
    launcher: int  # the address of cuLaunchKernelEx
    function: int
    config: bytes  # a CUlaunchConfig
    block: bytes  # the kernel's parameters
    pointers: Sequence[Pointer]
    owner: object  # of what `function` and `config` point at


class TensorArgument(NamedTuple):
    slot: Slot


class Recipe:
    """The extension reads the attributes. The methods add steps, and return the slots of what those make."""

    def __init__(self, extension: Extension) -> None:
        self._mirrored = extension.mirrors_result_types
        self._used = REQUEST_TENSORS
        self.fields: set[Slot] = set()
        self.constants: list[tuple[Slot, Tensor]] = []
        self.dispatched: set[Slot] = set()  # fields and constants that torch's ops get
        self.steps: list[Allocate | View | Copy | CallOp | Launch] = []
        self.results: Sequence[Slot | None] = ()

    def field(self, position: int) -> Slot:
        self.fields.add(position)
        return position

    def constant(self, tensor: Tensor) -> Slot:
        self.constants.append((self._new_slot(), tensor))
        return self.constants[-1][0]

    def allocate(self, shape: Sequence[int], dtype: torch.dtype, beside: Slot) -> Slot:
        slot, strides = self._new_slot(), [math.prod(max(n, 1) for n in shape[i + 1 :]) for i in range(len(shape))]
        self.steps.append(Allocate(slot, shape, strides, _sample(dtype), beside))
        return slot

    def view(self, source: Slot, shape: Sequence[int], strides: Sequence[int]) -> Slot:
        slot = self._new_slot()
        self.steps.append(View(slot, shape, strides, source))
        return slot

    def contiguous_copy(self, source: Slot, shape: Sequence[int], dtype: torch.dtype) -> Slot:
        target = self.allocate(shape, dtype, source)
        self.steps.append(Copy(target, self._dispatch(source)))
        return target

    def launch(self, launch: Launch) -> None:
        self.steps.append(launch)

    def call(self, schema: torch.FunctionSchema, arguments: Sequence[Any], returned: Sequence[bool]) -> list[Slot]:
        """`arguments` has every parameter's value. `returned` says which results are tensors, the rest being None."""
        types = [each.real_type for each in schema.returns]
        returns_list = len(types) == 1 and types[0].kind() == "ListType"
        if returns_list:
            types = [types[0].getElementType()] * len(returned)
        elif not all(returned):
            raise Inexpressible(f"{schema.name} returns None")
        if max(len(arguments), len(types)) > _MAX_VALUES or any(_unboxed(each) != "TensorType" for each in types):
            raise Inexpressible(f"{schema.name} has too many parameters, or returns something other than tensors")
        values = [self._value(each.real_type, value) for each, value in zip(schema.arguments, arguments, strict=True)]
        slots = [self._new_slot() for _ in types]
        results = [
            Value(slot, not is_tensor, _is_optional(each))
            for slot, is_tensor, each in zip(slots, returned, types[::-1] if self._mirrored else types, strict=True)
        ]
        self.steps.append(CallOp(schema.name.encode(), schema.overload_name.encode(), values, results, returns_list))
        return slots

    def _value(self, declared: Any, value: Any) -> Value:
        boxed, kind = _is_optional(declared), _unboxed(declared)
        if value is None and boxed:
            return Value(None, 0, False)
        if kind == "TensorType" and isinstance(value, TensorArgument):
            return Value(self._dispatch(value.slot), 0, boxed)
        if kind == "FloatType" and isinstance(value, int | float):
            return Value(None, struct.unpack("q", struct.pack("d", value))[0], boxed)
        if kind in ("IntType", "BoolType") and isinstance(value, int):
            return Value(None, int(value) if kind == "IntType" else bool(value), boxed)
        raise Inexpressible(f"an argument of type {declared} is {value!r}")

    def _dispatch(self, slot: Slot) -> Slot:
        if slot in self.fields or slot in dict(self.constants):
            self.dispatched.add(slot)
        return slot

    def _new_slot(self) -> Slot:
        if self._used == _SLOTS:
            raise Inexpressible("too many tensors")
        self._used += 1
        return self._used - 1


def _is_optional(declared: Any) -> bool:
    return bool(declared.kind() == "OptionalType")


def _unboxed(declared: Any) -> str:
    return str((declared.getElementType() if _is_optional(declared) else declared).kind())


@functools.cache
def _sample(dtype: torch.dtype) -> Tensor:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return torch.empty(0, dtype=dtype, device="cpu")
