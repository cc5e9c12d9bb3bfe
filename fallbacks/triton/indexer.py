"""Plans the indexer's logits and its top-k."""

import functools
import itertools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attn_hal.fallbacks.triton.common.arguments import MAX_CLUSTER
from attn_hal.fallbacks.triton.common.logits import SECTION, LogitsConfig, LogitsPointers, LogitsSizes
from attn_hal.fallbacks.triton.common.topk import TopkConfig, TopkPointers, TopkSizes
from attn_hal.fallbacks.triton.config import ceil_div, padded
from attn_hal.fallbacks.triton.parallel import side_by_side
from attn_hal.fallbacks.triton.portable.logits import indexer_logits
from attn_hal.fallbacks.triton.portable.topk import exact_topk
from attn_hal.fallbacks.triton.program import Program, load_program, pointer_type
from attn_hal.fallbacks.triton.run import kernel_of
from attn_hal.fallbacks.triton.target import Target
from attn_hal.hal.ops import Feature, LogitsRequest, Op, Signature, TopkRequest
from attn_hal.hal.provider import Kernel, Planner
from attn_hal.hal.tensors import extent, span, table_row_capacity

_MAX_HEADS, _MAX_DIM, _Q_TILE = 128, 256, 128 * 128  # The last, in float16, is half of the least shared memory.
_PROGRAMS_PER_SM, _MOST_TILES = 16, 64  # A portable program takes no more than so many tiles of a row's full width.
_SHARE = 128  # blocks that are worth a program of their own on Hopper
_TOPK_TYPES = TopkPointers._make(["*i32"] * 8), TopkSizes._make(["i64"] * 7 + ["i32"] * 4)
_LEAST_PIECE = 4096  # of a row of scores


def refusals(signature: Signature) -> list[str]:
    heads, dim = padded(signature.heads), padded(signature.dim, 32)
    if signature.op is Op.TOPK or (heads <= _MAX_HEADS and dim <= _MAX_DIM and heads * dim <= _Q_TILE):
        return []
    return [f"takes up to {_MAX_HEADS} heads of size {_Q_TILE // _MAX_HEADS}, or {_Q_TILE // _MAX_DIM} of {_MAX_DIM}"]


def planner(signature: Signature, target: Target) -> Planner:
    return TopkPlanner(target) if signature.op is Op.TOPK else LogitsPlanner(signature, target)


def _on_hopper(signature: Signature, target: Target) -> bool:
    return target.gluon and signature.aligned


