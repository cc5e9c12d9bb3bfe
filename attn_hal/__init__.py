"""The FlashAttention and FlashMLA calls of LLM serving engines, on every device.

Importing this probes no device and imports no provider, so a server may fork afterwards. Its names load on first use,
so it does not import torch either: `install()` runs before an engine has set up torch's environment.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from attn_hal import flash_attn, flash_mla, indexer
    from attn_hal.cache import write_cache
    from attn_hal.distributed import merge_across_ranks
    from attn_hal.engines.install import install
    from attn_hal.hal.dispatch import explain
    from attn_hal.hal.errors import UnsupportedError
    from attn_hal.hal.policy import use
    from attn_hal.merge import merge_state, merge_state_v2
    from attn_hal.warming import warmup

__version__ = "0.1.0"
__all__ = [
    "UnsupportedError",
    "explain",
    "flash_attn",
    "flash_mla",
    "indexer",
    "install",
    "merge_across_ranks",
    "merge_state",
    "merge_state_v2",
    "use",
    "warmup",
    "write_cache",
]

_SUBMODULES = ("flash_attn", "flash_attn_2", "flash_attn_3", "flash_mla", "indexer", "transformers")
# No submodule may share a name with one of these: importing it would take that name's place.
_HOMES = {
    "UnsupportedError": "hal.errors",
    "explain": "hal.dispatch",
    "install": "engines.install",
    "merge_across_ranks": "distributed",
    "merge_state": "merge",
    "merge_state_v2": "merge",
    "use": "hal.policy",
    "warmup": "warming",
    "write_cache": "cache",
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"attn_hal.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'attn_hal' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"attn_hal.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
