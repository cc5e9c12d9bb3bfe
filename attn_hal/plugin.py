"""What a provider in another package needs. See docs/plugins.md."""

from attn_hal.detect import DeviceInfo
from attn_hal.hal.ops import Feature, MergeRequest, Op, Request, Signature
from attn_hal.hal.provider import Kernel, Planner, Provider
from attn_hal.hal.settings import device_info

__all__ = [
    "DeviceInfo",
    "Feature",
    "Kernel",
    "MergeRequest",
    "Op",
    "Planner",
    "Provider",
    "Request",
    "Signature",
    "device_info",
]
