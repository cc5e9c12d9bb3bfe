"""Decode with at most 16 rows for each KV head, or 32 on an FP8 cache, where memory sets the pace.

A producer keeps the cache streaming across the ends of sequences, and one consumer attends to it.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attn_hal.fallbacks.triton.common.arguments import Value
from attn_hal.fallbacks.triton.common.results import clear_tokens_outside_sequences
from attn_hal.fallbacks.triton.common.schedule import first_cursor, has_work, take_work
from attn_hal.fallbacks.triton.common.work import block_count
from attn_hal.fallbacks.triton.sm90.pipeline import finish_copies, look_up_block, plan_threads
from attn_hal.fallbacks.triton.sm90.transposed import attend, load_block, make_buffers


@gluon.jit
def _produce(P: Value, S: Value, C: gl.constexpr, buffers: Value, cursor: Value) -> None:
    turn = gl.to_tensor(0)
    while tl.condition(has_work(S, C, cursor), disable_licm=True):
        work, cursor = take_work(P, S, C, cursor)
        if work.first_row >= 0:
            entries = look_up_block(P, S, C, work, 0)
            for block in range(block_count(C, work)):
                upcoming = look_up_block(P, S, C, work, block + 1)
                load_block(P, S, C, buffers, work, block, entries, turn)
                entries, turn = upcoming, turn + 1
    clear_tokens_outside_sequences(P, S, C, plan_threads())
    finish_copies()


@gluon.jit
def _consume(P: Value, S: Value, C: gl.constexpr, buffers: Value, cursor: Value) -> None:
    turn = gl.to_tensor(0)
    while tl.condition(has_work(S, C, cursor), disable_licm=True):
        work, cursor = take_work(P, S, C, cursor)
        if work.first_row >= 0:
            turn = attend(P, S, C, buffers, work, turn, False)


@gluon.jit
def decode_attention(P: Value, S: Value, C: gl.constexpr) -> None:
    buffers = make_buffers(P, C)
    cursor = first_cursor(P, S, C, plan_threads())
    gl.warp_specialize([(_consume, (P, S, C, buffers, cursor)), (_produce, (P, S, C, buffers, cursor))], [4], [80])
