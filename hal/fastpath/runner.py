"""Kernels that allocate their results and launch CUDA functions or call a C one, with no Python in between."""

import functools
import struct
from collections.abc import Sequence
from typing import Any

import torch

from attn_hal.hal.fastpath.extension import extension
from attn_hal.hal.provider import Kernel

# A position in the tuple that the kernel is given, the shape and type of a tensor to allocate, or a null pointer.
Operand = int | tuple[Sequence[int], torch.dtype] | None

# A launch is this header, in `struct`'s notation, and then the function's parameters, which begin with the operands'
# addresses. The header is a CUlaunchConfig, the CUfunction, and two numbers for one more parameter that points into the
# last operand: its place among the parameters (0 if there is none) and its offset in that operand, both in bytes.
LAUNCH_HEADER = "7IPPIPII"


@functools.cache
def _device(index: int, launch_kernel: int) -> tuple[Any, ...]:
    current_device = torch._C._cuda_getDevice if torch.cuda.device_count() > 1 else None
    return index, current_device, torch._C._cuda_getCurrentRawStream, launch_kernel


def runner(
    in_python: Kernel,
    device_index: int,
    launch_kernel: int,
    operands: Sequence[Operand],
    results: Sequence[int],
    launches: Sequence[bytes],
) -> Kernel:
    """A kernel that does what `in_python` does, and leaves to it a failure or a call while another device is current.

    `launch_kernel` is the address of cuLaunchKernelEx, and `results` are positions among the operands.
    """
    if (loaded := extension()) is None:
        return in_python
    kernel: Kernel = loaded.Runner(in_python, _device(device_index, launch_kernel), operands, results, launches)
    return kernel


def host_runner(
    in_python: Kernel, function: int, operands: Sequence[Operand], results: Sequence[int], parameters: bytes
) -> Kernel:
    """The same for a C function on the CPU, which takes the address of `parameters` and returns 0 for success.

    Those begin with room for the operands' addresses, and then for torch's number of threads.
    """
    if (loaded := extension()) is None:
        return in_python
    launch = struct.pack(LAUNCH_HEADER, *[0] * 10, function, 0, 0) + parameters
    kernel: Kernel = loaded.Runner(in_python, (None, None, torch.get_num_threads, 0), operands, results, [launch])
    return kernel
