"""Plans the indexer's logits and its top-k."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attn_hal.fallbacks.triton.config import ceil_div, padded
from attn_hal.fallbacks.triton.parallel import side_by_side
from attn_hal.fallbacks.triton.portable.logits import LogitsConfig, LogitsPointers, LogitsSizes, indexer_logits
from attn_hal.fallbacks.triton.portable.topk import TopkConfig, TopkPointers, TopkSizes, exact_topk
from attn_hal.fallbacks.triton.program import Program, load_program, pointer_type
from attn_hal.fallbacks.triton.run import kernel_of
from attn_hal.fallbacks.triton.target import Target
from attn_hal.hal.ops import Feature, LogitsRequest, Op, Signature, TopkRequest
from attn_hal.hal.provider import Kernel, Planner
from attn_hal.hal.tensors import extent, span, table_row_capacity

_MAX_HEADS, _MAX_DIM, _Q_TILE = 128, 256, 128 * 128  # The last, in float16, is half of the least shared memory.
_PROGRAMS_PER_SM, _MOST_TILES = 16, 64  # A program takes no more than so many tiles of a row's full width.
_TOPK_TYPES = TopkPointers._make(["*i32"] * 7), TopkSizes._make(["i64"] * 5 + ["i32"] * 6)
TOPK_PROGRAM = Program(exact_topk, (*_TOPK_TYPES, TopkConfig(block=4096)), warps=16)


def refusals(signature: Signature) -> list[str]:
    heads, dim = padded(signature.heads), padded(signature.dim, 32)
    if signature.op is Op.TOPK or (heads <= _MAX_HEADS and dim <= _MAX_DIM and heads * dim <= _Q_TILE):
        return []
    return [f"takes up to {_MAX_HEADS} heads of size {_Q_TILE // _MAX_HEADS}, or {_Q_TILE // _MAX_DIM} of {_MAX_DIM}"]


def token_counts(signature: Signature) -> list[int]:
    """How many tokens a program may take, rising. Each count has a kernel of its own, which may round differently."""
    heads, dim = padded(signature.heads), padded(signature.dim, 32)
    counts = [count for count in (1, 2, 4) if count * heads <= min(_MAX_HEADS, _Q_TILE // dim)]
    if Feature.BATCH_INVARIANT in signature.features:
        return counts[:1]
    return counts[-1:] if signature.op is Op.LOGITS else counts


@functools.cache
def logits_program(signature: Signature, dtype: torch.dtype, relative: bool, tokens: int, target: Target) -> Program:
    heads, dim = padded(signature.heads), padded(signature.dim, 32)
    codes, stride = pointer_type(torch.uint8, signature.aligned), "i64" + ":16" * signature.aligned
    pointers = LogitsPointers(codes, codes, "*fp32", "*i32", pointer_type(dtype), "*i32", "*fp32", "*i32")
    sizes = LogitsSizes._make([stride] * 4 + ["i64"] * 6 + ["i32"] * 5)
    block = 128 if dim <= 128 and target.backend != "hip" else 64
    paging = signature.page_size or 0, relative
    config = LogitsConfig(signature.heads, heads, signature.dim, dim, tokens, block, *paging, target.converts_e4m3fn)
    warps, stages = 8 if tokens * heads * block > 64 * 128 else 4, 3 if target.backend == "cuda" else 1
    return Program(indexer_logits, (pointers, sizes, config), warps, stages)


class LogitsPlanner(Planner):
    def __init__(self, signature: Signature, target: Target) -> None:
        self._signature, self._target, self._counts = signature, target, token_counts(signature)

    def plan(self, request: LogitsRequest) -> Kernel:
        kernel = self._plan(request, self._signature)
        if request.page_table is not None or not self._signature.aligned:
            return kernel
        unaligned = replace(self._signature, aligned=False)

        def checking_address(request: LogitsRequest) -> tuple[Any, ...]:
            return (self._plan(request, unaligned) if request.k.data_ptr() % 16 else kernel)(request)

        return checking_address

    def warm(self, request: LogitsRequest) -> None:
        programs = [self._program(request, self._signature, tokens) for tokens in self._counts]
        side_by_side(lambda program: load_program(program, self._target), programs)

    def _program(self, request: LogitsRequest, signature: Signature, tokens: int) -> Program:
        return logits_program(signature, request.logits.dtype, bool(request.relative), tokens, self._target)

    def _plan(self, request: LogitsRequest, signature: Signature) -> Kernel:
        q, k, table, width = request.q, request.k, request.page_table, request.logits.shape[1]
        (batch, queries), leading = (1, len(q)) if table is None else q.shape[:2], (0,) * (table is None)
        tokens = next((count for count in self._counts if count >= queries), self._counts[-1])
        program, groups = self._program(request, signature, tokens), batch * ceil_div(queries, tokens)
        keys = len(k) if table is None else min(width, table_row_capacity(table) * k.shape[1]) * (len(k) > 0)
        tiles = ceil_div(min(width, keys), program.arguments[2].block_n)
        filling = ceil_div(self._target.num_sms * _PROGRAMS_PER_SM, max(groups, 1))
        splits = min(tiles, max(filling, tiles // _MOST_TILES))
        q_strides = [stride * (size > 1) for size, stride in zip(q.shape[:-1], q.stride(), strict=False)]
        rows = request.weights.stride(0), *leading, *request.ends.stride(), request.logits.stride(0)
        sizes = *leading, *q_strides, k.stride(0), *rows, *_table_sizes(table), len(k) - 1, queries, keys, width, splits
        step = load_program(program, self._target).launch, groups * splits, (LogitsSizes._make(sizes),)
        return _filling(self._target, request, LogitsPointers._fields, "logits", step)


class TopkPlanner(Planner):
    def __init__(self, target: Target) -> None:
        self._target = target

    def plan(self, request: TopkRequest) -> Kernel:
        scores, out = request.scores, request.out
        sizes = scores.stride(0), *out.stride(), *_table_sizes(request.page_table), scores.shape[1], out.shape[1]
        page_size = 0 if request.page_table is None else int(request.page_size)
        given = [int(each is not None) for each in (request.row_starts, request.row_to_batch, request.offsets)]
        launch = load_program(TOPK_PROGRAM, self._target).launch
        step = launch, len(out) * (out.shape[1] > 0), (TopkSizes._make((*sizes, page_size, *given)),)
        return _filling(self._target, request, TopkPointers._fields, "out", step)


def _table_sizes(table: Tensor | None) -> tuple[int, int]:
    """The row stride, and the last entry that may be read. Only a narrow view's geometry holds its storage's end."""
    if table is None or not table.numel():
        return 0, -1
    return table.stride(0), (extent(table) if table_row_capacity(table) > table.shape[1] else span(table)) - 1


def _filling(target: Target, request: Any, operands: tuple[str, ...], result: str, step: Any) -> Kernel:
    return kernel_of(target, [request._fields.index(name) for name in operands], [operands.index(result)], [step])
