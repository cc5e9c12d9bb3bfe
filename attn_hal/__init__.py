"""The FlashAttention and FlashMLA calls of LLM serving engines, on every device.

Importing this probes no device and imports no provider, so a server may fork afterwards.
"""

import importlib
from typing import Any

from attn_hal import flash_attn, flash_mla
from attn_hal.hal.dispatch import explain
from attn_hal.hal.errors import UnsupportedError
from attn_hal.hal.policy import use
from attn_hal.merge import merge_state, merge_state_v2

__version__ = "0.1.0"
__all__ = ["UnsupportedError", "explain", "flash_attn", "flash_mla", "merge_state", "merge_state_v2", "use"]


def __getattr__(name: str) -> Any:
    """`attn_hal.transformers` works without its own import, but loads only when asked for."""
    if name == "transformers":
        return importlib.import_module("attn_hal.transformers")
    raise AttributeError(f"module 'attn_hal' has no attribute {name!r}")
