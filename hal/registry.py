"""Providers by name, loaded on first use."""

import functools
import importlib

from attn_hal.hal.provider import Provider

# In the default order.
_BUILT_IN = {
    "flash_mla": "attn_hal.adapters.flash_mla:FlashMlaProvider",
    "vllm": "attn_hal.adapters.vllm:VllmProvider",
    "sgl_kernel": "attn_hal.adapters.sgl_kernel:SglKernelProvider",
    "flash_attn": "attn_hal.adapters.flash_attn:FlashAttnProvider",
    "ipex": "attn_hal.adapters.ipex:IpexProvider",
    "triton": "attn_hal.fallbacks.triton:TritonProvider",
    "native": "attn_hal.fallbacks.native:NativeProvider",
    "torch": "attn_hal.fallbacks.reference:TorchProvider",
}


def default_order() -> tuple[str, ...]:
    return tuple(_BUILT_IN)


@functools.cache
def load(name: str) -> Provider | str:
    """The provider, or why it could not be loaded."""
    module, _, attribute = _BUILT_IN[name].partition(":")
    try:
        provider: Provider = getattr(importlib.import_module(module), attribute)()
    except (Exception, SystemExit) as error:
        return f"failed to load: {type(error).__name__}: {error}"
    return provider
