"""Python imports this at start-up when its folder is on `PYTHONPATH`. It installs attn_hal in that process."""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _load(spec: importlib.machinery.ModuleSpec) -> None:
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _run_hidden_sitecustomize() -> None:
    """Python imports only the first module of this name, and a distribution or a debugger may have its own."""
    later = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if spec is not None and spec.loader is not None:
        _load(spec)


def _install() -> None:
    if importlib.util.find_spec("attn_hal") is None:
        # The engine has an environment of its own. Lend it this package, and nothing else from ours.
        spec = importlib.machinery.PathFinder.find_spec("attn_hal", [os.path.normpath(f"{_HERE}/../../..")])
        assert spec is not None
        _load(spec)
    installer = importlib.import_module("attn_hal.engines.install")
    installer.install(children=False, flash_attn=installer.FLASH_ATTN_MARK in os.environ)


if __name__ == "sitecustomize" and sys.version_info >= (3, 10):  # An engine may start any Python.
    try:
        _run_hidden_sitecustomize()
    finally:
        _install()
