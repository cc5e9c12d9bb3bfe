"""What a provider in another package needs. See docs/plugins.md."""

from attn_hal.detect import DeviceInfo
from attn_hal.hal.ops import Feature, LogitsRequest, MergeRequest, Op, Request, Signature, TopkRequest
from attn_hal.hal.provider import Kernel, Planner, Provider
from attn_hal.hal.settings import device_info

__all__ = [
    "DeviceInfo",
    "Feature",
    "Kernel",
    "LogitsRequest",
    "MergeRequest",
    "Op",
    "Planner",
    "Provider",
    "Request",
    "Signature",
    "TopkRequest",
    "device_info",
]
