"""Shared memory that producer warps fill and consumer warps drain, stage by stage.

These copies are per thread and asynchronous: they follow a page table of any page size, and put zeros in place of keys
that may hold NaN.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from attn_hal.fallbacks.triton.common.arguments import PLAN_WIDTH, Value
from attn_hal.fallbacks.triton.common.sequence import is_slot, locate_keys, look_up_keys
from attn_hal.fallbacks.triton.compat import gluon_spellings

GROUP_THREADS = gl.constexpr(128)
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
group_barrier, async_load, tma_load, reinterpret = gluon_spellings()


class Pipeline(NamedTuple):
    """A pair of barriers for each stage. Stages are used in turn: `turn` counts every use so far."""

    ready: Value
    free: Value


@gluon.jit
def make_pipeline(STAGES: gl.constexpr, FILLERS: gl.constexpr, DRAINERS: gl.constexpr) -> Value:
    ready = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(ready.index(stage), count=FILLERS)
        mbarrier.init(free.index(stage), count=DRAINERS)
    return Pipeline(ready, free)


@gluon.jit
def make_signal() -> Value:
    """A pipeline of one stage that is only ever ready. It has one barrier, since a barrier must never be left unused.

    Triton would give that one's memory to something else, which the hardware may overwrite with the barrier later.
    """
    ready = gl.allocate_shared_memory(gl.int64, [1, 1], mbarrier.MBarrierLayout())
    mbarrier.init(ready.index(0), count=1)
    return Pipeline(ready, ready)


@gluon.jit
def stage_of(pipe: Value, turn: Value) -> Value:
    return (turn.to(gl.uint32) % pipe.ready.shape[0]).to(gl.int32)


@gluon.jit
def _phase(pipe: Value, turn: Value) -> Value:
    return (turn.to(gl.uint32) // pipe.ready.shape[0]).to(gl.int32) & 1


@gluon.jit
def wait_free(pipe: Value, turn: Value) -> Value:
    mbarrier.wait(pipe.free.index(stage_of(pipe, turn)), _phase(pipe, turn) ^ 1)
    return stage_of(pipe, turn)


@gluon.jit
def wait_ready(pipe: Value, turn: Value, wanted: Value = True) -> Value:
    mbarrier.wait(ready_barrier(pipe, turn), _phase(pipe, turn), wanted)
    return stage_of(pipe, turn)


@gluon.jit
def ready_when_copied(pipe: Value, turn: Value) -> None:
    """Counts as one filler for each thread."""
    async_copy.mbarrier_arrive(ready_barrier(pipe, turn), increment_count=False)


@gluon.jit
def mark_ready(pipe: Value, turn: Value) -> None:
    """Counts as one filler, once the whole warp group has got here."""
    group_barrier()
    mbarrier.arrive(ready_barrier(pipe, turn))


@gluon.jit
def ready_barrier(pipe: Value, turn: Value) -> Value:
    return pipe.ready.index(stage_of(pipe, turn))


@gluon.jit
def hold_until_copied(pipe: Value, turn: Value) -> None:
    """Keeps the stage from being ready until every thread's copies have landed. It must come before the last filler."""
    async_copy.mbarrier_arrive(ready_barrier(pipe, turn), increment_count=True)
    group_barrier()


@gluon.jit
def expect_bytes(pipe: Value, turn: Value, BYTES: gl.constexpr, wanted: Value) -> None:
    """If wanted, counts as one filler, once TMA has brought this much."""
    mbarrier.expect(ready_barrier(pipe, turn), BYTES, wanted)


@gluon.jit
def mark_free(pipe: Value, turn: Value, wanted: Value = True) -> None:
    group_barrier()
    mbarrier.arrive(pipe.free.index(stage_of(pipe, turn)), pred=wanted)


@gluon.jit
def mark_multiplied(pipe: Value, turn: Value, wanted: Value = True) -> None:
    """`mark_free` for a stage that only finished products have read. A warp group's product ends for all its warps."""
    mbarrier.arrive(pipe.free.index(stage_of(pipe, turn)), pred=wanted)


@gluon.jit
def finish_copies() -> None:
    """A warp must not exit with copies in flight."""
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.constexpr_function
def operand_layout(shape: Any, dtype: Any) -> Any:
    return gl.NVMMASharedLayout.get_default_for(list(shape), dtype)


@gluon.jit
def operand_buffers(DTYPE: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> Value:
    """Matrix operands in shared memory; a placeholder where there are no columns."""
    if COLUMNS == 0:
        buffers = gl.to_tensor(0)
    else:
        buffers = gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, COLUMNS], operand_layout([ROWS, COLUMNS], DTYPE))
    return buffers


@gluon.jit
def as_fp8(C: gl.constexpr, buffer: Value) -> Value:
    return reinterpret(buffer, gl.float8e4nv if C.kv_fp8 == "e4m3fn" else gl.float8e5, buffer.shape, buffer.layout)


