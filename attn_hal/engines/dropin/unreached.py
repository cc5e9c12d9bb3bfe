"""With ATTN_HAL_LOG=1, says so when a command ends and none of its processes has called us.

No one process can tell: an engine calls attention only in its workers, and may end by killing itself. So a file stands
for "not yet", the first call in any process removes it, and a shell looks for it once the command has gone.
"""

import contextlib
import logging
import os
import subprocess
import tempfile
from pathlib import Path

_MARK = "_ATTN_HAL_UNREACHED"
_MESSAGE = (
    "attn_hal: this command made no attention call to attn-hal. Under SGLang, pass --attention-backend fa3 or"
    " attn_hal_mla."
)
# The subshell outlives its parent, so that the command has no child of ours to wait for or to kill.
_WATCHER = 'exec 3<&0; (read -r _ <&3; rm "$1" 2>/dev/null && echo "$2" >&2) &'


def watch() -> None:
    # `settings()` would import torch.
    if os.environ.get("ATTN_HAL_LOG", "").strip().lower() not in ("1", "true", "yes", "on"):
        return
    if _MARK not in os.environ:
        descriptor, os.environ[_MARK] = tempfile.mkstemp(prefix="attn-hal-")
        os.close(descriptor)
        reader, writer = os.pipe()
        os.set_inheritable(writer, True)  # It closes when the command ends, however it ends.
        command = ["/bin/sh", "-c", _WATCHER, "sh", os.environ[_MARK], _MESSAGE]
        subprocess.run(command, stdin=reader, stdout=subprocess.DEVNULL, start_new_session=True, check=False)
        os.close(reader)
    mark = Path(os.environ[_MARK])

    def note_call(record: logging.LogRecord) -> bool:
        """Whoever serves a kind of call for the first time is logged."""
        with contextlib.suppress(OSError):
            mark.unlink()
        return True

    logging.getLogger("attn_hal").addFilter(note_call)
