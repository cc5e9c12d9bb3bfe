"""In place of `sgl_kernel.flash_attn`: the same names, order and defaults. See docs/api.md for the rules."""

from attn_hal.dialects.sgl_kernel import (
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    get_scheduler_metadata,
    is_fa3_supported,
)

__all__ = ["flash_attn_varlen_func", "flash_attn_with_kvcache", "get_scheduler_metadata", "is_fa3_supported"]