@gluon.constexpr_function
def copy_layout(dtype: Any, warps: Any = 4) -> Any:
    """Eight threads move 128 bytes of a row."""
    return gl.BlockedLayout([1, 128 // dtype.primitive_bitwidth], [4, 8], [warps, 1], [1, 0])


@gluon.constexpr_function
def mma_layout(columns: Any, depth: Any = 16) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, min(columns, 256), depth])


@gluon.jit
def rows_of(COUNT: gl.constexpr, LAYOUT: gl.constexpr) -> Value:
    return gl.arange(0, COUNT, gl.SliceLayout(1, LAYOUT))


@gluon.jit
def columns_of(COUNT: gl.constexpr, LAYOUT: gl.constexpr) -> Value:
    return gl.arange(0, COUNT, gl.SliceLayout(0, LAYOUT))


@gluon.jit
def plan_threads() -> Value:
    return gl.arange(0, PLAN_WIDTH, gl.BlockedLayout([2], [32], [gl.num_warps()], [0]))


@gluon.jit
def row_pieces(rows: Value, wanted: Value, START: gl.constexpr, WIDTH: gl.constexpr, END: gl.constexpr) -> Value:
    """Pointers to columns [START, START + WIDTH) of each row, and which of them exist."""
    layout: gl.constexpr = rows.type.layout.parent
    columns = START + columns_of(WIDTH, layout)[None, :]
    mask = wanted[:, None]
    if START + WIDTH > END:
        mask = mask & (columns < END)
    return rows[:, None] + columns, mask


@gluon.jit
def copy_rows(buffer: Value, rows: Value, wanted: Value, START: gl.constexpr, END: gl.constexpr) -> None:
    pointers, mask = row_pieces(rows, wanted, START, buffer.shape[1], END)
    async_load(buffer, pointers, mask, cache_modifier=".cg")


@gluon.jit
def prefetch_lines(addresses: Value, wanted: Value) -> None:
    code: gl.constexpr = "{ .reg .pred p; setp.ne.u32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.u32 $0, 0; }"
    gl.inline_asm_elementwise(code, "=r,l,r", [addresses, wanted.to(gl.int32)], gl.int32, is_pure=False, pack=1)


@gluon.jit
def prefetch_rows(rows: Value, wanted: Value, BYTES: gl.constexpr) -> None:
    """Start the wanted rows, of at most 1 KiB, on their way to the L2 cache. A row's eight threads take a line each."""
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0])
    rows = gl.convert_layout(rows.to(gl.int64), gl.SliceLayout(1, layout), assert_trivial=True)[:, None]
    wanted = gl.convert_layout(wanted, gl.SliceLayout(1, layout), assert_trivial=True)[:, None]
    offsets = columns_of(8, layout)[None, :] * 128
    prefetch_lines(rows + offsets, wanted & (offsets < BYTES))


@gluon.jit
def copy_spans(C: gl.constexpr, head: Value, tail: Value, stage: Value, rows: Value, wanted: Value) -> None:
    """The one or two spans of q or k."""
    copy_rows(head.index(stage), rows + C.score_offset, wanted, 0, C.dim)
    if C.dim_tail > 0:
        copy_rows(tail.index(stage), rows + C.score_offset, wanted, C.dim_head, C.dim)


@gluon.jit
def _places(P: Value, C: gl.constexpr) -> Value:
    return rows_of(C.tile.block_n, copy_layout(P.k.dtype.element_ty, gl.num_warps()))


@gluon.jit
def block_keys(P: Value, C: gl.constexpr, work: Value, block: Value) -> Value:
    return work.origin + block * C.tile.block_n + _places(P, C)


@gluon.jit
def look_up_block(P: Value, S: Value, C: gl.constexpr, work: Value, block: Value) -> Value:
    """A block's table entries. Ask a block ahead, to hide the wait."""
    return look_up_keys(P, S, C, work, work.origin + block * C.tile.block_n, _places(P, C))


@gluon.jit
def locate_block(P: Value, S: Value, C: gl.constexpr, work: Value, block: Value, entries: Value) -> Value:
    """Where each key of a block starts in K and in V, and whether to read it."""
    keys, kv_head = block_keys(P, C, work, block), work.kv_head.to(gl.int64)
    wanted = is_slot(S, C, entries) if C.sparse else keys < work.high
    if C.has_left_edge and C.block_alignment > 1:
        wanted &= keys >= work.low
    outer, token = locate_keys(S, C, work.seq, keys, entries)
    k = P.k + kv_head * S.k_head + outer * S.k_outer + token * S.k_token
    return k, k if C.v_in_k else P.v + kv_head * S.v_head + outer * S.v_outer + token * S.v_token, wanted
