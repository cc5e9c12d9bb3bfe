"""Every change that attn_hal makes to a running SGLang. Each is applied when the module that it patches is imported."""

import functools
import importlib
import inspect
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from attn_hal.engines.dropin.rebind import rebind_in_sglang
from attn_hal.hal.errors import UnsupportedError

MLA_BACKEND_NAMES = ("attn_hal_mla", "dcu_mla")
_TESTED_RELEASES = "0.5.4 and 1.0.1"


@dataclass(frozen=True)
class Hook:
    """`patch` takes the module and what `name` is in it. The releases of major version `major` (None: all) need it."""

    module: str
    name: str
    patch: Callable[[Any, Any], None]
    major: int | None
    purpose: str


def _mla_backend() -> Any:
    require_mla_hooks()
    return importlib.import_module("attn_hal.engines.sglang.mla_backend")


def _replace(module: ModuleType, old: Any, new: Any) -> None:
    setattr(module, old.__name__, new)
    rebind_in_sglang(old, new)


def _register_backends(module: Any, backends: dict[str, Any]) -> None:
    def fa3(runner: Any) -> Any:
        backend = importlib.import_module("sglang.srt.layers.attention.flashattention_backend")
        return backend.FlashAttentionBackend(runner)

    # Under SGLang's own name, because model code dispatches on it.
    backends["fa3"] = fa3
    backends.update(dict.fromkeys(MLA_BACKEND_NAMES, lambda runner: _mla_backend().MlaBackend(runner)))


def _list_mla_backends(module: Any, names: list[str]) -> None:
    names.extend(name for name in MLA_BACKEND_NAMES if name not in names)


def _route_deepseek(module: Any, registry: Any) -> None:
    like_fa3, absorbed = registry._handlers["fa3"], module.AttnForwardMethod.MLA

    def route(attention: Any, batch: Any) -> Any:
        # On its other routes the model reads and writes the cache itself, and leaves out the scale.
        return absorbed if _mla_backend().has_scale(attention.attn_mqa) else like_fa3(attention, batch)

    for name in MLA_BACKEND_NAMES:
        registry.register(name, route)


