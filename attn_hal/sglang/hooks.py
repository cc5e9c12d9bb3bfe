"""The former home of `attn_hal.engines.sglang.hooks`."""

from attn_hal.engines.sglang.hooks import HOOKS, Hook, callbacks
from attn_hal.engines.sglang.patches import MLA_BACKEND_NAMES, require_mla_hooks

__all__ = ["HOOKS", "MLA_BACKEND_NAMES", "Hook", "callbacks", "require_mla_hooks"]
