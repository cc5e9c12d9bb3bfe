"""The device probe."""

import functools
import os

import torch

from attn_hal.detect.device import DeviceInfo

__all__ = ["DeviceInfo", "probe"]


@functools.cache
def probe(device: torch.device, override: str | None = None) -> DeviceInfo:
    """Describe a device. `override` is the kind that the user says it is."""
    if device.type != "cuda":
        return DeviceInfo(device.type, device.type, "generic", os.cpu_count() or 1)
    facts = torch.cuda.get_device_properties(device)
    fp8 = (torch.float8_e4m3fn, torch.float8_e5m2) if (facts.major, facts.minor) >= (8, 9) else ()
    arch = f"sm_{facts.major}{facts.minor}"
    return DeviceInfo(
        "cuda", facts.name, arch, facts.multi_processor_count, facts.shared_memory_per_block_optin, 32, fp8
    )
