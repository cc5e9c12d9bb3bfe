"""The kernels of the requests seen so far, where C++ can find them."""

from collections.abc import Callable
from typing import Any

from attn_hal.hal.fastpath.extension import extension
from attn_hal.hal.geometry import ALIGNMENT_MATTERS
from attn_hal.hal.provider import Kernel
from attn_hal.hal.request import REQUEST_TENSORS, MergeRequest, Request

_CAPACITY = 1024
_ALIGNED = sum(1 << position for position, name in enumerate(Request._fields) if name in ALIGNMENT_MATTERS)


class FastPath:
    # Takes a request's fields, and gives its kernel's results, or None if it has not been remembered.
    serve: Callable[[tuple[Any, ...]], tuple[Any, ...] | None]

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._table: Any = None
        self.serve = lambda fields: None

    def remember(self, request: Request | MergeRequest, kernel: Kernel) -> bool:
        """For a validated request. False where it is left to Python, as a merge or a tensor subclass is."""
        if self._table is None:
            if (loaded := extension()) is None:
                return False
            fields = Request._fields
            self._table = loaded.Table(len(fields), REQUEST_TENSORS, _ALIGNED, fields.index("page_table"), _CAPACITY)
            self.serve = self._table.serve
        return bool(self._table.remember(request, kernel))
