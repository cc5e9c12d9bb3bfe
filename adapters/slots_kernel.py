"""`slots.cleaner` as a Triton kernel: torch needs three launches, which would cost more than all else that we add."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_hal.fallbacks.triton.kernels.arguments import Value
from attn_hal.fallbacks.triton.program import Program, load_program, on_stream
from attn_hal.fallbacks.triton.target import target_of

_BLOCK = tl.constexpr(512)


@triton.jit
def _clean(given: Value, cleaned: Value, sizes: Value) -> None:
    count, queries, topk, slots, sequence_stride, query_stride = sizes
    at = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    row = at // topk
    index = tl.load(given + row // queries * sequence_stride + row % queries * query_stride + at % topk, at < count)
    tl.store(cleaned + at, tl.where((index >= 0) & (index < slots), index, -1), at < count)


PROGRAM = Program(_clean, ("*i32", "*i32", ("i64",) * 6))


def in_one_launch(example: Tensor, slots: int) -> Callable[[Tensor], Tensor]:
    target, count = target_of(example.device), example.numel()
    launch, programs = load_program(PROGRAM, target).launch, -(-count // _BLOCK.value)
    sizes = (count, *example.shape[1:], slots, *example.stride()[:2])

    def clean(indices: Tensor, stream: int) -> Tensor:
        cleaned = torch.empty_like(indices, memory_format=torch.contiguous_format)
        launch(programs, stream, indices.data_ptr(), cleaned.data_ptr(), sizes)
        return cleaned

    return on_stream(target, clean)
