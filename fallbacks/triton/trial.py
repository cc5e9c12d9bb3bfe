"""The Hopper kernels on a Triton later than any known: they are tried, and give way to the portable kernel.

The trial has a process of its own, so a kernel that faults, hangs or aborts the compiler costs the caller nothing, and
a graph capture is not disturbed.
"""

import functools
import hashlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton

from attn_hal.fallbacks.triton import compat
from attn_hal.fallbacks.triton.children import cache_folder, run_module, taking_turns
from attn_hal.hal.provider import Kernel, Planner

_warned = False


def _warn_once(what: str) -> None:
    global _warned
    if not _warned:
        _warned = True
        known = compat.spelled(compat.NEWEST_KNOWN)
        advice = f"The slower portable kernel serves. Triton {known} is the latest that this attn-hal knows."
        warnings.warn(f"attn_hal: on Triton {triton.__version__} {what}. {advice}", stacklevel=1)


@functools.cache
def failure(device: torch.device) -> str | None:
    """Why the Hopper kernels failed their trial. Triton's cache remembers a pass, for this source and release."""
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    passed = cache_folder() / f"attn_hal-{hashlib.sha256(source + triton.__version__.encode()).hexdigest()[:16]}.passed"
    with taking_turns("trial"):
        if passed.exists():
            return None
        if reason := run_module("attn_hal.cli.trial_worker", str(device)):
            _warn_once(f"the Hopper kernels failed their trial ({reason})")
        else:
            passed.touch()
        return reason


class FallingBack(Planner):
    """The trial compiles a few shapes, and a model's own may still fail to compile."""

    def __init__(self, hopper: Planner, portable: Planner) -> None:
        self._planner, self._portable = hopper, portable

    def plan(self, request: Any) -> Kernel:
        kernel: Kernel = self._attempt(lambda planner: planner.plan(request))
        return kernel

    def warm(self, request: Any) -> None:
        self._attempt(lambda planner: planner.warm(request))

    def _attempt(self, step: Callable[[Planner], Any]) -> Any:
        try:
            return step(self._planner)
        except Exception as error:
            if self._planner is self._portable:
                raise
            result = step(self._portable)
            self._planner = self._portable
            _warn_once(f"a Hopper kernel does not compile ({type(error).__name__})")
            return result
