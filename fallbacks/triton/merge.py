"""`merge_state` and `merge_state_v2`."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from attn_hal.fallbacks.triton.config import ceil_div, padded
from attn_hal.fallbacks.triton.portable.combine import merge_states
from attn_hal.fallbacks.triton.program import Program, load_program, pointer_type
from attn_hal.fallbacks.triton.run import kernel_of
from attn_hal.fallbacks.triton.target import Target
from attn_hal.hal.ops import MERGE_TENSORS, MergeRequest
from attn_hal.hal.provider import Kernel, Planner
from attn_hal.hal.tensors import has_unit_rows, is_aligned


class MergeSizes(NamedTuple):
    rows: Any
    strides: Any


@dataclass(frozen=True)
class MergeConfig:
    heads: int
    dim: int
    rows: int
    columns: int
    base2: bool
    unit_rows: bool


def _tensors(request: MergeRequest) -> tuple[Any, ...]:
    return request[:MERGE_TENSORS]


def merge_program(request: MergeRequest) -> Program:
    tensors, (_, heads, dim) = _tensors(request), request.v_a.shape
    unit_rows = all(has_unit_rows(v) and is_aligned(v) for v in tensors[::2])
    return _program(tuple([(tensor.dtype, tensor.dim()) for tensor in tensors]), heads, dim, request.base2, unit_rows)


@functools.cache
def _program(
    tensors: tuple[tuple[torch.dtype, int], ...], heads: int, dim: int, base2: bool, unit_rows: bool
) -> Program:
    described = [(dtype, rank, unit_rows and rank == 3) for dtype, rank in tensors]
    pointers = tuple(pointer_type(dtype, aligned) for dtype, _, aligned in described)
    strides = tuple(("i64" + f":{16 // dtype.itemsize}" * aligned,) * rank for dtype, rank, aligned in described)
    columns = min(padded(dim), 512)
    config = MergeConfig(heads, dim, 2048 // columns, columns, base2, unit_rows)
    return Program(merge_states, (pointers, MergeSizes("i64", strides), config))


class MergePlanner(Planner):
    def __init__(self, target: Target) -> None:
        self.target = target

    def plan(self, request: MergeRequest) -> Kernel:
        rows = request.s_a.numel()
        if rows == 0:
            return lambda request: (request.v_merged, request.s_merged)
        program = merge_program(request)
        launch, programs = load_program(program, self.target).launch, ceil_div(rows, program.arguments[2].rows)
        strides = tuple(
            tuple(stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            for tensor in _tensors(request)
        )
        results = MERGE_TENSORS - 2, MERGE_TENSORS - 1
        return kernel_of(self.target, range(MERGE_TENSORS), results, [(launch, programs, (MergeSizes(rows, strides),))])
