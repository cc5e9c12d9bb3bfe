"""Puts attn_hal in the place of the vendor packages that an engine imports. Nothing here imports torch."""

import os
import threading
from pathlib import Path

from attn_hal.engines.dropin import aliases, unreached
from attn_hal.engines.dropin.after_import import after_import
from attn_hal.engines.sglang import hooks

_STARTUP_FOLDER = str(Path(__file__).with_name("startup"))
_lock = threading.RLock()
_installed = False


def install(*, children: bool = True) -> None:
    """Make `sgl_kernel`'s attention names, `sgl_fa3` and `flash_mla` resolve to attn_hal, and hook SGLang.

    With `children`, Python processes started from now on do the same, through `PYTHONPATH`: engines spawn their
    workers. Calling it again changes nothing. See docs/sglang.md.
    """
    global _installed
    with _lock:
        if children:
            os.environ["PYTHONPATH"] = python_path_that_installs()
        if _installed:
            return
        _installed = True
        unreached.watch()
        aliases.install()
        for module, callback in hooks.callbacks():
            after_import(module, callback)


def python_path_that_installs() -> str:
    """This process's `PYTHONPATH`, led by the folder whose `sitecustomize` calls `install`."""
    inherited = os.environ.get("PYTHONPATH")
    folders = inherited.split(os.pathsep) if inherited else []
    return os.pathsep.join([_STARTUP_FOLDER, *(folder for folder in folders if folder != _STARTUP_FOLDER)])


def sglang_plugin() -> None:
    """SGLang runs every plug-in that it finds, so this one acts only when `SGLANG_PLUGINS` names it."""
    if "attn_hal" in (name.strip() for name in os.environ.get("SGLANG_PLUGINS", "").split(",")):
        install()
