"""The keys of a request. Its geometry is all but its tensors' addresses and values, and its layer omits sizes too."""

import functools
from collections.abc import Callable, Hashable
from operator import itemgetter, sub
from typing import Any, NamedTuple

import torch

from attn_hal.hal.ops.declaration import Array, Check, Number, Operation, fields_of, has_memory, is_plain
from attn_hal.hal.tensors import extent


class Geometry(NamedTuple):
    layer: Hashable  # options, and each tensor's type, device and rank
    sizes: tuple[int, ...]  # 0, and then every tensor's shape
    # Strides, alignment, and the options that change with the lengths. None if Python is not to remember its kernel.
    rest: Hashable = None


class _Positions(NamedTuple):
    tensors: Callable[[Any], tuple[Any, ...]]
    options: Callable[[Any], tuple[Any, ...]]
    per_step: list[tuple[int, str, Number]]
    callbacks: list[int]


@functools.cache
def _positions(operation: Operation) -> _Positions:
    fields = [(position, *each) for position, each in enumerate(fields_of(operation.request).items())]
    tensors = [position for position, _, field in fields if isinstance(field, Array)]
    per_step = [(position, name, each) for position, name, each in fields if isinstance(each, Number) and each.per_step]
    callbacks = [position for position, _, field in fields if field.schema is None]
    options = sorted({*range(len(fields))} - {*tensors, *callbacks, *(each[0] for each in per_step)})
    return _Positions(itemgetter(*tensors), itemgetter(*options), per_step, callbacks)


def geometry_of(check: Check) -> Geometry:
    """As hal/fastpath/csrc/table.h. It may raise anything for a request that validation would turn away."""
    request, positions, tracks_gradients = check.request, _positions(check.operation), torch.is_grad_enabled()
    layer: list[Any] = [positions.options(request), *map(type, request)]
    sizes, rest = [0], list[Any]()
    for tensor in positions.tensors(request):
        if tensor is not None:
            shape, strides, dtype, rank = tensor.shape, tensor.stride(), tensor.dtype, tensor.ndim
            if not is_plain(tensor) or (tracks_gradients and tensor.requires_grad) or not has_memory(tensor):
                raise ValueError("no kernel can read this tensor")
            layer += dtype, tensor.device, rank, not rank or strides[-1] == 1 or shape[-1] == 1
            sizes += shape
            rest.append(strides)
            if rank > 2:  # Kernels move these in 16-byte pieces where they can.
                rest.append(tensor.data_ptr() % 16)
            elif rank == 2 and dtype is torch.int32 and not tensor.is_cpu and (shape[0] <= 1 or strides[0] > shape[1]):
                rest.append(extent(tensor))  # The end of a page table's storage bounds its last row.
    for position, name, field in positions.per_step:
        if (value := request[position]) is not None:
            field.check(check, name, value)
            rest.append(field.unread or value)
    # No key tells callbacks apart, and a kernel that was planned with them would keep the caller's tensors alive.
    has_callbacks = any([request[position] is not None for position in positions.callbacks])
    return Geometry(tuple(layer), tuple(sizes), None if has_callbacks else tuple(rest))


def size_test(check: Check, example: tuple[int, ...]) -> Callable[[tuple[int, ...]], bool]:
    """Whether other sizes keep to the shape rules that these have passed, with no axis empty.

    Each size is tied to the first of its axis's name, or to the leading 0 if the layer fixes it.
    """
    axes = [str(axis).removesuffix(" + 1") for name in check.tensors for axis in check.shapes[name]]
    ties = [axes.index(axis) + 1 if axis in check.operation.step_axes else 0 for axis in axes]
    tied = itemgetter(0, *ties)
    differences = [*map(sub, example, tied(example))]
    return lambda sizes: [*map(sub, sizes, tied(sizes))] == differences and sizes.count(0) == 1
