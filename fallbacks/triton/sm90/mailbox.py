"""How the warps that take work from the schedule tell the others of it."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attn_hal.fallbacks.triton.common.arguments import Value
from attn_hal.fallbacks.triton.common.sequence import Sequence
from attn_hal.fallbacks.triton.common.work import Work
from attn_hal.fallbacks.triton.sm90.pipeline import PLAIN, make_pipeline, mark_free, mark_ready, wait_free, wait_ready

_SEQUENCE_FIELDS, _WORK_FIELDS = gl.constexpr(len(Sequence._fields)), gl.constexpr(len(Work._fields))
_CELLS, _FIRST_ROW = gl.constexpr(16), gl.constexpr(Work._fields.index("first_row"))


class Mailbox(NamedTuple):
    cells: Value
    pipe: Value


@gluon.jit
def make_mailbox(READERS: gl.constexpr) -> Value:
    gl.static_assert(_SEQUENCE_FIELDS + _WORK_FIELDS <= _CELLS)
    return Mailbox(gl.allocate_shared_memory(gl.int32, [2 * _CELLS, 1], PLAIN), make_pipeline(2, 1, READERS))


@gluon.jit
def _store(mailbox: Value, cell: Value, value: Value) -> None:
    mailbox.cells.index(cell).store(gl.zeros([1], gl.int32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])) + value)


@gluon.jit
def _load(mailbox: Value, cell: Value) -> Value:
    return mailbox.cells.index(cell).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])).item()


@gluon.jit
def send_work(mailbox: Value, count: Value, work: Value) -> None:
    """`count` is how many were sent before."""
    first = wait_free(mailbox.pipe, count) * _CELLS
    for field in gl.static_range(1, _WORK_FIELDS):
        _store(mailbox, first + field, work[field])
    for field in gl.static_range(_SEQUENCE_FIELDS):
        _store(mailbox, first + _WORK_FIELDS + field, work.seq[field])
    mark_ready(mailbox.pipe, count)


@gluon.jit
def send_end(mailbox: Value, count: Value) -> None:
    """Readers get a work whose first row is -1."""
    _store(mailbox, wait_free(mailbox.pipe, count) * _CELLS + _FIRST_ROW, -1)
    mark_ready(mailbox.pipe, count)


@gluon.jit
def receive_work(mailbox: Value, count: Value) -> Value:
    first = wait_ready(mailbox.pipe, count) * _CELLS
    seq: Value = ()
    for field in gl.static_range(_SEQUENCE_FIELDS):
        seq += (_load(mailbox, first + _WORK_FIELDS + field),)
    work: Value = (Sequence(*seq),)
    for field in gl.static_range(1, _WORK_FIELDS):
        work += (_load(mailbox, first + field),)
    mark_free(mailbox.pipe, count)
    return Work(*work)
