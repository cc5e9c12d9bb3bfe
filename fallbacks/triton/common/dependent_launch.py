"""Programmatic dependent launch: a kernel starts while the one before it drains, then waits for its results."""

import triton
import triton.language as tl


@triton.jit
def wait_for_previous_kernel(C: tl.constexpr) -> None:
    """Then let the next one start. Until this returns, global memory may be stale or still in use."""
    if C.dependent_launch:
        instructions: tl.constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(instructions, "=r,~{memory}", [], dtype=tl.int32, is_pure=False, pack=1)
