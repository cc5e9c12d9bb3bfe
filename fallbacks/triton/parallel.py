"""Compiles many kernels at once.

Threads would not do: a third of a compile is Triton's front end, which holds the GIL. So a helper process imports
everything once and forks for each kernel, and this process then finds the kernels in Triton's disk cache.
"""

import os
import pickle
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

# The helper takes as long to start as one kernel takes to compile.
_FEWEST_KERNELS = 3
_MOST_PROCESSES = 16

# While this is set nothing is compiled. Each (program, target) that is not in the disk cache is put here instead.
wanted: ContextVar[list[Any] | None] = ContextVar("attn_hal_wanted", default=None)


class NotCompiled(BaseException):
    """Ends a job that has added to `wanted`. It is no `Exception`, so that no fallback takes it for a failure."""


def processes() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    return min(cores, _MOST_PROCESSES)


def side_by_side(job: Callable[[T], object], items: Iterable[T]) -> None:
    """Call `job` on each item, with the kernels that they need compiled in parallel.

    A job that meets a kernel not yet compiled is stopped there, and run again later. Jobs that call this function in
    turn have all their kernels compiled together.
    """
    if (outer := wanted.get()) is not None:
        if _unfinished(job, items, outer):
            raise NotCompiled
        return
    tried: set[Any] = set()
    # A kernel that turns out too large for the device leads to a smaller one, in the next round.
    while processes() > 1:
        items, missing = _missing(job, items, tried)
        if len(missing) < _FEWEST_KERNELS:
            break
        from attn_hal.fallbacks.triton.children import run_module, taking_turns  # They need Triton.

        with taking_turns("compile"):
            items, missing = _missing(job, items, tried)
            if missing:  # What fails there is compiled again below, where its error reaches the caller.
                run_module("attn_hal.fallbacks.triton.compile_worker", given=pickle.dumps(missing))
        tried.update(missing)
    for item in items:
        job(item)


def _unfinished(job: Callable[[T], object], items: Iterable[T], found: list[Any]) -> list[T]:
    """The items whose job needs a kernel that is not compiled. Those kernels are added to `found`."""
    stopped, token = [], wanted.set(found)
    try:
        for item in items:
            try:
                job(item)
            except NotCompiled:
                stopped.append(item)
    finally:
        wanted.reset(token)
    return stopped


def _missing(job: Callable[[T], object], items: Iterable[T], tried: set[Any]) -> tuple[list[T], list[Any]]:
    found: list[Any] = []
    return _unfinished(job, items, found), [each for each in dict.fromkeys(found) if each not in tried]
