"""`slots.cleaner` as a Triton kernel: torch needs three launches, which would cost more than all else that we add."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_hal.fallbacks.triton.cuda_launch import PackedLaunch
from attn_hal.fallbacks.triton.kernels.arguments import Value
from attn_hal.fallbacks.triton.program import Program, load_program, on_stream, prepared
from attn_hal.fallbacks.triton.target import target_of
from attn_hal.hal.shortcut import recording
from attn_hal.hal.shortcut.recipe import Recipe, Slot

_BLOCK = tl.constexpr(512)


@triton.jit
def _clean(pointers: Value, sizes: Value, facts: tl.constexpr) -> None:
    given, cleaned = pointers
    count, queries, topk, slots, sequence_stride, query_stride = sizes
    at = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    row = at // topk
    index = tl.load(given + row // queries * sequence_stride + row % queries * query_stride + at % topk, at < count)
    tl.store(cleaned + at, tl.where((index >= 0) & (index < slots), index, -1), at < count)


PROGRAM = Program(_clean, (("*i32", "*i32"), ("i64",) * 6, None))


def in_one_launch(example: Tensor, slots: int) -> Callable[[Tensor], Tensor]:
    target, shape, count = target_of(example.device), example.shape, example.numel()
    sizes = (count, *shape[1:], slots, *example.stride()[:2])
    launch = prepared(load_program(PROGRAM, target).launch, -(-count // _BLOCK.value), sizes)

    def clean_on(indices: Tensor, stream: int) -> Tensor:
        cleaned = torch.empty_like(indices, memory_format=torch.contiguous_format)
        launch(stream, (indices.data_ptr(), cleaned.data_ptr()))
        return cleaned

    clean = on_stream(target, clean_on)
    if not isinstance(launch, PackedLaunch):
        return clean

    def add_steps(recipe: Recipe, indices: Slot) -> Slot:
        cleaned = recipe.allocate(shape, torch.int32, indices)
        recipe.launch(launch.as_step((indices, cleaned)))
        return cleaned

    return recording.opaque(clean, add_steps)
