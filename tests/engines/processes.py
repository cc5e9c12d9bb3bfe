"""Runs snippets in a Python of their own, since `install()` cannot be undone."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
RUN = [sys.executable, "-m", "attn_hal", "run", "--"]
# Without these, SGLang opens a socket toward a public address to learn its own.
LOOPBACK = {
    "SGLANG_HOST_IP": "127.0.0.1",
    "HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def environment(*folders, **variables):
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*folders, ROOT]))} | variables


def python(folder, code, prefix=(), **variables):
    """Run `code` as a script in `folder`, which is also on the path. It must succeed."""
    write_files(folder, {"script.py": code})
    command = [*prefix, sys.executable, str(folder / "script.py")]
    result = subprocess.run(command, env=environment(folder, **variables), capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@contextlib.contextmanager
def running(command, log, variables):
    """A process in a group of its own, all of which is ended afterwards."""
    with open(log, "w") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=variables, stdout=output, stderr=output, start_new_session=True
        )
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
