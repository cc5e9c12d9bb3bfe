"""The indexer's logits. A program is one warp group, and several share a multiprocessor.

The key blocks of a section's groups of tokens are laid end to end, and each of its programs takes an equal share, so
ragged lengths need no plan. In the product a key is a row and a head is a column. Tokens alternate every two columns,
which gives a thread heads of one token, so that little of the sum over heads passes between threads.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from attn_hal.fallbacks.triton.common.arguments import Value
from attn_hal.fallbacks.triton.common.dependent_launch import wait_for_previous_kernel
from attn_hal.fallbacks.triton.common.logits import (
    SECTION,
    load_ranges,
    locate,
    locate_entries,
    locate_heads,
    locate_rows,
    place_of,
)
from attn_hal.fallbacks.triton.sm90.counters import cumsum
from attn_hal.fallbacks.triton.sm90.pipeline import (
    PLAIN,
    async_load,
    columns_of,
    copy_layout,
    copy_rows,
    group_barrier,
    mma_layout,
    operand_buffers,
    prefetch_lines,
    reinterpret,
    rows_of,
)

_COPY = gl.constexpr(copy_layout(gl.uint8))
_BY_THREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
_PART = gl.constexpr(128)  # columns that are summed while the next are multiplied
_OVERHEAD = gl.constexpr(2)  # what starting a group costs, in blocks


class _Buffers(NamedTuple):
    q: Value
    k: Value
    scales: Value
    pages: Value


@gluon.constexpr_function
def _whole_rows(columns: Any) -> Any:
    return gl.BlockedLayout([1, columns], [32, 1], [4, 1], [1, 0])


@gluon.jit
def _find_share(P: Value, S: Value, C: gl.constexpr, GROUPS: gl.constexpr) -> Value:
    """This program's first group, how far into that group's cost its share starts, and the share's size."""
    LAYOUT: gl.constexpr = _whole_rows(C.tokens)
    first = gl.program_id(0) // S.splits * SECTION
    groups = first + rows_of(GROUPS, LAYOUT)
    sequence, token = place_of(S, C, gl.minimum(groups, S.groups - 1))
    starts, ends = load_ranges(P, S, C, sequence[:, None], token[:, None] + columns_of(C.tokens, LAYOUT)[None, :])
    blocks = gl.cdiv(gl.maximum(gl.max(ends, 1) - gl.min(starts, 1), 0), C.block_n)
    costs = gl.convert_layout(gl.where(groups < S.groups, blocks + _OVERHEAD, 0), _BY_THREAD, assert_trivial=True)
    total = gl.sum(costs, 0)
    share = gl.cdiv(total, S.splits)
    begin = gl.program_id(0) % S.splits * share
    passed = cumsum(costs, 0) <= begin
    skipped = begin - gl.sum(gl.where(passed, costs, 0), 0)
    return first + gl.sum(passed.to(gl.int32), 0), skipped, gl.minimum(share, total - begin)


@gluon.jit
def _token_and_head(C: gl.constexpr, first_token: Value, columns: Value) -> Value:
    return first_token + columns // 2 % C.tokens, columns // (2 * C.tokens) * 2 + columns % 2


@gluon.jit
def _copy_pages(P: Value, S: Value, C: gl.constexpr, pages: Value, sequence: Value, start: Value, end: Value) -> None:
    """A block's page numbers are copied as its keys are. A plain load would return only after the keys in flight."""
    if C.page_size > 0:
        keys = start + gl.arange(0, pages.shape[0], _BY_THREAD)
        async_load(pages, locate_entries(P, S, C, sequence, keys), keys < end)


@gluon.jit
def _read_pages(C: gl.constexpr, pages: Value) -> Value:
    """For the threads that copy values, and for those that copy scales."""
    if C.page_size % C.block_n == 0:
        for_scales = pages.load(_BY_THREAD).item() if C.page_size > 0 else gl.to_tensor(0)
        for_values = for_scales
    else:
        for_values, for_scales = pages.load(gl.SliceLayout(1, _COPY)), pages.load(_BY_THREAD)
    return for_values, for_scales


