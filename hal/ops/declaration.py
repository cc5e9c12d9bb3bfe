"""What an operation is declared with: kinds of field, and the checks that follow from them. They read no values."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, get_type_hints

import torch
from torch import Tensor

from attn_hal.hal.errors import UnsupportedError
from attn_hal.hal.ops.signature import Op, Signature
from attn_hal.hal.tensors import extent, has_unit_rows, span

if TYPE_CHECKING:
    from attn_hal.hal.ops.attention import Feature

# Each axis is a size or a name. A name means one size throughout a request, and "batch + 1" means one more.
Shape = Sequence[int | str]
DTypes = tuple[torch.dtype, ...]
INT32 = (torch.int32,)
MAX_COUNT = 2**31 - 1  # Every provider counts rows, pages and tokens in 32 bits.


@dataclass(frozen=True)
class Field:
    """An annotation on a request's field. With no other kind, the field holds anything and is in no key or graph."""

    _: KW_ONLY
    feature: "Feature | None" = None  # what a provider must list to be given this field
    schema: ClassVar[str | None] = None  # its type in a torch op

    def check(self, check: "Check", name: str, value: Any) -> None:
        """For a value that is given."""


@dataclass(frozen=True)
class Array(Field):
    """A tensor of one of these shapes. With none, the operation's rules give the shape."""

    shapes: Sequence[Shape] = ()
    dtypes: DTypes = INT32
    widens: DTypes = ()  # types that are taken too, and reach a provider as float32
    any_strides: bool = False  # Otherwise it reaches a provider with a last stride of 1.
    result: bool = False  # The caller's tensor for a result.
    schema = "Tensor"

    def check(self, check: "Check", name: str, value: Any) -> None:
        if not isinstance(value, Tensor):
            check.fail(name, f"is of type {type(value).__name__}, expected a tensor", TypeError)
        if value.layout != torch.strided or value.is_nested:
            check.fail(name, "is sparse or nested, expected a dense tensor", TypeError)
        if not is_plain(value) or torch._C._functorch.is_functorch_wrapped_tensor(value):
            kind = "lazily negated" if value.is_neg() else f"a {type(value).__name__} that stands for another"
            check.fail(name, f"is {kind}, expected a tensor that holds its own values", TypeError)
        if not has_memory(value):
            check.fail(name, f"has lost its memory, expected storage for its {value.numel():,} elements")
        first = check.tensors[0]
        if value.device != (device := getattr(check.request, first).device):
            check.fail(name, f"is on {value.device}, expected {device} like {check.operation.name_of(first)}")
        if value.requires_grad and torch.is_grad_enabled():
            check.refuse_gradient(name)


def is_plain(tensor: Tensor) -> bool:
    """Kernels read a tensor's memory as it is: a fake one has none, and a lazy sign is not in it."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and not tensor.is_neg()


def has_memory(tensor: Tensor) -> bool:
    elements = span(tensor)
    return not elements or (elements <= extent(tensor) and bool(tensor.data_ptr() or tensor.is_meta))


@dataclass(frozen=True)
class Number(Field):
    low: float = -math.inf
    high: float = math.inf
    per_step: bool = False  # It changes with the lengths, so it is no part of a layer.
    unread: bool = False  # No kernel of ours or of a vendor's reads it, so its value is in no key.
    schema = "float"
    kinds: ClassVar[Any] = (float, int, Real)
    expected: ClassVar[str] = "a number"

    def check(self, check: "Check", name: str, value: Any) -> None:
        if not isinstance(value, self.kinds):
            check.fail(name, f"is {value!r}, expected {self.expected}", TypeError)
        if not self.low <= value <= self.high:
            bounds = f" from {self.low} to {self.high}" * math.isfinite(self.low)
            check.fail(name, f"is {value!r}, expected {self.expected}{bounds}")


class Int(Number):
    schema, kinds, expected = "SymInt", (int, Integral), "an int"


class Flag(Field):
    schema = "bool"

    def check(self, check: "Check", name: str, value: Any) -> None:
        if isinstance(value, Tensor) or not isinstance(value, Hashable) or value not in (False, True, None):
            check.fail(name, f"is {value!r}, expected a bool", TypeError)


class Text(Field):
    schema = "str"

    def check(self, check: "Check", name: str, value: Any) -> None:
        if not isinstance(value, str):
            check.fail(name, f"is {value!r}, expected a string", TypeError)


def _fields_of(kind: Any) -> dict[str, Field]:
    """The annotations of a request's type, in its order."""
    return {name: hint.__metadata__[0] for name, hint in get_type_hints(kind, include_extras=True).items()}


fields_of: Callable[[Any], dict[str, Field]] = functools.cache(_fields_of)


