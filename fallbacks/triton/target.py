"""The chip that kernels are compiled and sized for."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton

from attn_hal.fallbacks.triton import compat
from attn_hal.hal.settings import device_info


@dataclass(frozen=True)
class Target:
    backend: str  # cuda, hip, xpu or interpreter
    arch: Any  # as Triton spells it: 90, "gfx942"
    warp_size: int
    num_sms: int
    shared_memory: int
    device: torch.device | None = None  # None when compiling ahead of time
    gluon: bool = False

    @property
    def converts_e4m3fn(self) -> bool:
        return self.backend == "cuda" and self.arch >= 89

    @property
    def dependent_launch(self) -> bool:
        return self.backend == "cuda" and self.arch >= 90

    def __hash__(self) -> int:
        return hash((self.backend, self.device))  # XPU's arch is a dict.


@functools.cache
def target_of(device: torch.device) -> Target:
    if device.type == "cpu":
        # A few cores, so that the interpreter splits sequences as a GPU does.
        return Target("interpreter", None, 32, 6, 2**20, device)
    info = device_info(device)
    with getattr(torch, device.type).device(device):
        chip = triton.runtime.driver.active.get_current_target()
        shared_memory = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    gluon = (
        chip.backend == "cuda"
        and chip.arch == 90
        and compat.OLDEST_FOR_HOPPER <= compat.release() <= compat.NEWEST_KNOWN
    )
    return Target(chip.backend, chip.arch, chip.warp_size, info.cores, shared_memory, device, gluon)
