"""The per-call path: allocate the results, gather the pointers, launch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from attn_hal.fallbacks.triton.common.arguments import Sizes
from attn_hal.fallbacks.triton.cuda_launch import PackedLaunch, launch_address
from attn_hal.fallbacks.triton.program import Launch, on_stream, prepared
from attn_hal.fallbacks.triton.sizes import input_getter, input_positions
from attn_hal.fallbacks.triton.target import Target
from attn_hal.hal.fastpath.runner import Operand, runner
from attn_hal.hal.provider import Kernel
from attn_hal.hal.request import Op, Request


class Step(NamedTuple):
    launch: Launch
    programs: int
    sizes: Sizes
    scratch_floats: int = 0


def _scratch_allocator(device: torch.device) -> tuple[Callable[[int, int], int], Callable[[int], object]]:
    """Scratch memory comes from torch's allocator in each call, so it belongs to the call's stream or graph."""
    if device.type == "cuda":
        # These skip making a tensor, which would cost a tenth of the whole call.
        return torch._C._cuda_cudaCachingAllocator_raw_alloc, torch._C._cuda_cudaCachingAllocator_raw_delete
    held: dict[int, torch.Tensor] = {}

    def allocate(size: int, stream: int) -> int:
        memory = torch.empty(size, dtype=torch.uint8, device=device)
        held[memory.data_ptr()] = memory
        return memory.data_ptr()

    return allocate, held.pop


def launching(steps: Sequence[Step], example: Request, target: Target) -> Kernel:
    """A kernel that runs these steps for requests of the example's geometry."""
    inputs, device, empty = input_getter(example.op), example.query.device, torch.empty
    out_shape, out_dtype, lse_shape = example.out_shape, example.out_dtype, example.lse_shape
    wants_lse, wants_max_logits = example.return_lse, example.op is Op.SPARSE_PREFILL
    # No tile covers the rows that seqused_q leaves out, nor any row of a batch with no sequences.
    clears = example.seqused_q is not None or not steps
    writes_callers_out = example.has_plain_out and not clears
    scratch_bytes = 4 * max((step.scratch_floats for step in steps), default=0)
    allocate, release = _scratch_allocator(device)
    launches = [prepared(step.launch, step.programs, step.sizes) for step in steps]

    def run(request: Any, stream: int) -> tuple[Any, ...]:
        out = request.out if writes_callers_out else empty(out_shape, dtype=out_dtype, device=device)
        lse = empty(lse_shape, dtype=torch.float32, device=device) if wants_lse else None
        max_logits = empty(lse_shape, dtype=torch.float32, device=device) if wants_max_logits else None
        if clears:
            out.zero_()
            if lse is not None:
                lse.fill_(-torch.inf)
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in (*inputs(request), out, lse, max_logits)]
        scratch = allocate(scratch_bytes, stream) if scratch_bytes else 0
        try:
            arguments = (*pointers, scratch)
            for launch in launches:
                launch(stream, arguments)
        finally:
            if scratch:
                release(scratch)
        return (out, max_logits, lse) if wants_max_logits else (out, lse)

    kernel = on_stream(target, run)
    packed = [launch for launch in launches if isinstance(launch, PackedLaunch)]
    if clears or not packed:
        return kernel
    operands: list[Operand] = [*input_positions(example.op)]
    out_at = len(operands)
    operands.append(Request._fields.index("out") if writes_callers_out else (out_shape, out_dtype))
    operands += [(lse_shape, torch.float32) if wanted else None for wanted in (wants_lse, wants_max_logits)]
    operands.append(((scratch_bytes,), torch.uint8) if scratch_bytes else None)
    results = (out_at, out_at + 2, out_at + 1) if wants_max_logits else (out_at, out_at + 1)
    return runner(kernel, device.index, launch_address(), operands, results, [each.packed() for each in packed])
