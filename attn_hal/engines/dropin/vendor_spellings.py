"""The few functions whose meaning or name differs between vendor packages and `attn_hal.flash_mla`."""

import functools
from typing import Any

from attn_hal import flash_mla

# sgl-kernel's sparse prefill returns its LSE and largest logit in base 2.
flash_mla_sparse_fwd_base2 = functools.partial(flash_mla.flash_mla_sparse_fwd, return_log2_lse=True)


def get_mla_decoding_metadata(*args: Any, use_legacy: bool = True, **kwargs: Any) -> tuple[Any, Any]:
    """sgl-flash-mla's name for the tensor style of metadata. `use_legacy` only picks one of its builds."""
    return flash_mla.get_mla_metadata(*args, **kwargs)
