"""Runs a callback on a module as soon as it has been imported, before its importer sees it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_callbacks: dict[str, list[Callable[[ModuleType], None]]] = {}


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """If the module is already imported, the callback runs now."""
    if _Watcher not in sys.meta_path:
        sys.meta_path.insert(0, _Watcher)
    _callbacks.setdefault(name, []).append(callback)
    if sys.modules.get(name) is not None:
        callback(sys.modules[name])


def spec_from_others(name: str, path: Sequence[str] | None, skip: Callable[[Any], bool]) -> ModuleSpec | None:
    """What the import system would find without the finders that `skip` picks."""
    for finder in list(sys.meta_path):
        spec = None if skip(finder) or not hasattr(finder, "find_spec") else finder.find_spec(name, path)
        if spec is not None:
            return spec
    return None


class _Watcher:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _callbacks:
            return None
        spec = spec_from_others(name, path, lambda finder: finder is _Watcher)
        if spec is not None and spec.loader is not None:
            spec.loader = _CallingBack(spec.loader)  # type: ignore[assignment]
        return spec


class _CallingBack:
    """The module's own loader, which then runs the callbacks."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        for callback in _callbacks[module.__name__]:
            callback(module)
