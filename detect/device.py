"""What kernels and adapters need to know about one device."""

from dataclasses import dataclass

import torch

KINDS = ("cuda", "rocm", "dcu", "xpu", "amx", "cpu")


@dataclass(frozen=True)
class DeviceInfo:
    kind: str  # one of KINDS, or torch's device type for anything else
    name: str
    arch: str  # such as sm_90, gfx942 or avx512
    cores: int  # multiprocessors, compute units, Xe cores or CPU cores
    shared_memory: int = 0  # bytes that one block may use
    warp_size: int = 0
    fp8_dtypes: tuple[torch.dtype, ...] = ()  # those that the hardware converts
    capability: tuple[int, int] | None = None  # NVIDIA only: what HIP reports under this name means something else
    notes: tuple[str, ...] = ()  # why the verdict may surprise

    @property
    def family(self) -> str:
        """Devices that run the same vendor binaries: sm80 (with 86 and 89), sm90, sm100, sm120, or the kind."""
        return f"sm{self.capability[0]}0" if self.capability else self.kind

    def __str__(self) -> str:
        return f"{self.name} ({self.kind}, {self.arch})"
