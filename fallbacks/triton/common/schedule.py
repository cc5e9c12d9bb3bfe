"""How a program gets its work. Both schedules go by the real lengths, on the device, over a grid that ignores them."""

import triton
import triton.language as tl

from attn_hal.fallbacks.triton.common.arguments import Value
from attn_hal.fallbacks.triton.common.dependent_launch import wait_for_previous_kernel
from attn_hal.fallbacks.triton.common.line import start_on_line, take_from_line
from attn_hal.fallbacks.triton.common.queue import start_in_queue, take_from_queue


@triton.jit
def start_work(P: Value, S: Value, C: tl.constexpr, threads: Value) -> Value:
    """Where this program starts. `threads` is arange(PLAN_WIDTH)."""
    return start_in_queue(P, S) if C.tile.queued else start_on_line(P, S, C, threads)


@triton.jit
def first_cursor(P: Value, S: Value, C: tl.constexpr, threads: Value) -> Value:
    """The same, once its inputs are ready."""
    wait_for_previous_kernel(C)
    return start_work(P, S, C, threads)


@triton.jit
def has_work(S: Value, C: tl.constexpr, cursor: Value) -> Value:
    if C.tile.queued:
        more = cursor.queues_left > 0
    else:
        more = (cursor.position < cursor.end) & (cursor.index < S.schedule.end_sequence)
    return more


@triton.jit
def take_work(P: Value, S: Value, C: tl.constexpr, cursor: Value) -> Value:
    """The next work, which may be empty, and the cursor after it. From a queue, only one group of warps may take."""
    return take_from_queue(P, S, C, cursor) if C.tile.queued else take_from_line(P, S, C, cursor)
