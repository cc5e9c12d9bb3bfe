"""The device that a run uses, who can serve it, and how to name it in a report."""

import importlib.metadata
import platform
import re
from contextlib import suppress
from pathlib import Path

import torch

from attn_hal.hal import registry
from attn_hal.hal.resolver import obstacle_of


def pick_device(name: str | None) -> torch.device:
    """The named device, or else the first GPU, or else the CPU."""
    default = next((kind for kind in ("cuda", "xpu") if getattr(torch, kind).is_available()), "cpu")
    try:
        device = torch.empty(0, device=name or default).device
        getattr(torch, device.type).synchronize(device)
    except (AssertionError, AttributeError, ImportError, RuntimeError) as error:
        raise ValueError(f"device {name!r} can't be used: {str(error).splitlines()[0]}") from None
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def usable_providers(device: torch.device) -> list[str]:
    """Those that the default order would ask. `torch` takes minutes on a GPU's rows, so there it must be named."""
    names = [name for name in registry.default_order() if not obstacle_of(name, device, named=False)]
    return [name for name in names if name != "torch" or device.type == "cpu"] or names


def hardware_name(device: torch.device) -> str:
    if device.type != "cpu":
        return str(getattr(getattr(torch, device.type), "get_device_name", str)(device))
    model = None
    with suppress(OSError):
        model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    threads = torch.get_num_threads()
    return f"{model[1] if model else platform.machine()}, {threads} thread{'s' * (threads > 1)}"


def versions(device: torch.device) -> dict[str, str]:
    found = {"torch": str(torch.__version__)}
    if device.type != "cpu":
        with suppress(importlib.metadata.PackageNotFoundError):
            found["triton"] = importlib.metadata.version("triton")
    return found
