"""SGLang's kernel packages: FA3, FA4 and FlashMLA on NVIDIA, and the attention of the XPU and CPU builds."""

from attn_hal.adapters.base import Adapter
from attn_hal.adapters.functions import ask_vendor
from attn_hal.adapters.packages import Unusable
from attn_hal.adapters.routes.fa3 import Fa3
from attn_hal.adapters.routes.fa4 import BLACKWELL, Fa4
from attn_hal.adapters.routes.mla import FlashMla
from attn_hal.adapters.routes.sgl_amx import AmxDecode, AmxExtend
from attn_hal.adapters.routes.xpu import SglXpu
from attn_hal.detect import DeviceInfo

_DISTRIBUTIONS: tuple[str, ...] = ("sglang-kernel", "sgl-kernel")


class _Fa3(Fa3):
    modules = ("sgl_kernel.flash_attn",)
    distributions = _DISTRIBUTIONS
    binaries = ("sgl_kernel/flash_ops*.so",)
    varlen_lse_keyword = "return_softmax_lse"

    def __init__(self, device: DeviceInfo) -> None:
        super().__init__(device)
        ask_vendor(self.module, ["is_fa3_supported"])


class _SeparateFa3(_Fa3):
    """Where SGLang 1.0 has moved it."""

    label = "sgl_fa3"
    modules = ("sgl_fa3",)
    distributions = ("sgl-fa3",)
    binaries = ("sgl_fa3/*.so",)


class _Fa4(Fa4):
    families = ("sm100",)
    modules = _Fa3.modules
    distributions = _DISTRIBUTIONS
    lse_keyword = "return_softmax_lse"
    fixed_options = {"ver": 4}  # noqa: RUF012

    def __init__(self, device: DeviceInfo) -> None:
        super().__init__(device)
        # From 0.4 on, ver=4 is still taken, and runs FA3.
        if getattr(self.module, "flash_attn_varlen_func_v4", None) is None:
            raise Unusable("this release has no FA4, or could not import it")


class _BundledFa4(Fa4):
    """Where SGLang 1.0 keeps it."""

    label = "SGLang's FA4"
    families = BLACKWELL
    modules = ("sglang.kernels.ops.attention.flash_attn.cute",)
    distributions = ()
    lse_keyword = "return_lse"


class _FlashMla(FlashMla):
    modules = ("sgl_kernel.flash_mla",)
    distributions = _DISTRIBUTIONS
    binaries = ("sgl_kernel/flashmla_ops*.so",)
    always_log2 = True

    def __init__(self, device: DeviceInfo) -> None:
        super().__init__(device)
        # It keeps quiet about this until it is called.
        if error := getattr(self.module, "_flashmla_import_error", None):
            raise Unusable(f"sgl_kernel.flashmla_ops raised {type(error).__name__}: {error}")


class SglKernelProvider(Adapter):
    name = "sgl_kernel"
    routes = (_SeparateFa3, _Fa3, _BundledFa4, _Fa4, _FlashMla, SglXpu, AmxDecode, AmxExtend)
