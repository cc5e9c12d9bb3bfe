"""The chip that kernels are compiled and sized for."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton

from attn_hal.fallbacks.triton import compat, trial
from attn_hal.hal.settings import device_info

_TENSOR_MEMORY_COLUMNS = 512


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
    def is_hopper(self) -> bool:
        return (self.backend, self.arch) == ("cuda", 90)

    @property
    def has_fine_tanh(self) -> bool:
        """PTX promises only 11 bits. Hopper's relative error, measured over every float32, is at most 1.2e-5."""
        return self.is_hopper

    @property
    def dependent_launch(self) -> bool:
        return self.backend == "cuda" and self.arch >= 90

    def fits(self, kernel: Any) -> bool:
        """A kernel that wants more of Blackwell's tensor memory than there is compiles to a trap."""
        columns = getattr(kernel.metadata, "tmem_size", None) or 0
        return bool(kernel.metadata.shared <= self.shared_memory and columns <= _TENSOR_MEMORY_COLUMNS)

    def __hash__(self) -> int:
        return hash((self.backend, self.device))  # XPU's arch is a dict.


@functools.cache
def target_of(device: torch.device) -> Target:
    return replace(portable_target(device), gluon=hopper_obstacle(device) is None)


@functools.cache
def portable_target(device: torch.device) -> Target:
    if device.type == "cpu":
        # A few SMs, so that the interpreter splits sequences as a GPU does.
        return Target("interpreter", None, 32, 6, 2**20, device)
    with getattr(torch, device.type).device(device):
        chip = triton.runtime.driver.active.get_current_target()
        shared_memory = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    return Target(chip.backend, chip.arch, chip.warp_size, device_info(device).cores, shared_memory, device)


def hopper_obstacle(device: torch.device) -> str | None:
    """Why the Hopper kernels are not used on this device."""
    chip = portable_target(device)
    if not chip.is_hopper:
        return "the Hopper kernels need an SM90 GPU"
    if compat.release() < compat.OLDEST_FOR_HOPPER:
        return f"the Hopper kernels need Triton {compat.spelled(compat.OLDEST_FOR_HOPPER)} or later"
    if not compat.is_known() and (reason := trial.failure(device)):
        return f"the Hopper kernels failed their trial on this Triton, which is later than any known: {reason}"
    return None


def kernels_in_use(device: torch.device) -> str:
    if obstacle := hopper_obstacle(device):
        return f"the portable kernel, since {obstacle}"
    trial_note = "" if compat.is_known() else ", which passed their trial on this Triton"
    return f"the Hopper kernels{trial_note}, and the portable kernel for what they don't take"
