"""Counters in shared memory, which threads address one by one, in their own program or another of its cluster.

Gluon has no atomic on shared memory, no vote and no access across a cluster, so these are PTX. A tensor here has a
value for each thread, as (warps, lanes), and a cell is the address of an int32.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attn_hal.fallbacks.triton.common.arguments import MAX_CLUSTER, Value
from attn_hal.fallbacks.triton.sm90.pipeline import columns_of, group_barrier, rows_of


@gluon.constexpr_function
def _block(code: Any, *values: Any) -> Any:
    return "{ .reg .pred p; .reg .b32 r; " + code.format(*values) + " }"


@gluon.constexpr_function
def _constraints(operands: Any) -> Any:
    return "=r," + "r," * operands + "~{memory}"


@gluon.jit
def _ptx(CODE: gl.constexpr, operands: Value) -> Value:
    values: Value = ()
    for index in gl.static_range(len(operands)):
        values += (gl.to_tensor(operands[index]).to(gl.int32),)
    return gl.inline_asm_elementwise(_block(CODE), _constraints(len(values)), values, gl.int32, is_pure=False, pack=1)


@gluon.jit
def warps_and_lanes() -> Value:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [gl.num_warps(), 1], [1, 0])
    warps, lanes = rows_of(gl.num_warps(), LAYOUT)[:, None], columns_of(32, LAYOUT)[None, :]
    return warps + 0 * lanes, lanes + 0 * warps


@gluon.jit
def in_every_warp(COUNT: gl.constexpr) -> Value:
    """A range that each warp holds whole, so that a sum over it is a scalar that needs no barrier."""
    return gl.arange(0, COUNT, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def allocate_cells(COUNT: gl.constexpr) -> Value:
    """The first of so many cells, which hold anything."""
    code: gl.constexpr = _block(".shared .align 16 .b32 cells[{}]; mov.u32 $0, cells;", COUNT)
    return gl.inline_asm_elementwise(code, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def read(cells: Value) -> Value:
    return _ptx("ld.shared.b32 $0, [$1];", (cells,))


@gluon.jit
def write(cells: Value, values: Value, wanted: Value) -> None:
    _ptx("setp.ne.u32 p, $3, 0; @p st.shared.b32 [$1], $2;", (cells, values, wanted))


@gluon.jit
def count(cells: Value) -> None:
    """Add 1. The hardware merges a warp's lanes that name one cell."""
    _ptx("red.shared.add.u32 [$1], 1;", (cells,))


@gluon.jit
def read_from(piece: Value, cells: Value, wanted: Value) -> Value:
    """The cells of a program of the cluster, or 0."""
    load: gl.constexpr = "mapa.shared::cluster.u32 r, $2, $1; mov.u32 $0, 0; @p ld.shared::cluster.b32 $0, [r];"
    return _ptx("setp.ne.u32 p, $3, 0; " + load, (gl.where(wanted, piece, 0), cells, wanted))


@gluon.jit
def read_sum(pieces: Value, cells: Value, wanted: Value) -> Value:
    """The sum of a cell over the cluster's programs, or 0."""
    if pieces == 1:
        total = gl.where(wanted, read(cells), 0)
    else:
        total = read_from(0, cells, wanted) + read_from(1, cells, wanted)
        if pieces > 2:
            for piece in gl.static_range(2, MAX_CLUSTER):
                total += read_from(piece, cells, wanted & (piece < pieces))
    return total


@gluon.jit
def add(cells: Value, values: Value, wanted: Value) -> None:
    _ptx("setp.ne.u32 p, $3, 0; @p red.shared.add.u32 [$1], $2;", (cells, values, wanted))


@gluon.jit
def cluster_arrive() -> None:
    """Publishes only this program's shared memory, which spares a fence on global memory."""
    _ptx("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;", ())


@gluon.jit
def cluster_wait() -> None:
    _ptx("barrier.cluster.wait;", ())


@gluon.jit
def ballot(votes: Value) -> Value:
    """A bit for each lane of the warp."""
    return _ptx("setp.ne.u32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1;", (votes,))


@gluon.jit
def bits_set(words: Value) -> Value:
    return gl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [words], gl.int32, is_pure=True, pack=1)


@gluon.jit
def warp_sum(values: Value) -> Value:
    return _ptx("redux.sync.add.s32 $0, $1, -1;", (values,))


@gluon.jit
def _add(a: Value, b: Value) -> Value:
    return a + b


@gluon.jit
def cumsum(values: Value, AXIS: gl.constexpr) -> Value:
    return gl.associative_scan(values, AXIS, _add)


@gluon.jit
def sum_before(cells: Value, values: Value) -> Value:
    """The sum over earlier threads, and over all. It needs 32 cells, and a barrier before they are used again."""
    warps, lanes = warps_and_lanes()
    rising = cumsum(values, 1)
    write(cells + 4 * warps, rising, lanes == 31)
    group_barrier()
    earlier = warp_sum(gl.where(lanes < warps, read(cells + 4 * lanes), 0))
    return earlier + rising - values, gl.sum(read(cells + 4 * in_every_warp(gl.num_warps())), 0)
