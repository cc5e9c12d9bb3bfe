"""The current device, and whether its stream is being captured."""

from typing import Any

import torch

from attn_hal.hal.provider import Kernel


def is_capturing(device: torch.device) -> bool:
    """Whether work for this device is being recorded into a graph."""
    asks = getattr(getattr(torch, device.type, None), "is_current_stream_capturing", None)
    return bool(asks and asks())


def on_own_device(kernel: Kernel, device: torch.device) -> Kernel:
    """The kernel, with this device current while it runs: a launch goes to the current device, not its tensors'."""
    if device.type not in ("cuda", "xpu") or getattr(torch, device.type).device_count() == 1:
        return kernel
    backend, index = getattr(torch, device.type), device.index

    def switching(request: Any) -> tuple[Any, ...]:
        if backend.current_device() == index:
            return kernel(request)
        with backend.device(index):
            return kernel(request)

    return switching
