"""The per-call path of every kernel: allocate the results, gather the pointers, launch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from attn_hal.fallbacks.triton.common.arguments import Sizes
from attn_hal.fallbacks.triton.cuda_launch import CudaLaunch
from attn_hal.fallbacks.triton.program import Launch
from attn_hal.fallbacks.triton.sizes import input_positions
from attn_hal.fallbacks.triton.target import Target
from attn_hal.hal.devices import on_own_device
from attn_hal.hal.fastpath.runner import Operand, runner
from attn_hal.hal.ops import Op, Request
from attn_hal.hal.provider import Kernel

_OUT = Request._fields.index("out")


class Step(NamedTuple):
    launch: Launch
    programs: int
    sizes: Sizes
    scratch_floats: int = 0


def kernel_of(
    target: Target, operands: Sequence[Operand], results: Sequence[int], steps: Sequence[tuple[Launch, int, Any]]
) -> Kernel:
    """A kernel that takes a tuple, launches on the operands, and returns those that `results` number.

    A step is a launch, its number of programs and its tuples of sizes. Memory comes from torch in each call, and so
    belongs to the call's stream or graph.
    """
    device = target.device
    assert device is not None
    launches = [launch for launch, programs, _ in steps if programs]
    prepared = [launch.prepare(programs, *sizes) for launch, programs, sizes in steps if programs]
    in_python = functools.partial(_python_runner(device), operands, results, launches, prepared)
    entries = [launch.entry for launch in launches if isinstance(launch, CudaLaunch)]
    if not launches or len(entries) < len(launches):
        return in_python
    return runner(in_python, device.index, entries[0], operands, results, prepared)


@functools.cache
def _python_runner(device: torch.device) -> Callable[..., tuple[Any, ...]]:
    def run(operands: Any, results: Any, launches: Any, prepared: Any, fields: Sequence[Any]) -> tuple[Any, ...]:
        tensors = [
            fields[each] if type(each) is int else each and torch.empty(each[0], dtype=each[1], device=device)
            for each in operands
        ]
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        for launch, each in zip(launches, prepared, strict=True):
            launch.start(each, pointers)
        return tuple([tensors[place] for place in results])

    return on_own_device(run, device)


def launching(steps: Sequence[Step], example: Request, target: Target) -> Kernel:
    """An attention kernel that runs these steps for requests of the example's geometry."""
    inputs, sparse_prefill = input_positions(example.op), example.op is Op.SPARSE_PREFILL
    new_out = example.out_shape, example.out_dtype
    new_lse = (example.lse_shape, torch.float32) if example.return_lse or sparse_prefill else None
    # No tile covers the rows that seqused_q leaves out, nor any row of a batch with no sequences.
    clears = example.seqused_q is not None or not steps
    out: Operand = len(example) if clears else _OUT if example.has_plain_out else new_out
    lse: Operand = len(example) + 1 if clears else new_lse
    floats = max([step.scratch_floats for step in steps], default=0)
    scratch = ((floats,), torch.float32) if floats else None
    at = len(inputs)
    kernel = kernel_of(
        target,
        (*inputs, out, lse, new_lse if sparse_prefill else None, scratch),
        (at, at + 2, at + 1) if sparse_prefill else (at, at + 1),
        [(step.launch, step.programs, (step.sizes,)) for step in steps],
    )
    if not clears:
        return kernel

    def on_cleared_results(request: Request) -> tuple[Any, ...]:
        out = torch.zeros(new_out[0], dtype=new_out[1], device=target.device)
        lse = new_lse and torch.full(new_lse[0], request.empty_lse, dtype=torch.float32, device=target.device)
        return kernel((*request, out, lse))

    return on_cleared_results
