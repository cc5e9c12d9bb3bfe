"""The current device, and whether its stream is being captured."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def is_capturing(device: torch.device) -> bool:
    """Whether work for this device is being recorded into a graph."""
    asks = getattr(getattr(torch, device.type, None), "is_current_stream_capturing", None)
    return bool(asks and asks())


def on_own_device(kernel: Callable[..., T], device: torch.device) -> Callable[..., T]:
    """The kernel, with this device current while it runs: a launch goes to the current device, not its tensors'."""
    if device.type not in ("cuda", "xpu") or getattr(torch, device.type).device_count() == 1:
        return kernel
    backend, index = getattr(torch, device.type), device.index

    def switching(*arguments: Any) -> T:
        if backend.current_device() == index:
            return kernel(*arguments)
        with backend.device(index):
            return kernel(*arguments)

    return switching
