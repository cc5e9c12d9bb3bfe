"""Puts attn_hal in the place of the vendor packages that an engine imports. Nothing here imports torch."""

import os
import threading
from pathlib import Path

from attn_hal.engines.dropin import aliases, unreached
from attn_hal.engines.dropin import flash_attn as flash_attn_aliases
from attn_hal.engines.dropin.after_import import after_import
from attn_hal.engines.sglang import hooks

_STARTUP_FOLDER = str(Path(__file__).with_name("startup"))
_lock = threading.RLock()
_installed = _has_flash_attn = False
FLASH_ATTN_MARK = "_ATTN_HAL_FLASH_ATTN"  # It tells a child process's `sitecustomize` to pass `flash_attn=True`.


def install(*, children: bool = True, flash_attn: bool = False) -> None:
    """Make `sgl_kernel`'s attention names, `sgl_fa3` and `flash_mla` resolve to attn_hal, and hook SGLang.

    With `children`, Python processes started from now on do the same, through `PYTHONPATH`: engines spawn their
    workers. Calling it again changes nothing. See docs/sglang.md.

    With `flash_attn`, so do the packages of FlashAttention 2 and 3. See docs/flash-attn.md.
    """
    global _installed, _has_flash_attn
    with _lock:
        if children:
            os.environ["PYTHONPATH"] = python_path_that_installs()
        if children and flash_attn:
            os.environ[FLASH_ATTN_MARK] = "1"
        if not _installed:
            _installed = True
            unreached.watch()
            aliases.install()
            for module, callback in hooks.callbacks():
                after_import(module, callback)
        if flash_attn and not _has_flash_attn:
            _has_flash_attn = True
            flash_attn_aliases.install()


def python_path_that_installs() -> str:
    """This process's `PYTHONPATH`, led by the folder whose `sitecustomize` calls `install`."""
    inherited = os.environ.get("PYTHONPATH")
    folders = inherited.split(os.pathsep) if inherited else []
    return os.pathsep.join([_STARTUP_FOLDER, *(folder for folder in folders if folder != _STARTUP_FOLDER)])


def sglang_plugin() -> None:
    """SGLang runs every plug-in that it finds, so this one acts only when `SGLANG_PLUGINS` names it."""
    if "attn_hal" in (name.strip() for name in os.environ.get("SGLANG_PLUGINS", "").split(",")):
        install()
