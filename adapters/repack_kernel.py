"""`repack.py` as one Triton launch. A copy by torch takes twice the host time, and its cleaning three launches."""

import math
from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_hal.fallbacks.triton.common.arguments import Value
from attn_hal.fallbacks.triton.program import Program, load_program
from attn_hal.fallbacks.triton.run import kernel_of
from attn_hal.fallbacks.triton.target import portable_target

_BLOCK = tl.constexpr(512)
_ANY_WORD = range(-(2**31), 2**31)


@triton.jit
def _repack(pointers: Value, sizes: Value, facts: tl.constexpr) -> None:
    given, varlen = pointers
    count, rows, columns, outer_stride, row_stride, least, end = sizes
    at = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    row = at // columns
    word = tl.load(given + row // rows * outer_stride + row % rows * row_stride + at % columns, at < count)
    tl.store(varlen + at, tl.where((word >= least) & (word < end), word, -1), at < count)


PROGRAM = Program(_repack, (("*i32", "*i32"), ("i64",) * 7, None))


def in_one_launch(
    shape: Sequence[int], strides: Sequence[int], device: torch.device, kept: range | None = None
) -> Callable[[Tensor], Tensor]:
    """Reads a tensor's memory as three axes of float32; or with `kept` of int32, which become -1 outside that range."""
    target, count = portable_target(device), math.prod(shape)
    dtype, words = (torch.float32, _ANY_WORD) if kept is None else (torch.int32, kept)
    sizes = (count, *shape[1:], *strides[:2], words.start, words.stop)
    launch = load_program(PROGRAM, target).launch
    kernel = kernel_of(target, (0, (shape, dtype)), (1,), [(launch, -(-count // _BLOCK.value), (sizes,))])
    return lambda given: kernel((given,))[0]
