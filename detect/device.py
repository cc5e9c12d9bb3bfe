"""What kernels and adapters need to know about one device."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class DeviceInfo:
    kind: str  # cuda, rocm, dcu, xpu, amx, cpu, or torch's device type for anything else
    name: str
    arch: str  # such as sm_90, gfx942 or avx512
    cores: int  # multiprocessors, compute units, Xe cores or CPU cores
    shared_memory: int = 0  # bytes that one block may use
    warp_size: int = 0
    fp8_dtypes: tuple[torch.dtype, ...] = ()  # those that the hardware converts
