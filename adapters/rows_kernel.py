"""The work of `rows.py` in one Triton launch each, where torch takes a dozen."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_hal.fallbacks.triton.common.arguments import Value
from attn_hal.fallbacks.triton.program import Program, load_program
from attn_hal.fallbacks.triton.run import kernel_of
from attn_hal.fallbacks.triton.target import portable_target
from attn_hal.hal.ops import Request
from attn_hal.hal.provider import Kernel

_BLOCK = tl.constexpr(1024)


@triton.jit
def _clear(pointers: Value, sizes: Value, facts: tl.constexpr) -> None:
    """A program for each sequence, whose empty rows are its first. A bfloat16 0 has the same bits."""
    out, offsets, lengths = pointers
    row_size, tokens, causal = sizes
    sequence = tl.program_id(0)
    first, end = tl.load(offsets + sequence).to(tl.int64), tl.load(offsets + sequence + 1).to(tl.int64)
    keys = tl.load(lengths + sequence)
    seeing = tl.where(keys <= 0, 0, tl.where(causal != 0, keys, end - first))
    stop = tl.minimum(end - seeing, tokens) * row_size
    for start in range(tl.maximum(first, 0) * row_size, stop, _BLOCK):
        at = start + tl.arange(0, _BLOCK)
        tl.store(out + at, tl.zeros([_BLOCK], tl.float16), at < stop)


@triton.jit
def _spread(pointers: Value, sizes: Value, facts: tl.constexpr) -> None:
    """A program for each query token."""
    offsets, lengths, table, row_lengths, row_table = pointers
    batch, steps, width, table_stride, page_size, least_keys, causal = sizes
    token = tl.program_id(0).to(tl.int64)
    sequence = token * 0
    for step in range(steps):  # The last sequence that starts at or before the token.
        further = sequence + (1 << (steps - 1 - step))
        start = tl.load(offsets + tl.minimum(further, batch))
        sequence = tl.where((further < batch) & (start <= token), further, sequence)
    later = tl.load(offsets + sequence + 1) - 1 - token
    keys = tl.load(lengths + sequence) - tl.where(causal != 0, later, 0)
    keys = tl.where((later < 0) | (token < tl.load(offsets)), 0, tl.maximum(keys, 0))
    tl.store(row_lengths + token, tl.maximum(keys, least_keys).to(tl.int32))
    for entry in range(0, width, _BLOCK):
        at = entry + tl.arange(0, _BLOCK)
        pages = tl.load(table + sequence * table_stride + at, (at < width) & (at * page_size < keys), 0)
        tl.store(row_table + token * width + at, pages, at < width)


CLEAR = Program(_clear, (("*fp16", "*i32", "*i32"), ("i64",) * 3, None))
SPREAD = Program(_spread, (("*i32",) * 5, ("i64",) * 7, None))


def clearer(request: Request) -> Kernel:
    """Takes the output, the query offsets and the key lengths."""
    target, shape = portable_target(request.query.device), request.query.shape
    sizes = shape[-2] * request.dim_v, shape[:-2].numel(), int(request.window[1] == 0)
    return kernel_of(target, (0, 1, 2), (0,), [(load_program(CLEAR, target).launch, request.batch, (sizes,))])


def spreader(request: Request, table: Tensor, least_keys: int) -> Kernel:
    """Takes the query offsets, the key lengths and a table like this one."""
    target, tokens, width = portable_target(request.query.device), request.query.shape[:-2].numel(), table.shape[1]
    batch, causal = request.batch, int(request.window[1] == 0)
    sizes = batch, (batch - 1).bit_length(), width, table.stride(0), request.cache.shape[1], least_keys, causal
    operands = 0, 1, 2, ((tokens,), torch.int32), ((tokens, width), torch.int32)
    return kernel_of(target, operands, (3, 4), [(load_program(SPREAD, target).launch, tokens, (sizes,))])
