"""Recognises a repeated call: tensors of the same shapes, strides, types, devices and alignment as before."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from attn_hal.hal.request import MergeRequest, Request, table_extent

Matcher = Callable[[Any], bool]
# Kernels move these in 16-byte pieces where they can.
ALIGNMENT_MATTERS = frozenset({"q", "k", "v", "qv", "out", "indices", "v_a", "v_b", "v_merged"})


def _picker(positions: Sequence[int]) -> Callable[[Any], tuple[Any, ...]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda fields: tuple(fields[position] for position in positions)


def _same_metadata(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """torch's own guards compare this in C++ ten times faster, but are private, and decline a tensor given twice."""
    try:
        from torch._C._dynamo.guards import TensorGuards

        sizes: Any = [list(tensor.shape) for tensor in tensors]
        strides: Any = [list(tensor.stride()) for tensor in tensors]
        guards = TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
        if guards.check(*tensors):
            return guards.check
    except (ImportError, TypeError):
        pass

    def describe(*values: Any) -> list[Any]:
        return [(type(t), t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t.is_neg()) for t in values]

    expected = describe(*tensors)
    return lambda *values: describe(*values) == expected


def matcher(example: Request | MergeRequest, tensors: int) -> Matcher:
    """A test of whether a request's first `tensors` fields are laid out as the example's. It keeps no tensor."""
    given = [position for position in range(tensors) if example[position] is not None]
    present, absent = _picker(given), _picker([position for position in range(tensors) if position not in given])
    nothing, same = absent(example), _same_metadata(present(example))
    fields: Any = example
    starts = [(n, fields[n].data_ptr() & 15) for n in given if example._fields[n] in ALIGNMENT_MATTERS]
    extent = _binding_extent(getattr(example, "page_table", None))

    def matches(request: Any) -> bool:
        if not (same(*present(request)) and absent(request) == nothing):
            return False
        for position, start in starts:
            if request[position].data_ptr() & 15 != start:
                return False
        return extent is None or table_extent(request.page_table) == extent

    return matches


def _binding_extent(table: Tensor | None) -> int | None:
    """The extent of a page table's storage, where that bounds how long its last row may be."""
    if table is None or table.device.type == "cpu" or (table.shape[0] > 1 and table.stride(0) <= table.shape[1]):
        return None
    return table_extent(table)
