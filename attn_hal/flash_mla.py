"""In place of `flash_mla`, `sgl_kernel.flash_mla` and vLLM's `flashmla`. See docs/api.md for the rules."""

from attn_hal.dialects.flash_mla import *  # noqa: F403
from attn_hal.dialects.flash_mla import __all__ as __all__
