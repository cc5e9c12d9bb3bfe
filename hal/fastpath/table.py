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
_UNREAD = sum(1 << n for n, each in enumerate(fields_of(Request).values()) if isinstance(each, Number) and each.unread)


class FastPath:
    # Gives the results of a request's kernel, or None if C++ does not know the request.
    serve: Callable[[AnyRequest], tuple[Any, ...] | None]

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._table: Any = None
        self._in_python: OrderedDict[Geometry, Kernel] = OrderedDict()
        self.serve = lambda request: None

    def find(self, geometry: Geometry) -> Kernel | None:
        """For a request that `serve` did not know."""
        return self._in_python.get(geometry) if self._in_python else None

    def remember(self, request: AnyRequest, geometry: Geometry, kernel: Kernel) -> None:
        """For a validated request."""
        if self._table is None and (loaded := extension()) is not None:
            self._table = loaded.Table(_UNREAD, CAPACITY)
            self.serve = self._table.serve
        if self._table is None or not self._table.remember(request, kernel):
            self._in_python[geometry] = kernel
            if len(self._in_python) > CAPACITY:
                self._in_python.popitem(last=False)