def _offer_draft_backends(module: Any, factory: Any) -> None:
    create = factory._create_backend
    wants_names = "stamps_children" in inspect.signature(create).parameters

    @functools.wraps(create)
    def create_ours_too(self: Any, setting: str, makers: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        def make(name: str) -> Any:
            runner = self.draft_model_runner
            if makers["fa3"] == self._create_fa3_decode_backend:
                backend = _mla_backend().MlaDraftSteps(runner, self.topk, self.speculative_num_steps)
            else:
                backend = _mla_backend().MlaBackend(runner)
            return (name, backend) if wants_names else backend

        ours = {name: functools.partial(make, name) for name in MLA_BACKEND_NAMES}
        return create(self, setting, makers | ours, *args, **kwargs)

    factory._create_backend = create_ours_too


def _support_fa3_everywhere(module: Any, is_supported: Any) -> None:
    module._is_fa3_supported = lambda *args, **kwargs: True
    rebind_in_sglang(is_supported, module._is_fa3_supported)


def _supply_merge(module: Any, _: Any) -> None:
    module.merge_state_v2 = importlib.import_module("attn_hal.merge").merge_state_v2


def _replace_merge(module: Any, merge: Any) -> None:
    _replace(module, merge, importlib.import_module("attn_hal.merge").merge_state_v2)


def _avoid_triton_on_cpu(module: Any, support_triton: Any) -> None:
    if module.is_cpu():
        _replace(module, support_triton, lambda backend: False)


def _skip_kernel_cache_on_cpu(module: Any, cached_triton_kernel: Any) -> None:
    if module.is_cpu():
        _replace(module, cached_triton_kernel, lambda key_fn=None: lambda kernel: kernel)


def _allow_mla_on_cpu(module: Any, runner_class: Any) -> None:
    adjust = runner_class.model_specific_adjustment

    @functools.wraps(adjust)
    def adjust_as_on_any_device(runner: Any) -> Any:
        arguments = runner.server_args
        if arguments.device != "cpu" or arguments.attention_backend not in ("fa3", *MLA_BACKEND_NAMES):
            return adjust(runner)
        arguments.device = None
        try:
            return adjust(runner)
        finally:
            arguments.device = "cpu"

    runner_class.model_specific_adjustment = adjust_as_on_any_device


_RUNNER, _CHOICES = "srt.model_executor.model_runner", "srt.arg_groups.choices"
_CHUNKED_PREFIX = "CHUNKED_PREFIX_CACHE_SUPPORTED_ATTENTION_BACKENDS"
_FA3, _MLA, _CPU, _MERGE = "fa3 on every device", "attn_hal_mla", "running on a CPU", "long MLA prefixes off CUDA"
# fmt: off
HOOKS = (
    Hook("srt.layers.attention.attention_registry", "ATTENTION_BACKENDS", _register_backends, None, f"{_FA3}, {_MLA}"),
    Hook("srt.speculative.draft_utils", "DraftBackendFactory", _offer_draft_backends, None, f"speculation on {_MLA}"),

    Hook("srt.server_args", "ATTENTION_BACKEND_CHOICES", _list_mla_backends, 0, _MLA),
    Hook(_RUNNER, "MLA_ATTENTION_BACKENDS", _list_mla_backends, 0, _MLA),
    Hook(_RUNNER, _CHUNKED_PREFIX, _list_mla_backends, 0, f"long prefixes on {_MLA}"),
    Hook("srt.models.deepseek_v2", "AttentionBackendRegistry", _route_deepseek, 0, _MLA),
    Hook("srt.models.deepseek_v2", "DeepseekV2AttentionMLA", _supply_merge, 0, _MERGE),
    Hook(_RUNNER, "ModelRunner", _allow_mla_on_cpu, 0, _CPU),
    Hook("srt.utils.common", "support_triton", _avoid_triton_on_cpu, 0, _CPU),
    Hook("srt.utils.common", "cached_triton_kernel", _skip_kernel_cache_on_cpu, 0, _CPU),

    Hook(_CHOICES, "ATTENTION_BACKEND_CHOICES", _list_mla_backends, 1, _MLA),
    Hook(_CHOICES, _CHUNKED_PREFIX, _list_mla_backends, 1, f"long prefixes on {_MLA}"),
    Hook("srt.models.deepseek_common.attention_backend_handler", "AttentionBackendRegistry", _route_deepseek, 1, _MLA),
    Hook("srt.layers.attention.merge_state", "merge_state_triton", _replace_merge, 1, _MERGE),
    Hook("kernels.ops.attention.flash_attention_v3", "_is_fa3_supported", _support_fa3_everywhere, 1, _FA3),
)
# fmt: on

# What this SGLang should have had, and why the hook could not be applied.
_failures: dict[Hook, str] = {}


def callbacks() -> Iterator[tuple[str, Callable[[ModuleType], None]]]:
    """Each module to watch, with what to do once it is imported."""
    yield "sglang", _report_moved
    for hook in HOOKS:
        yield f"sglang.{hook.module}", functools.partial(_apply, hook)


def require_mla_hooks() -> None:
    """Without its hooks the MLA backend could be handed a cache that was written without its scale."""
    for hook, failure in _failures.items():
        if hook.purpose == _MLA:
            raise UnsupportedError(failure)


def _version() -> str:
    return str(getattr(importlib.import_module("sglang"), "__version__", "of unknown version"))


def _is_needed(hook: Hook) -> bool:
    """Releases that lie between the tested ones, or carry no version, are told apart by their layout."""
    package = importlib.import_module("sglang")
    newer = any(Path(folder, "srt", "arg_groups", "choices.py").exists() for folder in package.__path__)
    return hook.major in (None, int(newer))


def _apply(hook: Hook, module: ModuleType) -> None:
    if _is_needed(hook):
        try:
            hook.patch(module, getattr(module, hook.name))
        except (AttributeError, KeyError, TypeError) as error:
            _report(hook, f"has changed ({type(error).__name__}: {error})")


def _report_moved(package: ModuleType) -> None:
    """A hook on a module that is gone would never run, so look for each in the source, which imports nothing."""
    for hook in filter(_is_needed, HOOKS):
        stems = [Path(folder, *hook.module.split(".")) for folder in package.__path__]
        files = [file for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py") if file.exists()]
        if not any(re.search(rf"\b{hook.name}\b", file.read_text(encoding="utf-8")) for file in files):
            _report(hook, "is not there")


def _report(hook: Hook, problem: str) -> None:
    if hook not in _failures:
        _failures[hook] = (
            f"attn_hal cannot hook SGLang {_version()}: sglang.{hook.module}.{hook.name} {problem}. "
            f"It is needed for: {hook.purpose}. The tested releases are {_TESTED_RELEASES}."
        )
        warnings.warn(_failures[hook], RuntimeWarning, stacklevel=2)
