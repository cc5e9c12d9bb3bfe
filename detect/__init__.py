"""The device probe: `facts` reads the machine, and `classify` says what that means."""

import functools

import torch

from attn_hal.detect import facts
from attn_hal.detect.classify import classify
from attn_hal.detect.device import KINDS, DeviceInfo
from attn_hal.detect.facts import visible_devices

__all__ = ["KINDS", "DeviceInfo", "probe", "visible_devices"]


@functools.cache
def probe(device: torch.device, override: str | None = None) -> DeviceInfo:
    """Describe a device. `override` is the kind that the user says it is."""
    return classify(facts.gather(device), override)
