"""Providers by name, loaded on first use: our own, and the plug-ins of other packages."""

import functools
import importlib
import importlib.metadata
import operator
import warnings

from attn_hal.adapters import packages
from attn_hal.hal.ops import Feature, Op
from attn_hal.hal.provider import Provider
from attn_hal.hal.settings import require_known, settings, split_names

ENTRY_POINT_GROUP = "attn_hal.providers"
# In the default order.
_BUILT_IN = {
    "flash_mla": "attn_hal.adapters.flash_mla:FlashMlaProvider",
    "flashinfer": "attn_hal.adapters.flashinfer:FlashInferProvider",
    "aiter": "attn_hal.adapters.aiter:AiterProvider",
    "vllm": "attn_hal.adapters.vllm:VllmProvider",
    "sgl_kernel": "attn_hal.adapters.sgl_kernel:SglKernelProvider",
    "flash_attn": "attn_hal.adapters.flash_attn:FlashAttnProvider",
    "ipex": "attn_hal.adapters.ipex:IpexProvider",
    "deep_gemm": "attn_hal.adapters.deep_gemm:DeepGemmProvider",
    "triton": "attn_hal.fallbacks.triton:TritonProvider",
    "native": "attn_hal.fallbacks.native:NativeProvider",
    "torch": "attn_hal.fallbacks.reference:TorchProvider",
}


@functools.cache
def _plug_ins() -> dict[str, importlib.metadata.EntryPoint]:
    try:
        entries = sorted(importlib.metadata.entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name)
    except Exception as error:  # Any package's damaged metadata ends the whole listing.
        warnings.warn(f"attn_hal can't list its plug-ins: {type(error).__name__}: {error}", stacklevel=1)
        return {}
    found: dict[str, importlib.metadata.EntryPoint] = {}
    for entry in entries:
        name = "_".join(split_names([entry.name]))
        if name in _BUILT_IN or name in found:
            warnings.warn(f"attn_hal ignores the plug-in {entry.value}: the name {name!r} is taken", stacklevel=1)
        else:
            found[name] = entry
    return found


def names() -> tuple[str, ...]:
    """Every provider's name. Imports none of them."""
    return *_BUILT_IN, *_plug_ins()


def is_plug_in(name: str) -> bool:
    return name not in _BUILT_IN


@functools.cache
def default_order() -> tuple[str, ...]:
    """Each plug-in stands just ahead of the provider that its `before` names."""
    order, waiting = list(_BUILT_IN), {name: _follower(name) for name in _plug_ins()}
    while waiting:
        # Where some only name each other, the first takes the usual place.
        name = next((name for name, follower in waiting.items() if follower in order), next(iter(waiting)))
        follower = waiting.pop(name)
        order.insert(order.index(follower if follower in order else Provider.before), name)
    return tuple(order)


def _follower(name: str) -> str:
    provider = None if name in settings().disable else load(name)
    return "_".join(split_names([provider.before])) if isinstance(provider, Provider) else Provider.before


@functools.cache
def load(name: str) -> Provider | str:
    """The provider, or why it could not be loaded."""
    try:
        if name not in _BUILT_IN:
            return _load_plug_in(_plug_ins()[name])
        module, _, attribute = _BUILT_IN[name].partition(":")
        provider: Provider = getattr(importlib.import_module(module), attribute)()
    except packages.Unusable as error:
        return f"failed to load: {error}"
    except (Exception, SystemExit) as error:
        return f"failed to load: {type(error).__name__}: {error}"
    return provider


def _load_plug_in(entry: importlib.metadata.EntryPoint) -> Provider:
    module = packages.load(entry.module, distributions=(entry.dist.name,) if entry.dist else ())
    provider = operator.attrgetter(entry.attr)(module)() if entry.attr else module
    if not isinstance(provider, Provider):
        raise TypeError(f"{entry.value} gave {provider!r}, expected an attn_hal.plugin.Provider")
    for attribute, kind in (("ops", Op), ("features", Feature)):
        declared = getattr(provider, attribute, None)
        if not isinstance(declared, set | frozenset) or not all(isinstance(each, kind) for each in declared):
            raise TypeError(f"{entry.value}.{attribute} is {declared!r}, expected a frozenset of {kind.__name__}")
    if not isinstance(provider.api_version, int) or provider.api_version < 1:
        raise TypeError(f"{entry.value}.api_version is {provider.api_version!r}, expected an int of 1 or more")
    require_known(f"{entry.value}.before", split_names([provider.before]), names())
    return provider
