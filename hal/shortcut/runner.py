"""Kernels that follow a recipe."""

from collections.abc import Callable
from typing import Any

import torch

from attn_hal.hal.provider import Kernel
from attn_hal.hal.request import Request
from attn_hal.hal.shortcut.extension import Extension

# Takes the runner, a request and the current stream, where that stream has no recipe. It serves the request, and may
# `add` a recipe to the runner.
Learner = Callable[[Any, Request, int], tuple[Any, ...]]


def can_run_on(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and not torch.version.hip)


def is_capturing_on(device: torch.device) -> Callable[[], bool]:
    return torch._C._cuda_isCurrentStreamCapturing if device.type == "cuda" else lambda: False


def runner(extension: Extension, kernel: Kernel, device: torch.device, learn: Learner | None = None) -> Any:
    """A kernel with `add(recipe, stream or None)`. `kernel` serves where none does, or another device is current."""
    if device.type == "cpu":
        return extension.Runner(kernel, learn, 0, None, lambda index: 0, is_capturing_on(device))
    current_device = torch._C._cuda_getDevice if torch.cuda.device_count() > 1 else None
    current_stream = torch._C._cuda_getCurrentRawStream
    return extension.Runner(kernel, learn, device.index, current_device, current_stream, is_capturing_on(device))