def token_counts(signature: Signature, target: Target) -> list[int]:
    """How many tokens a program may take, rising. Each count has a kernel of its own, which may round differently."""
    heads, dim = padded(signature.heads), padded(signature.dim, 32)
    scale = 2 if _on_hopper(signature, target) else 1
    most = scale * min(4, min(_MAX_HEADS, _Q_TILE // dim) // heads)
    counts = [count for count in (1, 2, 4, 8) if count <= most]
    if Feature.BATCH_INVARIANT in signature.features:
        return counts[:1]
    return counts[-1:] if signature.op is Op.LOGITS else counts


@functools.cache
def logits_program(signature: Signature, dtype: torch.dtype, relative: bool, tokens: int, target: Target) -> Program:
    heads, dim = padded(signature.heads), padded(signature.dim, 32)
    codes, stride = pointer_type(torch.uint8, signature.aligned), "i64" + ":16" * signature.aligned
    pointers = LogitsPointers(codes, codes, "*fp32", "*i32", pointer_type(dtype), "*i32", "*fp32", "*i32")
    sizes = LogitsSizes._make([stride] * 4 + ["i64"] * 6 + ["i32"] * 6)
    block = 128 if dim <= 128 and target.backend != "hip" else 64
    paging = signature.page_size or 0, relative
    config = LogitsConfig(signature.heads, heads, signature.dim, dim, tokens, block, *paging, target.converts_e4m3fn)
    if _on_hopper(signature, target):
        from attn_hal.fallbacks.triton.sm90 import hopper_logits

        # Copies in flight live in the L1 cache, so where memory sets the pace a fourth stage costs more than it gives.
        config = replace(config, block_n=64, stages=3 if signature.page_size else 4, dependent_launch=True)
        registers = 128 if tokens * heads <= 64 else 168 if tokens * heads <= 128 else 255
        return Program(hopper_logits, (pointers, sizes, config), registers=registers, dependent_launch=True)
    warps, stages = 8 if tokens * heads * block > 64 * 128 else 4, 3 if target.backend == "cuda" else 1
    return Program(indexer_logits, (pointers, sizes, config), warps, stages)


class LogitsPlanner(Planner):
    def __init__(self, signature: Signature, target: Target) -> None:
        self._signature, self._target = signature, target

    def plan(self, request: LogitsRequest) -> Kernel:
        kernel = self._plan(request, self._signature)
        if request.page_table is not None or not self._signature.aligned:
            return kernel
        unaligned = replace(self._signature, aligned=False)

        def checking_address(request: LogitsRequest) -> tuple[Any, ...]:
            return (self._plan(request, unaligned) if request.k.data_ptr() % 16 else kernel)(request)

        return checking_address

    def warm(self, request: LogitsRequest) -> None:
        counts = token_counts(self._signature, self._target)
        programs = [self._program(request, self._signature, tokens) for tokens in counts]
        side_by_side(lambda program: load_program(program, self._target), programs)

    def _program(self, request: LogitsRequest, signature: Signature, tokens: int) -> Program:
        return logits_program(signature, request.logits.dtype, bool(request.relative), tokens, self._target)

    def _plan(self, request: LogitsRequest, signature: Signature) -> Kernel:
        q, k, table, width = request.q, request.k, request.page_table, request.logits.shape[1]
        (batch, queries), leading = (1, len(q)) if table is None else q.shape[:2], (0,) * (table is None)
        counts = token_counts(signature, self._target)
        tokens = next((count for count in counts if count >= queries), counts[-1])
        program, groups = self._program(request, signature, tokens), batch * ceil_div(queries, tokens)
        keys = len(k) if table is None else min(width, table_row_capacity(table) * k.shape[1]) * (len(k) > 0)
        tiles, loaded = ceil_div(min(width, keys), program.arguments[2].block_n), load_program(program, self._target)
        if _on_hopper(signature, self._target):
            # Programs that leave room to spare land unevenly. Only where five fit did four measure faster.
            resident, sets = 4 if loaded.resident == 5 else loaded.resident, ceil_div(groups, SECTION.value)
            capacity = self._target.num_sms * resident
            splits = _section_splits(tiles * min(groups, SECTION.value), sets, capacity, table is None)
        else:
            filling, sets = ceil_div(self._target.num_sms * _PROGRAMS_PER_SM, max(groups, 1)), groups
            splits = min(tiles, max(filling, tiles // _MOST_TILES))
        q_strides = [stride * (size > 1) for size, stride in zip(q.shape[:-1], q.stride(), strict=False)]
        rows = request.weights.stride(0), *leading, *request.ends.stride(), request.logits.stride(0)
        strides = *leading, *q_strides, k.stride(0), *rows, *_table_sizes(table)
        sizes = LogitsSizes._make((*strides, len(k) - 1, queries, keys, width, groups, splits))
        step = loaded.launch, sets * splits, (sizes,)
        return _filling(self._target, request, LogitsPointers._fields, ["logits"], step)


def _section_splits(most_blocks: int, sections: int, capacity: int, varlen: bool) -> int:
    """Programs for each section: enough to fill the GPU twice over with several, and else with a worthwhile share.

    A second wave evens out the ends of a long prefill. A table's width says too little of its lengths for that.
    """
    waves = 2 if varlen and most_blocks >= 2 * capacity * _SHARE else 1
    return min(most_blocks, max(most_blocks // _SHARE, 2 * capacity // max(sections, 1)), waves * capacity)


@functools.cache
def topk_program(target: Target, short: bool) -> Program:
    """On Hopper, short rows get a smaller program, of which a multiprocessor runs more."""
    if not target.gluon:
        return Program(exact_topk, (*_TOPK_TYPES, TopkConfig(block=4096)), warps=16)
    from attn_hal.fallbacks.triton.sm90 import hopper_topk

    warps, bits = (8, 11) if short else (16, 12)
    config = TopkConfig(512 * warps, bits, dependent_launch=True)
    return Program(hopper_topk, (*_TOPK_TYPES, config), warps, registers=64, dependent_launch=True)


class TopkPlanner(Planner):
    def __init__(self, target: Target) -> None:
        self._target, self._clusters = target, (1, 2, 4, MAX_CLUSTER.value) if target.gluon else (1,)

    def plan(self, request: TopkRequest) -> Kernel:
        (rows, width), out = request.scores.shape, request.out
        most = min(self._target.num_sms // max(rows, 1), ceil_div(width, _LEAST_PIECE))
        pieces = max(size for size in self._clusters if size <= max(most, 1))
        # A prefill's scores are as wide as all of its sequences together, so many rows suggest short ones.
        short = width <= max(2 * _LEAST_PIECE * pieces, 4 * rows)
        launch = load_program(topk_program(self._target, short), self._target, pieces).launch
        strides = request.scores.stride(0), *out.stride(), *request.results[-1].stride()
        page_size = 0 if request.page_table is None else int(request.page_size)
        sizes = TopkSizes._make((*strides, *_table_sizes(request.page_table), width, out.shape[1], page_size, pieces))
        step = launch, rows * pieces * (out.shape[1] > 0), (sizes,)
        return _filling(self._target, request, TopkPointers._fields, ["out", "positions"][: len(request.results)], step)

    def warm(self, request: TopkRequest) -> None:
        kinds = itertools.product({topk_program(self._target, short) for short in (False, True)}, self._clusters)
        side_by_side(lambda kind: load_program(kind[0], self._target, kind[1]), kinds)


def _table_sizes(table: Tensor | None) -> tuple[int, int]:
    """The row stride, and the last entry that may be read. Only a narrow view's geometry holds its storage's end."""
    if table is None or not table.numel():
        return 0, -1
    return table.stride(0), (extent(table) if table_row_capacity(table) > table.shape[1] else span(table)) - 1


def _filling(target: Target, request: Any, operands: tuple[str, ...], results: list[str], step: Any) -> Kernel:
    positions = [request._fields.index(name) for name in operands]
    return kernel_of(target, positions, [operands.index(name) for name in results], [step])
