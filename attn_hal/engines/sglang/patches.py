"""The changes that attn_hal makes to a running SGLang. Each takes a module, and the thing in it that its hook names."""

import contextlib
import functools
import importlib
import inspect
import os
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from attn_hal.adapters.packages import import_real
from attn_hal.engines.dropin.rebind import rebind_in_sglang
from attn_hal.hal.errors import UnsupportedError

MLA_BACKEND_NAMES = ("attn_hal_mla", "dcu_mla", "hcu_mla")
# Hooks that failed, and without which the MLA backend could be handed a cache that was written without its scale.
mla_obstacles: list[str] = []


def _ours(module: str) -> Any:
    """These import torch or SGLang, which `install()` must not."""
    return importlib.import_module(f"attn_hal.{module}")


def require_mla_hooks() -> None:
    if mla_obstacles:
        raise UnsupportedError(mla_obstacles[0])


def _mla_backend() -> Any:
    require_mla_hooks()
    return _ours("engines.sglang.mla_backend")


def _replace(module: ModuleType, old: Any, new: Any) -> None:
    setattr(module, old.__name__, new)
    rebind_in_sglang(old, new)


def _on_musa() -> bool:
    return getattr(importlib.import_module("torch").version, "musa", None) is not None


def register_backends(module: Any, backends: dict[str, Any]) -> None:
    vendors_fa3, own_dsa = backends.get("fa3"), backends.get("dsa")

    def warmed(runner: Any, backend: Any, calls: str) -> Any:
        warming = _ours("engines.sglang.warming")
        warming.warm(runner, getattr(warming, calls)(runner, backend))
        return backend

    def fa3(runner: Any) -> Any:
        if vendors_fa3 and any(getattr(module, flag, False) for flag in ("_is_musa", "_is_sail")):
            return vendors_fa3(runner)
        flash = importlib.import_module("sglang.srt.layers.attention.flashattention_backend")
        return warmed(runner, flash.FlashAttentionBackend(runner), "calls_of_fa3")

    def mla(runner: Any) -> Any:
        return warmed(runner, _mla_backend().MlaBackend(runner), "calls_of_mla")

    # Under SGLang's own name, because model code dispatches on it.
    backends["fa3"] = fa3
    backends.update(dict.fromkeys(MLA_BACKEND_NAMES, mla))
    if own_dsa and not getattr(module, "_is_sail", False):
        backends["dsa"] = lambda runner: warmed(runner, own_dsa(runner), "calls_of_dsa")


def list_mla_backends(module: Any, names: list[str]) -> None:
    names.extend(name for name in MLA_BACKEND_NAMES if name not in names)


def route_deepseek(module: Any, registry: Any) -> None:
    handlers, absorbed = registry._handlers, module.AttnForwardMethod.MLA
    has_scale = _ours("engines.sglang.layers").has_scale

    def route(attention: Any, batch: Any) -> Any:
        # On its other routes the model reads and writes the cache itself, and leaves out the scale.
        return absorbed if has_scale(attention.attn_mqa) else handlers["fa3"](attention, batch)

    for name in MLA_BACKEND_NAMES:
        registry.register(name, route)


def absorb_when_deterministic(module: Any, usual: Any) -> None:
    """Expanded heads round differently from latents, and SGLang picks between them by how much was cached."""

    def route(attention: Any, batch: Any) -> Any:
        deterministic = module.get_global_server_args().enable_deterministic_inference
        return module.AttnForwardMethod.MLA if deterministic else usual(attention, batch)

    module.AttentionBackendRegistry.register("fa3", route)


@contextlib.contextmanager
def _posing(arguments: Any, name: str, value: Any) -> Iterator[None]:
    """Show SGLang another value of one server argument, past the guard that later releases put on assignment."""
    real = getattr(arguments, name)
    vars(arguments)[name] = value
    try:
        yield
    finally:
        vars(arguments)[name] = real


def allow_deterministic_mla(module: Any, check: Any) -> None:
    """This check spells its backends out, and has no list to add to."""

    @functools.wraps(check)
    def check_as_fa3(arguments: Any) -> Any:
        if arguments.attention_backend not in MLA_BACKEND_NAMES:
            return check(arguments)
        with _posing(arguments, "attention_backend", "fa3"):
            return check(arguments)

    setattr(module.ServerArgs, check.__name__, check_as_fa3)


def allow_mla_on_cpu(module: Any, adjust: Any) -> None:
    @functools.wraps(adjust)
    def adjust_as_on_any_device(runner: Any) -> Any:
        arguments = runner.server_args
        if arguments.device != "cpu" or arguments.attention_backend not in ("fa3", *MLA_BACKEND_NAMES):
            return adjust(runner)
        with _posing(arguments, "device", None):
            return adjust(runner)

    setattr(module.ModelRunner, adjust.__name__, adjust_as_on_any_device)


def offer_draft_backends(module: Any, factory: Any) -> None:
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


def support_fa3_everywhere(module: Any, is_supported: Any) -> None:
    if not _on_musa():
        module._is_fa3_supported = lambda *args, **kwargs: True
        rebind_in_sglang(is_supported, module._is_fa3_supported)


def supply_merge(module: Any, _: Any) -> None:
    """The module imports the name only on CUDA, and uses it everywhere."""
    vars(module).setdefault("merge_state_v2", _ours("merge").merge_state_v2)


def replace_merge(module: Any, merge: Any) -> None:
    if not _on_musa():
        _replace(module, merge, _ours("merge").merge_state_v2)


def return_flash_mla(module: Any, alias: Any) -> None:
    """SAIL's backend imports its own build of `flash_mla`, and got our alias."""
    with contextlib.suppress(ImportError):
        module._flashmla = import_real("flash_mla")
        module.FlashMLASchedMeta = module._flashmla.FlashMLASchedMeta


def keep_hygons_cache_token_major(module: Any, is_hcu: Any) -> None:
    """Hygon's port otherwise stores V transposed, and hands it to functions of its own that we can't stand in for."""
    os.environ.setdefault("SGLANG_KV_LAYOUT_HCU_FA", "false")


def avoid_triton_on_cpu(module: Any, support_triton: Any) -> None:
    if module.is_cpu():
        _replace(module, support_triton, lambda backend: False)


def skip_kernel_cache_on_cpu(module: Any, cached_triton_kernel: Any) -> None:
    if module.is_cpu():
        _replace(module, cached_triton_kernel, lambda key_fn=None: lambda kernel: kernel)
