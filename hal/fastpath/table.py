"""The kernels of the latest geometries: in C++ where it can tell them apart, and otherwise in Python."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from attn_hal.hal.fastpath.extension import extension
from attn_hal.hal.geometry import Geometry
from attn_hal.hal.ops import AnyRequest, Request
from attn_hal.hal.ops.declaration import Number, fields_of
from attn_hal.hal.provider import Kernel

# The oldest leaves as each new one comes. A table that kept growing would set off Python's full collections.
CAPACITY = 256
_NUMBERS = [(1 << n, field) for n, field in enumerate(fields_of(Request).values()) if isinstance(field, Number)]
_PER_STEP, _UNREAD = (
    sum(bit * each.per_step for bit, each in _NUMBERS),
    sum(bit * each.unread for bit, each in _NUMBERS),
)


class FastPath:
    # Gives the results of a request's kernel, or None if C++ does not know the request.
    serve: Callable[[AnyRequest], tuple[Any, ...] | None]

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._table: Any = None
        self._in_python: OrderedDict[Geometry, Kernel] = OrderedDict()
        self.serve = lambda request: None

    def describe(self, request: AnyRequest) -> Geometry | None:
        """What `geometry_of` takes ten times as long to say, if C++ can tell."""
        found = None if self._table is None else self._table.layer_of(request)
        return None if found is None else Geometry(*found)

    def find(self, geometry: Geometry) -> Kernel | None:
        """For a request that `serve` did not know."""
        return self._in_python.get(geometry) if geometry.rest is not None else None

    def remember(self, request: AnyRequest, geometry: Geometry, kernel: Kernel) -> None:
        """For a validated request."""
        if self._table is None and (loaded := extension()) is not None:
            self._table = loaded.Table(_PER_STEP, _UNREAD, CAPACITY)
            self.serve = self._table.serve
        if (self._table is None or not self._table.remember(request, kernel)) and geometry.rest is not None:
            self._in_python[geometry] = kernel
            if len(self._in_python) > CAPACITY:
                self._in_python.popitem(last=False)
