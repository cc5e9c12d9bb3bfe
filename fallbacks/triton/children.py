"""Work done in another process, which leaves its results in Triton's cache folder."""

import contextlib
import fcntl
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

_SECONDS = 600


def cache_folder() -> Path:
    import triton

    return Path(triton.knobs.cache.dir).absolute()


@contextlib.contextmanager
def taking_turns(name: str) -> Iterator[None]:
    """An engine's ranks start together and want the same work done. The first does it, and the rest find it done."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Some file systems have no locks. The work is then done more than once.
            fcntl.flock(stack.enter_context((cache_folder() / f"attn_hal-{name}.lock").open("a")), fcntl.LOCK_EX)
        yield


def run_module(module: str, *arguments: str, given: bytes = b"") -> str | None:
    """Run a module, and say why it failed. Unlike `multiprocessing`, this works in a daemon, whatever its main."""
    folder, paths = cache_folder(), os.pathsep.join(map(os.path.abspath, sys.path))
    command = [sys.executable, "-m", module, *arguments]
    variables = os.environ | {"PYTHONPATH": paths, "TRITON_CACHE_DIR": str(folder)}
    try:
        child = subprocess.run(command, input=given, capture_output=True, cwd=folder, env=variables, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        return f"it did not end in {_SECONDS} s"
    except OSError as error:
        return f"no process could be started: {error}"
    if child.returncode == 0:
        return None
    said = (child.stdout.strip() or child.stderr.strip()).decode(errors="replace").splitlines()
    return said[-1] if said else f"it ended with status {child.returncode}"
