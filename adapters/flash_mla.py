"""The `flash_mla` package: DeepSeek's releases, SGLang's `sgl-flash-mla`, and Hygon's fork for the DCU."""

from attn_hal.adapters.base import Adapter
from attn_hal.adapters.functions import ask_vendor
from attn_hal.adapters.routes.mla import FlashMla
from attn_hal.detect import DeviceInfo


class _FlashMla(FlashMla):
    families = (*FlashMla.families, "dcu")
    modules = ("flash_mla",)
    distributions = ("sgl-flash-mla", "flash-mla")
    binaries = ("flash_mla/*.so", "flash_mla_*.so")

    def __init__(self, device: DeviceInfo) -> None:
        super().__init__(device)
        ask_vendor(self.module, ["has_legacy"])  # sgl-flash-mla can be built without the kernels that we use.


class FlashMlaProvider(Adapter):
    name = "flash_mla"
    routes = (_FlashMla,)
