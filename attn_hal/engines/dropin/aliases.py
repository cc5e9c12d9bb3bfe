"""Modules that answer to a vendor's name: attention comes from attn_hal, everything else from the real package."""

import importlib
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from attn_hal.adapters.packages import import_real, is_alias
from attn_hal.engines.dropin.after_import import spec_from_others
from attn_hal.engines.dropin.rebind import rebind_in_sglang


def names_from(module: str, *names: str) -> dict[str, str]:
    return {name: f"attn_hal.{module}:{name}" for name in names}


_MERGE = names_from("merge", "merge_state", "merge_state_v2")
_FLASH_ATTN = names_from(
    "flash_attn", "flash_attn_varlen_func", "flash_attn_with_kvcache", "get_scheduler_metadata", "is_fa3_supported"
)
_FLASH_MLA = names_from("engines.dropin.vendor_spellings", "get_mla_decoding_metadata") | names_from(
    "flash_mla",
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "flash_mla_with_kvcache_fp8",
    "flash_mla_with_kvcache_quantization",
    "get_mla_metadata",
    "get_mla_metadata_dense_fp8",
)
_TOPK = names_from(
    "engines.dropin.topk", "fast_topk_v2", "fast_topk_transform_fused", "fast_topk_transform_ragged_fused"
)
# For each module, the names that become ours.
ALIASES = {
    "sgl_kernel": _MERGE | _TOPK,
    "sgl_kernel.attention": _MERGE,
    "sgl_kernel.flash_attn": _FLASH_ATTN,
    "sgl_kernel.flash_mla": _FLASH_MLA
    | {"flash_mla_sparse_fwd": "attn_hal.engines.dropin.vendor_spellings:flash_mla_sparse_fwd_base2"},
    "sgl_fa3": _FLASH_ATTN,
    "flash_mla": _FLASH_MLA,
    "flash_mla.flash_mla_interface": _FLASH_MLA,
    "sglang.srt.layers.attention.flashattention_interface": _FLASH_ATTN,
}
# How the names begin that run a kernel. The others only make metadata.
_KERNELS = "flash_", "merge_", "fast_topk_"
# SGLang imports these on every device, whether or not a model will call them: one name, and any name in some modules.
# Other modules stay missing, because SGLang has fallbacks for that.
_IMPORTED_REGARDLESS = ("flash_mla", "fused_norm_rope_attn_rope_cast")
_ALL_IMPORTED_REGARDLESS = (
    "sgl_kernel",
    *(f"sgl_kernel.{name}" for name in ("gemm", "kvcacheio", "sparse_flash_attn", "speculative")),
)


class _Alias(ModuleType):
    """Resolves each name on first use, so that a vendor package is imported only if something else is wanted of it."""

    def __init__(self, name: str) -> None:
        super().__init__(name, f"attn_hal in the place of {name}.")
        ours = ALIASES.get(name, {})
        vars(self).update(__attn_hal_alias__=True, __all__=list(ours))

    def __getattr__(self, name: str) -> Any:
        module = self.__name__
        if name.startswith("__") and name != "__version__":
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        if name in ALIASES.get(module, {}):
            home, _, attribute = ALIASES[module][name].partition(":")
            value = getattr(importlib.import_module(home), attribute)
            if name.startswith(_KERNELS):
                value = importlib.import_module("attn_hal.engines.dropin.standby").in_place_of(module, name, value)
        elif f"{module}.{name}" in ALIASES:
            value = importlib.import_module(f"{module}.{name}")
        else:
            value = _other_name(module, name)
        setattr(self, name, value)
        return value

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *self.__all__})


_failures: dict[str, str] = {}


def _real(name: str) -> ModuleType | None:
    """The vendor's own module, or None with the reason in `_failures`."""
    if name not in _failures:
        try:
            return import_real(name)
        except (Exception, SystemExit) as error:
            absent = isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}.")
            _failures[name] = "is not installed" if absent else f"failed to import ({type(error).__name__}: {error})"
            if not absent:
                warnings.warn(f"{name} {_failures[name]}, so only attn_hal's names in it work", stacklevel=2)
    return None


def _other_name(module: str, name: str) -> Any:
    real = _real(module)
    if real is not None and (hasattr(real, name) or (module, name) != _IMPORTED_REGARDLESS):
        return getattr(real, name)
    problem = f"{module}.{name} is not part of attn_hal, and the real {module} {_failures.get(module, 'lacks it')}"
    if (_wants_placeholders(module) and not name.startswith("__")) or (module, name) == _IMPORTED_REGARDLESS:
        return _placeholder(name, problem)
    raise AttributeError(problem)


def _wants_placeholders(module: str) -> bool:
    return module in _ALL_IMPORTED_REGARDLESS and _real("sgl_kernel") is None


def _placeholder(name: str, problem: str) -> Callable[..., NoReturn]:
    def missing(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(problem)

    missing.__name__ = missing.__qualname__ = name
    return missing


class _Finder:
    __attn_hal_alias__ = True

    def claims(self, name: str) -> bool:
        """Whether a real module of this name must stay out of `sys.modules`."""
        return name in ALIASES

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in ALIASES and not _wants_placeholders(name):
            return None
        spec = ModuleSpec(name, self, origin="attn_hal", is_package=True)  # type: ignore[arg-type]
        real = spec_from_others(name, path, is_alias)
        if real is not None:
            spec.submodule_search_locations = list(real.submodule_search_locations or [])
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Alias(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == "sgl_kernel":
            _real("sgl_kernel")  # Importing it registers torch.ops.sgl_kernel, which SGLang then looks at.


def install(modules: dict[str, dict[str, str]] = ALIASES) -> None:
    """Make these modules aliases, beside any that are already."""
    ALIASES.update(modules)
    finder = next((each for each in sys.meta_path if isinstance(each, _Finder)), None)
    if finder is None:
        sys.meta_path.insert(0, finder := _Finder())
    early = {name: real for name in modules if (real := sys.modules.get(name)) is not None and not is_alias(real)}
    aliases = {name: _displace(real, name, finder) for name, real in early.items()}
    # SGLang may have copied names out of them. Looking ours up hides the real modules, so this comes last.
    for name, real in early.items():
        rebind_in_sglang(real, aliases[name])
        for function in ALIASES[name].keys() & vars(real).keys():
            rebind_in_sglang(getattr(real, function), getattr(aliases[name], function))


def _displace(real: ModuleType, name: str, finder: _Finder) -> ModuleType:
    """Take the place of a module that was imported first."""
    alias = _Alias(name)
    spec = ModuleSpec(name, finder, origin="attn_hal", is_package=True)  # type: ignore[arg-type]
    vars(alias).update(__attn_hal_real__=real, __spec__=spec, __path__=list(getattr(real, "__path__", [])))
    sys.modules[name] = alias
    parent, _, child = name.rpartition(".")
    if parent in sys.modules:
        setattr(sys.modules[parent], child, alias)
    return alias
