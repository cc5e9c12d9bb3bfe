"""Dao-AILab's packages: `flash_attn_interface` (FA3), `flash_attn.cute` (FA4) and `flash_attn` (FA2)."""

from attn_hal.adapters.base import Adapter
from attn_hal.adapters.routes.fa2 import Fa2
from attn_hal.adapters.routes.fa3 import Fa3
from attn_hal.adapters.routes.fa4 import Fa4


class _Fa3(Fa3):
    modules = ("flash_attn_3.flash_attn_interface", "flash_attn_interface")
    distributions = ("flash-attn-3",)
    binaries = ("flash_attn_3/*.so",)
    varlen_lse_keyword = "return_attn_probs"


class _Fa4(Fa4):
    families = ("sm90", "sm100", "sm110", "sm120")
    modules = ("flash_attn.cute",)
    distributions = ("flash-attn-4",)
    lse_keyword = "return_lse"


class _Fa2(Fa2):
    modules = ("flash_attn",)
    distributions = ("flash-attn",)
    binaries = ("flash_attn_2_cuda*.so",)


class FlashAttnProvider(Adapter):
    name = "flash_attn"
    routes = (_Fa3, _Fa4, _Fa2)
