"""Whether the installed Triton can compile and launch here, found out before a call depends on it."""

import functools
import os
import shutil
import tempfile

import torch


def _cache_obstacle() -> str | None:
    import triton

    folder = triton.knobs.cache.dir
    try:
        os.makedirs(folder, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder):
            return None
    except OSError as error:
        return f"Triton cannot write its cache {folder} ({error.strerror}): set TRITON_CACHE_DIR"


def _driver_obstacle(device: torch.device) -> str | None:
    from attn_hal.fallbacks.triton.target import portable_target

    compiler = os.environ.get("CC")
    if not any(map(shutil.which, [compiler] if compiler else ["gcc", "clang"])):
        return "Triton needs a C compiler for its launchers: install gcc, or set CC"
    try:
        target = portable_target(device)
    except Exception as error:
        return f"Triton has no working driver for {device}: {type(error).__name__}: {error}"
    if target.backend == "cuda" and int(target.arch) < 80:
        return f"needs sm_80 or later, and this is sm_{target.arch}"
    return None


def _interpreter_obstacle() -> str | None:
    try:
        from attn_hal.fallbacks.triton import interpreter  # noqa: F401
    except (ImportError, AttributeError) as error:
        return f"Triton's interpreter cannot be used: {error}"
    return None


@functools.cache
def obstacle(device: torch.device) -> str | None:
    try:
        import triton
    except (Exception, SystemExit) as error:
        return f"Triton fails to import: {type(error).__name__}: {error}"
    from attn_hal.fallbacks.triton import compat

    if compat.release() < compat.OLDEST:
        return f"does not compile on Triton {triton.__version__}: it needs {compat.spelled(compat.OLDEST)} or later"
    if device.type == "cpu":
        return _interpreter_obstacle()
    if triton.knobs.runtime.interpret:
        return "TRITON_INTERPRET is set, so Triton compiles nothing for a GPU"
    return _cache_obstacle() or _driver_obstacle(device)