@gluon.jit
def _copy_block(P: Value, S: Value, C: gl.constexpr, buffers: Value, stage: Value, block: Value, pages: Value) -> None:
    """A stage also gets the pages of the block that will be copied while this one is scored."""
    sequence, start, end = block
    start = start & -C.block_n if C.page_size > 0 else start  # It changes nothing, but tells the compiler.
    keys, each = start + rows_of(C.block_n, _COPY), start + gl.arange(0, C.block_n, _BY_THREAD)
    copy_rows(buffers.k.index(stage), locate(P, S, C, keys, pages[0])[0], keys < end, 0, C.dim)
    async_load(buffers.scales.index(stage), locate(P, S, C, each, pages[1])[1], each < end)
    _copy_pages(P, S, C, buffers.pages.index(stage), sequence, start + (C.stages - 1) * C.block_n, end)
    async_copy.commit_group()


@gluon.jit
def _fp8(buffer: Value) -> Value:
    return reinterpret(buffer, gl.float8e4nv, buffer.shape, buffer.layout)


@gluon.jit
def _sum_heads(C: gl.constexpr, scores: Value, weights: Value) -> Value:
    COLUMNS: gl.constexpr = scores.shape[1]
    terms = (gl.maximum(scores, 0.0) * weights[None, :]).reshape([C.block_n, COLUMNS // (2 * C.tokens), C.tokens, 2])
    return gl.sum(terms.permute((0, 2, 1, 3)).reshape([C.block_n, C.tokens, COLUMNS // C.tokens]), 2)


@gluon.jit
def _multiply(buffers: Value, stage: Value, PART: gl.constexpr, zeros: Value) -> Value:
    heads = _fp8(buffers.q.index(PART)).permute((1, 0))
    return warpgroup_mma(_fp8(buffers.k.index(stage)), heads, zeros, use_acc=False, is_async=True)


@gluon.jit
def _score_blocks(P: Value, S: Value, C: gl.constexpr, buffers: Value, place: Value, begin: Value, end: Value) -> None:
    """Write a group's logits for the keys from `begin` up to `end`."""
    sequence, first_token = place
    PARTS: gl.constexpr = buffers.q.shape[0]
    COLUMNS: gl.constexpr = buffers.q.shape[1]
    SCORES: gl.constexpr = mma_layout(COLUMNS, 32)
    AHEAD: gl.constexpr = C.stages - 1
    zeros = gl.zeros([C.block_n, COLUMNS], gl.float32, SCORES)
    for block in gl.static_range(AHEAD):
        _copy_pages(P, S, C, buffers.pages.index(block), sequence, begin + block * C.block_n, end)
    async_copy.commit_group()
    weights: Value = ()
    for part in gl.static_range(PARTS):
        token, head = _token_and_head(C, first_token, part * COLUMNS + rows_of(COLUMNS, _COPY))
        q_rows, _q_weights, used = locate_heads(P, S, C, sequence, token, head)
        copy_rows(buffers.q.index(part), q_rows, used, 0, C.dim)
        owner, number = _token_and_head(C, first_token, part * COLUMNS + columns_of(COLUMNS, SCORES))
        _q_rows, cells, exists = locate_heads(P, S, C, sequence, owner, number)
        weights += (gl.load(cells, mask=exists, other=0.0),)
    LOGITS: gl.constexpr = _sum_heads(C, zeros, weights[0]).type.layout
    tokens = first_token + columns_of(C.tokens, LOGITS)[None, :]
    starts, ends = load_ranges(P, S, C, sequence, tokens)
    rows = locate_rows(P, S, C, sequence, tokens, starts)
    if C.page_size > 0:
        async_copy.wait_group(0)
        group_barrier()
    first_pages: Value = ()
    for block in gl.static_range(AHEAD):
        first_pages += (_read_pages(C, buffers.pages.index(block)),)
    if C.page_size > 0:
        group_barrier()
    for block in gl.static_range(AHEAD):
        _copy_block(P, S, C, buffers, block, (sequence, begin + block * C.block_n, end), first_pages[block])
    stage, last_stage = gl.to_tensor(0), gl.to_tensor(AHEAD)
    for start in range(begin, end, C.block_n):
        async_copy.wait_group(AHEAD - 1)
        group_barrier()
        scale = buffers.scales.index(stage).load(gl.SliceLayout(1, LOGITS))
        pages = _read_pages(C, buffers.pages.index(stage))
        upcoming = sequence, start + AHEAD * C.block_n, end
        if PARTS > 1:
            _copy_block(P, S, C, buffers, last_stage, upcoming, pages)
        first = _multiply(buffers, stage, 0, zeros)
        if PARTS > 1:
            second = _multiply(buffers, stage, 1, zeros)
        else:  # Memory sets the pace, so the copies stall, and the product should not wait for them.
            _copy_block(P, S, C, buffers, last_stage, upcoming, pages)
        sums = _sum_heads(C, warpgroup_mma_wait(PARTS - 1, deps=[first]), weights[0])
        if PARTS > 1:
            sums += _sum_heads(C, warpgroup_mma_wait(0, deps=[second]), weights[1])
        keys = start + rows_of(C.block_n, LOGITS)[:, None]
        logits = (sums * scale[:, None]).to(P.logits.dtype.element_ty)
        gl.store(rows + keys, logits, mask=(keys >= starts) & (keys < ends))
        stage, last_stage = gl.where(stage == AHEAD, 0, stage + 1), stage
    async_copy.wait_group(0)
    group_barrier()


@gluon.jit
def hopper_logits(P: Value, S: Value, C: gl.constexpr) -> None:
    COLUMNS: gl.constexpr = C.tokens * C.heads_padded
    buffers = _Buffers(
        operand_buffers(gl.uint8, max(COLUMNS // _PART, 1), min(COLUMNS, _PART), C.dim_padded),
        operand_buffers(gl.uint8, C.stages, C.block_n, C.dim_padded),
        gl.allocate_shared_memory(gl.float32, [C.stages, C.block_n], PLAIN),
        gl.allocate_shared_memory(gl.int32, [C.stages, 1 if C.page_size % C.block_n == 0 else C.block_n], PLAIN),
    )
    if C.page_size > 0:
        # The first key waits for the lengths and then for the table. A small table can be in L2 by then.
        lines = gl.program_id(0) * 4 + gl.arange(0, 4, _BY_THREAD)
        prefetch_lines(P.page_table + 32 * lines, 32 * lines <= S.last_entry)
        prefetch_lines(P.ends + 32 * lines, 32 * lines < S.groups)
    wait_for_previous_kernel(C)
    if S.groups <= 32:  # Each warp can then find the share for itself, with no barrier.
        group, skipped, left = _find_share(P, S, C, 32)
    else:
        group, skipped, left = _find_share(P, S, C, SECTION)
    while (left > 0) & (group < S.groups):
        place = place_of(S, C, group)
        starts, ends = load_ranges(P, S, C, place[0], place[1] + gl.arange(0, C.tokens, _BY_THREAD))
        low, high = gl.min(starts, 0), gl.max(ends, 0)
        blocks = gl.cdiv(gl.maximum(high - low, 0), C.block_n)
        first, last = gl.maximum(skipped - _OVERHEAD, 0), gl.minimum(skipped + left - _OVERHEAD, blocks)
        if first < last:
            _score_blocks(P, S, C, buffers, place, low + first * C.block_n, gl.minimum(low + last * C.block_n, high))
        left -= blocks + _OVERHEAD - skipped
        group, skipped = group + 1, gl.to_tensor(0)