@dataclass(frozen=True, eq=False)
class Operation:
    """All that dispatch knows of an operation. A layer is the requests that differ only along `step_axes`."""

    op: Op
    request: Any  # a NamedTuple of annotated fields
    step_axes: frozenset[str]
    # Raises for what is wrong whatever the sizes of the step axes, or because an axis is empty.
    rules: Callable[["Check", Any], None]
    # Raises for what is wrong at some sizes. It runs for each new geometry, so it is a few comparisons.
    limits: Callable[["Check", Any], None]
    # The signature's members: those that a layer fixes, and those that change with sizes and strides.
    facts: Callable[[Any], dict[str, Any]]
    layout: Callable[[Any], dict[str, Any]]
    # The shape and type of each result, in order.
    results: Callable[[Any], dict[str, tuple[Sequence[int], torch.dtype]]]
    names: Mapping[str, str]  # what its callers call a field, where that differs
    updates: Callable[[Any], tuple[str, ...]] = lambda request: ()  # the inputs that it writes to

    def name_of(self, field: str) -> str:
        return self.names.get(field, field)

    def validate(self, request: Any) -> "Check":
        """Raise ValueError or TypeError, naming the argument, if the request is malformed."""
        check, fields = Check(self, request), fields_of(self.request)
        given = {name: getattr(request, name) for name in fields}
        check.tensors = [name for name, field in fields.items() if isinstance(field, Array) and given[name] is not None]
        for name, field in fields.items():
            required = not isinstance(field, Array) and self.request._field_defaults.get(name) is not None
            if given[name] is not None or required:
                field.check(check, name, given[name])
        self.rules(check, request)
        for name in check.tensors:
            if name not in check.shapes:
                check.declared(name)
        self.limits(check, request)
        return check

    def signature(self, request: Any) -> Signature:
        """Of a validated request."""
        facts = self.facts(request)
        for name, field in fields_of(self.request).items():
            value, optional = getattr(request, name), self.request._field_defaults.get(name) is None
            if field.feature and (value is not None if optional and not isinstance(field, Flag) else value):
                facts["features"].add(field.feature)
        facts["features"] = frozenset(facts["features"])
        return Signature(self.op, **facts, **self.layout(request))


class Check:
    """Checks fields of one request, naming them as its caller does, and keeps the shapes that they were held to."""

    def __init__(self, operation: Operation, request: Any) -> None:
        self.operation, self.request = operation, request
        self.tensors: list[str] = []
        self.shapes: dict[str, Shape] = {}
        self._axes: dict[str, tuple[int, str]] = {}  # Each name's size, and the field that gave it.

    def fail(self, field: str, problem: str, error: type[Exception] = ValueError) -> NoReturn:
        raise error(f"{self.operation.name_of(field)} {problem}")

    def refuse_gradient(self, field: str) -> NoReturn:
        advice = "call it under torch.no_grad() or torch.inference_mode()"
        self.fail(field, f"requires grad, but this function has no backward pass: {advice}", UnsupportedError)

    def tensor(self, field: str, shape: Shape, dtypes: DTypes = INT32, why: str = "") -> Tensor:
        """The field, which must be given."""
        tensor: Tensor | None = getattr(self.request, field)
        wanted, sources = list(shape), dict[str, None]()
        for axis, name in enumerate(shape):
            if isinstance(name, str) and (known := self._axes.get(name.removesuffix(" + 1"))):
                wanted[axis] = known[0] + name.endswith(" + 1")
                sources[self.operation.name_of(known[1])] = None
        sources.pop(self.operation.name_of(field), None)  # It may be checked a second time.
        matching = f"to match {' and '.join(sources)}" if sources else ""
        expected = (
            f"({', '.join(map(str, wanted))}{',' * (len(shape) == 1)}) {', '.join(filter(None, [matching, why]))}"
        )
        if tensor is None:
            self.fail(field, f"is None, expected a tensor of shape {expected}".strip(), TypeError)
        if tensor.dtype not in dtypes:
            self.fail(field, f"has dtype {tensor.dtype}, expected {' or '.join(map(str, dtypes))}", TypeError)
        sizes = list(zip(tensor.shape, wanted, strict=False))
        if tensor.dim() != len(shape) or any(not isinstance(want, str) and size != want for size, want in sizes):
            self.fail(field, f"has shape {tuple(tensor.shape)}, expected {expected}".strip())
        for size, name in sizes:
            if isinstance(name, str):
                self._axes[name.removesuffix(" + 1")] = size - name.endswith(" + 1"), field
        self.shapes[field] = shape
        return tensor

    def declared(self, field: str) -> Tensor:
        """The field, in the declared shape of its rank. A shape of ones stands for one element, in any rank."""
        array, tensor = fields_of(self.operation.request)[field], getattr(self.request, field)
        assert isinstance(array, Array)
        if not array.shapes:
            self.absent(field, f"in {self.operation.op.value}")
        shape = next((each for each in array.shapes if tensor is not None and len(each) == tensor.dim()), None)
        if tensor is not None and tensor.numel() == 1 and (1,) in array.shapes:
            shape = (1,) * tensor.dim()
        return self.tensor(field, array.shapes[0] if shape is None else shape, array.dtypes + array.widens)

    def absent(self, field: str, why: str) -> None:
        if getattr(self.request, field) is not None:
            self.fail(field, f"was given, expected None {why}")

    def in_place(self, field: str) -> None:
        """Caches and tables are never copied, so their rows must be usable where they lie."""
        tensor = getattr(self.request, field)
        if tensor is not None and not has_unit_rows(tensor):
            self.fail(field, f"has strides {tensor.stride()}, expected a last stride of 1")

    def whole_pages(self, field: str) -> None:
        """A page that holds its tokens' values and then their scales is one run of bytes."""
        cache = getattr(self.request, field)
        if cache.numel() and cache.shape[1] > 1 and cache.stride(1) != cache.shape[-1]:
            self.fail(field, f"has strides {cache.stride()}, expected each page to be contiguous")

    def writable(self, field: str) -> None:
        tensor = getattr(self.request, field)
        if tensor is None or 0 not in tensor.stride() or tensor.numel() == 0:
            return
        if any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
            self.fail(field, f"has strides {tensor.stride()}, expected no stride of 0 in a tensor that is written")

    def at_most(self, field: str, count: int, limit: int, what: str) -> None:
        if count > limit:
            self.fail(field, f"has {count:,} {what}, and the limit is {limit:,}", UnsupportedError)
